/* A Hopper kernel's shared memory, through which its warps talk. */
#ifndef CATTN_CUDA_KERNELS_SM90_SHARED_CUH
#define CATTN_CUDA_KERNELS_SM90_SHARED_CUH

#include "cuda/kernels/load/tma_bias.cuh"
#include "cuda/kernels/schedule.cuh"
#include "cuda/kernels/score/block_kinds.cuh"
#include "cuda/kernels/sm90/ring.cuh"

/* Two resident tensors lie one after the other, and so do two streamed ones. Each group's block
 * of the bias follows those, and passes through the second one's mbarriers. */
#define RESIDENT_AT(which) ((which)*TILE_BYTES(GROUP_ROWS, QK_DIM))
#define RESIDENT_BYTES                                                                             \
    (RESIDENT_AT(RESIDENTS - 1) + TILE_BYTES(GROUP_ROWS, INPUT_DIM(RESIDENTS - 1)))
#define STREAMED_AT(which) ((which)*TILE_BYTES(TILE_COLUMNS, STORED_DIM(0)))
#define BIAS_AT(group) (STREAMED_AT(1) + TILE_BYTES(TILE_COLUMNS, VALUE_DIM) + (group)*BIAS_BYTES)
#define BIAS_LOADS (PROVIDES(HAS_TMA_BIAS) ? GROUPS : 0)
#define TANGENTS_AT BIAS_AT(BIAS_LOADS) /* of a JVP, each through its own tensor's mbarriers */
#define STREAMED_BYTES ((1 + IS_JVP) * TANGENTS_AT)

#define HAS_SCALES PROVIDES(HAS_FP8_QK | HAS_FP8_CACHE)

/* What the tensor cores cannot take of an FP8 cache lands in rings of its own, to be dequantised.
 */
#define DEQUANTIZES PROVIDES(HAS_FP8_CACHE)
#define FIRST_DEQUANTIZED (IS_FP8 ? 1 : 0)
#define IS_DEQUANTIZED(which) (DEQUANTIZES && (which) >= FIRST_DEQUANTIZED)
#define FP8_AT(which) ((which) > FIRST_DEQUANTIZED ? TILE_BYTES(TILE_COLUMNS, QK_DIM / 2) : 0)
#define FP8_BYTES (DEQUANTIZES ? FP8_AT(1) + TILE_BYTES(TILE_COLUMNS, VALUE_DIM / 2) : 0)

/* FP8 becomes fp16 in a quarter of the instructions that bf16 takes. So where registers hold all of
 * the queries, those become fp16 too, and q k^T is multiplied in that. */
#define MULTIPLIES_IN_FP16 (DEQUANTIZES && FOLDS_SCALES && !IS_FP8 && QK_DIM == 64)

/* Streamed queries bring their LSE_LOG2 and DELTA, and FP8 keys their scales. Those pass through
 * the first tensor's mbarriers, but a cache's come with the first tensor that is dequantised. */
#define FLOATS_OF_COLUMN (ROWS_ARE_KEYS(PART) ? 2 : IS_FP8 || DEQUANTIZES)
#define STREAMING_LANES_ARRIVE                                                                     \
    ((FLOATS_OF_COLUMN && !DEQUANTIZES) || (FOR_RACECHECK && IS_MODIFIED))

/* With SHARES_DSCORES, no group can skip a block. */
#define POOL_BYTES TILE_BYTES(TILE_ROWS, TILE_COLUMNS)
#define EXCHANGE_BYTES                                                                             \
    (SHARES_DSCORES ? 2 * POOL_BYTES + TILE_ROWS * PANEL_ROW_BYTES                                 \
                    : IS_PAIRED * TILE_ROWS * TILE_COLUMNS * 4)

/* The room goes first to the stream, then to a second tile's rows, then to a longer stream. The
 * backward holds a block for a whole step, so it needs a third stage unless its steps are long. */
#define SMALL_THINGS_BYTES (DEQUANTIZES || (IS_MODIFIED && SHARES_DSCORES) ? 2048 : 1024)
#define TILE_ROOM (SM90_SHARED_BYTES - SMALL_THINGS_BYTES - EXCHANGE_BYTES)
#define STAGE_BYTES (STREAMED_BYTES + 4 * FLOATS_OF_COLUMN * TILE_COLUMNS)
#define HAS_ONE_FP8_STAGE (TILE_ROOM - GROUPS * RESIDENT_BYTES < 2 * (STAGE_BYTES + FP8_BYTES))
#define STAGES_BESIDE(resident)                                                                    \
    ((TILE_ROOM - (resident)*GROUPS * RESIDENT_BYTES - HAS_ONE_FP8_STAGE * FP8_BYTES) /            \
     (STAGE_BYTES + !HAS_ONE_FP8_STAGE * FP8_BYTES))
#define RESIDENT_STAGES (STAGES_BESIDE(2) >= (PART == FORWARD || SHARES_DSCORES ? 2 : 3) ? 2 : 1)
#define STREAM_STAGES (STAGES_BESIDE(RESIDENT_STAGES) < 4 ? STAGES_BESIDE(RESIDENT_STAGES) : 4)
#define FP8_STAGES (DEQUANTIZES && !HAS_ONE_FP8_STAGE ? STREAM_STAGES : 1)

/* dQ holds a block's keys far longer than its values. Where there are only two stages, the two
 * trade buffers at each use of a stage, so that the next keys need wait only for the values. */
#define TRADES_BUFFERS                                                                             \
    (PART == BACKWARD_DQ && STREAM_STAGES == 2 && QK_DIM == VALUE_DIM && !BIAS_LOADS)

/* Warps that stream the columns. With two groups there is one to spare, and with three one warp
 * can serve two if their rows have a second stage. */
#define STREAMERS (IS_PAGED && (GROUPS == 2 || RESIDENT_STAGES == 2) ? 2 : 1)

/* One warpgroup's part of a tile. A tile's columns come in blocks of TILE_COLUMNS, and the group
 * works on a run of them: those in which its own 64 rows see something. */
typedef struct __align__(16) Task {
    int32_t blocks; /* negative when the work is done */
    int32_t first_column;
    Range unmasked; /* blocks within these columns need no mask, and have no large LSE */
    int32_t skipped_before, skipped_after;
    Grid grid;
    Rows rows;   /* its tokens, whose count may be 0 or less, and its first head */
    int32_t row; /* the first token, within the sequence */
    union {
        int32_t partial;    /* its slot, if a forward tile is split; or -1 */
        float dscore_scale; /* of a backward pass in fp16 */
    };
    union {
        int32_t first_token; /* of the sequence's queries, if they are the columns */
        int32_t sequence;    /* for the scales of FP8 */
    };
    union {
        char *dq_sums;   /* of the first query, in the first streamed head */
        float scales[2]; /* of FP8 keys and values, if all have the same; or 1 */
    };
    union {
        int32_t first_batch; /* goes with first_token */
        int32_t piece;       /* which of a split tile's, in the invariant mode */
    };
    union {
        int32_t output_head; /* of a backward pass */
        int32_t pieces;
    };
}
Task;

/* The next tile, while sm90/block_scan.cuh looks at it. */
typedef struct BlockScan {
    Tile tile;
    Site site;
    Range columns[GROUPS]; /* that the rules of visibility give each group */
} BlockScan;

/* A block info arrives with its block's first tensor. There are more block infos than stages, so it
 * outlasts the block. */
#define BLOCK_INFOS (IS_MODIFIED ? 8 : 1)

/* What a warp that streams a modified kernel's columns keeps of its tile. */
typedef struct Streamer {
    Tile tile;
    Site site;           /* with the first of its heads */
    BlockInfo next_info; /* of the block that it is loading */
} Streamer;

typedef struct Shared {
    /* A group's outputs leave through the buffers that its resident rows came in. */
    char resident[GROUPS][RESIDENT_STAGES][RESIDENT_BYTES];
    char streamed[STREAM_STAGES][STREAMED_BYTES];
    char fp8[FP8_STAGES][FP8_BYTES];
    char exchange[EXCHANGE_BYTES + 16]; /* laid out in shared_dq.cuh or paired.cu */
    float floats[STREAM_STAGES][FLOATS_OF_COLUMN * TILE_COLUMNS];
    Task tasks[GROUPS][RESIDENT_STAGES];
    Task next_tasks[GROUPS]; /* which are worked out before they have a buffer */
    Tile tile;
    BlockInfo infos[BLOCK_INFOS];
    /* What the producers of a modified kernel have no registers for. */
    BlockScan scan[IS_MODIFIED];
    Streamer streamers[STREAMERS];
    Mbarriers tile_mbarriers[1], task_mbarriers[GROUPS][RESIDENT_STAGES],
        stream_mbarriers[2][STREAM_STAGES], fp8_mbarriers[2][FP8_STAGES];
} Shared;

static_assert(sizeof(Shared) <= SM90_SHARED_BYTES && STREAM_STAGES >= 2, "the tiles do not fit");
static_assert(!(DEQUANTIZES && BIAS_LOADS), "a bias would pass through the wrong ring");
static_assert(!IS_MODIFIED || BLOCK_INFOS >= STREAM_STAGES + DEQUANTIZES * FP8_STAGES + 2,
              "a block info must outlast its block");
static_assert(VALUE_DIM <= QK_DIM, "an output must fit in the buffer that it leaves through");
static_assert(!IS_MODIFIED || TILE_COLUMNS % 32 == 0, "a mask's bits come in words");

INLINE const Modifiers *modifiers_of(const Sm90Params *params) {
    return &params->extras->modifiers;
}

INLINE const Packing *packing_of(const Sm90Params *params) {
    return &params->attention.schedule.packing;
}

INLINE int tokens_of_group(const Sm90Params *params) {
    return tokens_in(packing_of(params), GROUP_ROWS);
}

INLINE bool has_loose_rows(const Sm90Params *params) {
    return IS_PAGED && params->extras->paged.box_rows == LOOSE_ROWS;
}

/* Whether k's or v's scales differ among a sequence's keys. */
INLINE bool has_block_scales(const Sm90Params *params, const View *scales) {
    return IS_PAGED ? params->extras->paged.pages.has_scale_blocks && scales->data
                    : scales->token_stride != 0;
}

/* Whether a tile leaves out some of the blocks that the rules of visibility give it. */
INLINE bool is_sparse(const Sm90Params *params) {
    return has(modifiers_of(params), HAS_CELLS);
}

/* What a forward task's output is multiplied by, beside the softmax's normalizer. */
INLINE float value_scale_of(const Sm90Params *params, const Task *task) {
    return HAS_SCALES ? task->scales[1] : dropout_factor(modifiers_of(params));
}

INLINE bool leaves_partial(const Task *task) {
    return PART == FORWARD && task->partial >= 0;
}

/* Which of the kernel's tensors a group's is. Of a pair, one has K and dV, the other V and dK. */
INLINE int resident_of(int group, int which) {
    return IS_PAIRED ? group : which;
}

INLINE int output_of(int group, int which) {
    return IS_PAIRED ? 1 - group : which;
}

INLINE uint32_t resident_address(Shared *shared, int group, uint32_t round) {
    return shared_address(shared->resident[group][round % RESIDENT_STAGES]);
}

INLINE uint32_t streamed_address(Shared *shared, int which, uint32_t step) {
    which ^= TRADES_BUFFERS ? step / STREAM_STAGES % 2 : 0;
    return shared_address(shared->streamed[step % STREAM_STAGES]) + STREAMED_AT(which);
}

INLINE uint32_t fp8_address(Shared *shared, int which, uint32_t step) {
    return shared_address(shared->fp8[step % FP8_STAGES]) + FP8_AT(which);
}

/* Where the loader puts a block of a streamed tensor, and the ring that announces it. */
INLINE uint32_t landing_address(Shared *shared, int which, uint32_t step) {
    return IS_DEQUANTIZED(which) ? fp8_address(shared, which, step)
                                 : streamed_address(shared, which, step);
}

INLINE Ring landing_ring(Shared *shared, int which) {
    return IS_DEQUANTIZED(which) ? RING(shared->fp8_mbarriers[which])
                                 : RING(shared->stream_mbarriers[which]);
}

INLINE uint32_t bias_address(Shared *shared, int group, uint32_t step) {
    return streamed_address(shared, 0, step) + BIAS_AT(group);
}

INLINE void init_barriers(const Sm90Params *params, Shared *shared) {
    ring_init(RING(shared->tile_mbarriers), 1,
              STREAMERS * WARP_ARRIVALS + GROUPS + DEQUANTIZES * GROUP_ARRIVALS);
    UNROLLED_FOR (int which = 0; which < 2; which++) {
        int loaders = (has_loose_rows(params) ? 32 : 1 + IS_JVP) +
                      (which == 0 ? 32 * STREAMING_LANES_ARRIVE : BIAS_LOADS);
        ring_init(RING(shared->stream_mbarriers[which]),
                  IS_DEQUANTIZED(which) ? GROUP_ARRIVALS : loaders, GROUPS * GROUP_ARRIVALS);
        if (IS_DEQUANTIZED(which))
            ring_init(RING(shared->fp8_mbarriers[which]), loaders, GROUP_ARRIVALS);
    }
    for (int group = 0; group < GROUPS; group++)
        ring_init(RING(shared->task_mbarriers[group]), RESIDENTS, GROUP_ARRIVALS);
    fence_async_proxy();
}

#endif
