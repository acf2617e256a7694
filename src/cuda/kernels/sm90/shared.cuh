/* A Hopper kernel's shared memory, through which its warps talk. */
#ifndef CATTN_CUDA_KERNELS_SM90_SHARED_CUH
#define CATTN_CUDA_KERNELS_SM90_SHARED_CUH

#include "cuda/kernels/schedule.cuh"
#include "cuda/kernels/sm90/bias.cuh"
#include "cuda/kernels/sm90/ring.cuh"
#include "cuda/kernels/verdicts.cuh"

/* Two resident tensors lie one after the other, and so do two streamed ones. Each group's block
 * of the bias follows those, and passes through the second one's gates. */
#define RESIDENT_AT(which) ((which)*TILE_BYTES(GROUP_ROWS, QK_DIM))
#define RESIDENT_BYTES                                                                             \
    (RESIDENT_AT(RESIDENTS - 1) + TILE_BYTES(GROUP_ROWS, INPUT_DIM(RESIDENTS - 1)))
#define STREAMED_AT(which) ((which)*TILE_BYTES(TILE_COLUMNS, STORED_DIM(0)))
#define BIAS_AT(group) (STREAMED_AT(1) + TILE_BYTES(TILE_COLUMNS, VALUE_DIM) + (group)*BIAS_BYTES)
#define BIAS_LOADS (FEATURES == BIASED ? GROUPS : 0)

/* The values of an FP8 cache land last, and pass through gates of their own to be widened. */
#define WIDENS (FEATURES == FP8_PAGED)
#define NARROW_AT BIAS_AT(BIAS_LOADS)
#define STREAMED_BYTES (NARROW_AT + (WIDENS ? TILE_BYTES(TILE_COLUMNS, VALUE_DIM / 2) : 0))

/* Streamed queries bring their LSE_LOG2 and DELTA, and FP8 keys their scales. Those pass through
 * the first tensor's gates, but a cache's come from the widener, through the second's. */
#define BRINGS_FLOATS (ROWS_ARE_KEYS(PART) || IS_FP8)
#define STREAMING_LANES_ARRIVE ((BRINGS_FLOATS && !WIDENS) || (FOR_RACECHECK && IS_MODIFIED))

/* With SHARES_DSCORES, no group can skip a block. */
#define POOL_BYTES TILE_BYTES(TILE_ROWS, TILE_COLUMNS)
#define EXCHANGE_BYTES                                                                             \
    (SHARES_DSCORES ? 2 * POOL_BYTES + TILE_ROWS * STRIP_ROW_BYTES                                 \
                    : IS_PAIRED * TILE_ROWS * TILE_COLUMNS * 4)

/* The room goes first to the stream, then to a second tile's rows, then to a longer stream. The
 * backward holds a block for a whole step, so it needs a third stage unless its steps are long. */
#define TILE_ROOM (SM90_SHARED_BYTES - 1024 - EXCHANGE_BYTES)
#define STAGE_BYTES (STREAMED_BYTES + (BRINGS_FLOATS ? 8 * TILE_COLUMNS : 0))
#define STAGES_BESIDE(resident) ((TILE_ROOM - (resident)*GROUPS * RESIDENT_BYTES) / STAGE_BYTES)
#define RESIDENT_STAGES (STAGES_BESIDE(2) >= (PART == FORWARD || SHARES_DSCORES ? 2 : 3) ? 2 : 1)
#define STREAM_STAGES (STAGES_BESIDE(RESIDENT_STAGES) < 4 ? STAGES_BESIDE(RESIDENT_STAGES) : 4)

/* Warps that stream the columns. With two groups there is one to spare. */
#define STREAMERS (IS_PAGED && GROUPS == 2 ? 2 : 1)

/* One warpgroup's part of a tile. A tile's columns come in blocks of TILE_COLUMNS, and the group
 * works on a run of them: those in which its own 64 rows see something. */
typedef struct __align__(16) Task {
    int32_t blocks; /* negative when the work is done */
    int32_t first_column;
    Range unmasked; /* blocks within these columns need no mask */
    int32_t skipped_before, skipped_after;
    Grid grid;
    Rows rows;   /* of the outputs; the count may be 0 or less */
    int32_t row; /* the first, within the sequence */
    float sink;

    union {
        int32_t sequence;    /* for IS_FP8 */
        int32_t first_token; /* of the sequence's queries, for SHARES_DSCORES */
    };
    char *dq_sums; /* of the first of those, in the first streamed head */
}
Task;

/* The next tile, while survey.cuh looks at it. */
typedef struct Survey {
    Tile tile;
    Site site;
    Range columns[GROUPS]; /* that the rules of visibility give each group */
} Survey;

/* A block's note arrives with its first tensor. There are more notes than stages, so it outlasts
 * the block. */
#define NOTES (IS_MODIFIED ? 8 : 1)

typedef struct Shared {
    /* A group's outputs leave through the buffers that its resident rows came in. */
    char resident[GROUPS][RESIDENT_STAGES][RESIDENT_BYTES];
    char streamed[STREAM_STAGES][STREAMED_BYTES];
    char exchange[EXCHANGE_BYTES + 16]; /* laid out in shared_dq.cuh or paired.cu */
    float floats[STREAM_STAGES][2][BRINGS_FLOATS ? TILE_COLUMNS : 2];
    Task tasks[GROUPS][RESIDENT_STAGES];
    Tile tile;
    Note notes[NOTES];
    /* What the producers of a modified kernel have no registers for. */
    Survey survey;
    Tile own_tile;
    Site own_site;
    Note draft;
    Gate tile_gates[1], task_gates[GROUPS][RESIDENT_STAGES],
        stream_gates[2 + WIDENS][STREAM_STAGES];
} Shared;

enum { NARROW_VALUES = 1 + WIDENS }; /* among the stream's gates */

static_assert(sizeof(Shared) <= SM90_SHARED_BYTES && STREAM_STAGES >= 2, "the tiles do not fit");
static_assert(VALUE_DIM <= QK_DIM, "an output must fit in the buffer that it leaves through");
static_assert(!IS_MODIFIED || (TILE_COLUMNS % 32 == 0 && !SHARES_DSCORES), "not provided for");

INLINE const Sm90Params *maps_of(const AttentionParams *params) {
    return (const Sm90Params *)params;
}

/* This may be read only if the kernel is PAGED. */
INLINE const Sm90PagedParams *paged_params(const AttentionParams *params) {
    return (const Sm90PagedParams *)params;
}

/* This only if IS_FP8. */
INLINE const Sm90Fp8Params *fp8_params(const AttentionParams *params) {
    return (const Sm90Fp8Params *)params;
}

INLINE bool has_blocks(const Sm90Fp8Params *params, const View *scales) {
    return IS_PAGED ? params->paged.pages.has_scale_blocks && scales->data
                    : scales->token_stride != 0;
}

/* And these only if IS_MODIFIED. */
INLINE const Sm90ModifiedParams *whole_params(const AttentionParams *params) {
    return (const Sm90ModifiedParams *)params;
}

INLINE const Modifiers *modifiers_of(const AttentionParams *params) {
    return &whole_params(params)->modifiers;
}

/* Whether a tile leaves out some of the blocks that the rules of visibility give it. */
INLINE bool is_sparse(const AttentionParams *params) {
    return has(modifiers_of(params), HAS_CELLS);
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
    return shared_address(shared->streamed[step % STREAM_STAGES]) + STREAMED_AT(which);
}

INLINE uint32_t narrow_address(Shared *shared, uint32_t step) {
    return streamed_address(shared, 0, step) + NARROW_AT;
}

INLINE uint32_t bias_address(Shared *shared, int group, uint32_t step) {
    return streamed_address(shared, 0, step) + BIAS_AT(group);
}

INLINE void init_barriers(Shared *shared) {
    ring_init(RING(shared->tile_gates), 1,
              STREAMERS * WARP_ARRIVALS + GROUPS + WIDENS * GROUP_ARRIVALS);
    ring_init(RING(shared->stream_gates[0]), 1 + 32 * STREAMING_LANES_ARRIVE,
              GROUPS * GROUP_ARRIVALS);
    ring_init(RING(shared->stream_gates[1]), WIDENS ? GROUP_ARRIVALS : 1 + BIAS_LOADS,
              GROUPS * GROUP_ARRIVALS);
    if (WIDENS)
        ring_init(RING(shared->stream_gates[NARROW_VALUES]), 1, GROUP_ARRIVALS);
    for (int group = 0; group < GROUPS; group++)
        ring_init(RING(shared->task_gates[group]), RESIDENTS, GROUP_ARRIVALS);
    fence_async_proxy();
}

#endif
