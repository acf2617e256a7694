/* What the host passes to each kernel.
 *
 * An attention kernel works on tiles of scores. Its rows stay resident on a multiprocessor while
 * its columns stream past, and it adds up one or two outputs for each row:
 *
 *     part           resident   streamed   outputs
 *     FORWARD        Q          K, V       out
 *     JVP            Q          K, V       out      each with its tangent
 *     WEIGH          Q          K                   it writes the weights, or adds them to the keys
 *     BACKWARD_DQ    Q, dout    K, V       dQ
 *     BACKWARD_DKV   K, V       Q, dout    dK, dV
 *     BACKWARD_DK    K, V       Q, dout    dK       } for modified heads so wide that the
 *     BACKWARD_DV    K          Q, dout    dV       } registers cannot hold both
 *     BACKWARD_DQKV  K, V       Q, dout    dK, dV   and it adds to dQ in memory, in no fixed order,
 *                                                   as on Hopper its splits do to dK and dV
 */
#ifndef CATTN_CUDA_ABI_PARAMS_H
#define CATTN_CUDA_ABI_PARAMS_H

#include "cuda/abi/cache.h"
#include "cuda/abi/fixed_splits.h"

/* Macros, so that a kernel can test its -DPART with the preprocessor. */
#define WEIGH (-4)
#define JVP (-3)
#define SHORT_FORWARD (-2) /* see abi/short.h */
#define DECODE (-1)        /* a forward for few queries, with parameters of its own */
#define FORWARD 0
#define BACKWARD_DQ 1
#define BACKWARD_DKV 2
#define BACKWARD_DK 3
#define BACKWARD_DV 4
#define BACKWARD_DQKV 5
#define SHORT_BACKWARD 6
#define IS_FOR_SHORT(part) ((part) == SHORT_FORWARD || (part) == SHORT_BACKWARD)
#define ROWS_ARE_KEYS(part) ((part) >= BACKWARD_DKV && (part) <= BACKWARD_DQKV)
#define RESIDENTS_OF(part) ((part) == FORWARD || (part) == WEIGH || (part) == BACKWARD_DV ? 1 : 2)
#define OUTPUTS_OF(part)                                                                           \
    ((part) == JVP || (part) == BACKWARD_DKV || (part) == BACKWARD_DQKV ? 2 : (part) != WEIGH)

/* The shared memory of an sm80 kernel, which kernels/sm80/shared.cuh lays out: the resident tensors
 * that are not held in registers, the streamed ones, the pool or the partners' dots, and the
 * small things. */
#define SM80_SHARED_BYTES(part, element_bytes, dim, rows, columns, partners, held, stages)         \
    (((RESIDENTS_OF(part) - (held)) * (rows) + 2 * (stages) * (columns)) * (dim) *                 \
         (element_bytes) +                                                                         \
     ((part) == BACKWARD_DQKV ? (element_bytes) / 2                                                \
                              : ((partners) > 1) * (partners)*RESIDENTS_OF(part)) *                \
         (rows) * (columns)*4 +                                                                    \
     8 * (stages) * (columns) + 256)

/* A TileQueue lies in the workspace. For a varlen batch the scheduler puts one Entry after it for
 * each sequence that has rows, longest first. */
typedef struct __attribute__((aligned(16))) Entry {
    int32_t sequence;
    Span rows, columns;
    int32_t column_splits;
    int32_t first_tile;    /* the tiles of all earlier entries, for one head, with their splits */
    int32_t first_partial; /* of those, the ones that are split */
} Entry;

typedef struct __attribute__((aligned(16))) TileQueue {
    uint32_t claimed;       /* tiles handed out */
    int32_t entries, tiles; /* of a ragged batch; tiles for one head */
    uint32_t large_lse;
} TileQueue;

/* The kernel that prepares a backward pass writes this there if any query has a large LSE. Nothing
 * clears it: where the workspace happens to hold it, the kernels only look more closely. */
#define LARGE_LSE_SEEN 0x7fa5e15eU

/* Pack-GQA: a forward kernel's rows may be a few tokens in several heads that share their keys.
 * Each unit of a tile, which is GROUP_ROWS or else all of it, has `tokens` rows of one head, then
 * as many of the next, and so on. Any rows after those are unused. */
typedef struct Packing {
    int32_t heads, tokens;
    uint32_t reciprocal; /* 2^16 / tokens, rounded up */
} Packing;

/* The work of one kernel, in `heads` lines of tiles for each sequence. Where rows are queries, line
 * h has the heads from h * packing.heads on, and `sharers` heads stream the same KV head. Where
 * they are keys, it has KV head h / group_splits, and streams `repeats` heads, one after another,
 * from h * repeats on. */
typedef struct Schedule {
    Sequences rows, columns;
    TileQueue *queue; /* NULL if the tiles are dealt out in a fixed order */
    Visibility rules;
    int32_t sequences, heads;
    int32_t group_splits, repeats, sharers;
    Packing packing;
    int32_t column_splits;   /* of each tile, unless the scheduler finds them for each sequence */
    int32_t most_tiles;      /* for one head: exact, or if it is_sorted a bound */
    int32_t section_columns; /* how many, over all heads, to keep in the L2 cache at once */
    int32_t last_section;    /* the tiles that the last section must have, in a dense batch */
    bool head_by_head;       /* through a dense batch, whose sequences share each head's bias */
} Schedule;

INLINE bool schedule_is_ragged(const Schedule *schedule) {
    return is_ragged(&schedule->rows) || is_ragged(&schedule->columns);
}

/* Whether the scheduler puts entries after its queue. A ragged batch with no queue is so brief that
 * each sequence gets the tiles of the longest that there could be. */
INLINE bool is_sorted(const Schedule *schedule) {
    return schedule_is_ragged(schedule) && schedule->queue;
}

/* The tensor cores round their sums towards zero, by about 1e-7 for every 16 terms, and even sums
 * that are rounded well drift too far for fp32. So a sum stays in registers for this many columns
 * at most, and is then set aside in the workspace, with room for the softmax's state. */
#define LONGEST_SUM(element_bytes) ((element_bytes) == 4 ? 8192 : 32768)
#define ASIDE_FLOATS(rows, output_columns) ((rows) * (output_columns) / 8 * 9)

/* How a Hopper kernel overlaps its neighbours on the stream, by programmatic dependent launch
 * (PDL).
 *
 * Usually a kernel lets the next one start at once, and that one waits for it to end before it
 * touches global memory. But the parts of one backward pass need nothing from each other, so they
 * run as a PDL chain, each on the multiprocessors that the one before it has left. The first waits
 * for the inputs before it lets the second start. The others then need not wait at all, except that
 * one of their blocks does so before it ends, which keeps the stream's order for what follows.
 *
 * A kernel that started early would sit on the spare multiprocessors, so with those none may.
 */
enum { USUAL, OPENS_PDL_CHAIN, FOLLOWS_IN_PDL_CHAIN, STARTS_NO_OTHER };

/* BACKWARD_DQKV adds up dQ in fp32 as [batch, head, panel, token, PANEL_COLUMNS], so that a block's
 * queries are one run of memory. As a View, its last axis is the panel. Within a panel, each family
 * orders the pieces to suit its instructions. */
#define PANEL_COLUMNS 64
#define PANEL_ROW_BYTES (PANEL_COLUMNS * 4)
#define PIECE_BYTES (PIECE_COLUMNS * 4)
enum { IN_ORDER, SWIZZLED, INTERLEAVED };

/* Within a row. It lets a Hopper warp assemble its rows without bank conflicts. */
INLINE uint32_t swizzled_offset(uint32_t piece, uint32_t token) {
    return (piece ^ token % 4) * PIECE_BYTES;
}

/* Within a panel. Eight tokens lie piece by piece, the even ones first, so that each atomic
 * addition of an sm80 warp goes to one cache line. A last block may add zeros past the end. */
#define INTERLEAVED_TOKENS 8
#define DQ_SLACK_BYTES (LARGEST_TILE * (int64_t)PANEL_ROW_BYTES)

INLINE int64_t interleaved_offset(uint32_t piece, uint32_t token) {
    uint32_t place = token % 2 * 4 + token % INTERLEAVED_TOKENS / 2;
    return (int64_t)(token - token % INTERLEAVED_TOKENS) * PANEL_ROW_BYTES +
           (piece * INTERLEAVED_TOKENS + place) * PIECE_BYTES;
}

/* In the backward pass a score is scale * x, where x is q.k or what the modifiers have made of it.
 */
typedef struct LastFactor {
    float scale, scale_log2, inverse;
} LastFactor;

typedef struct BackwardParams {
    View row_stats, dq_sums;
    LastFactor factor;
    float gradient_scale; /* the problem's own scale, for dQ and dK */
} BackwardParams;

typedef struct AttentionParams {
    Schedule schedule;
    View outputs_fp32[2]; /* if the first one's data is not NULL, they replace `outputs` */
    int32_t input_dims[2], output_dims[2];
    float *aside; /* [blocks][ASIDE_FLOATS]; NULL if no sum can pass LONGEST_SUM */
    int32_t overlap;
    /* In the forward pass a score is sign * scale * x, with a sign of 1, -1 or 0 and a scale above
     * 0. In the backward pass the sign is 1. */
    float sign, scale, scale_log2;
    union {
        Epilogue epilogue;
        BackwardParams backward;
    };
    Partials partials; /* of the forward pass */
} AttentionParams;

/* The tangents that a JVP kernel does not load as tiles. The data of any may be NULL. */
typedef struct JvpParams {
    Elements bias, sinks;
    View lse;
    float scale; /* the problem's own */
} JvpParams;

/* A cattn_weights, whose tensors have been cleared. The data of either may be NULL. */
typedef struct WeighParams {
    View key_totals, rows;
    Range queries; /* of `rows`, along q's tokens */
} WeighParams;

/* Each family of kernels adds the tensors, in the form that its loads take. */
typedef struct Sm80Params {
    AttentionParams attention;
    View resident[2], streamed[2], outputs[2];
    Modifiers modifiers;
    Cache cache;
    View streamed_tangents[2];
    JvpParams jvp;
    WeighParams weigh;
} Sm80Params;

typedef struct PagedLoader {
    TensorMap late[2]; /* the streamed tensors again, for page boxes that begin late */
    View loose[2];     /* and for LOOSE_ROWS */
    Pages pages;
    int32_t box_rows;
} PagedLoader;

/* Each is [sequence or page, block of tokens, head], and its data may be NULL. Outside a cache, an
 * FP8 variant gets values that are dequantised already, and scaled if they had blocks. */
typedef struct Fp8Scales {
    View q, k, v;
    int32_t block_log2;
} Fp8Scales;

/* A member for each axis of abi/features.h. A kernel reads those that it has features of. */
typedef struct Sm90Extras {
    TensorMap bias, streamed_tangents[2];
    PagedLoader paged;
    Fp8Scales scales;
    Modifiers modifiers;
    FixedPartials fixed;
    JvpParams jvp;
} Sm90Extras;

/* Every byte adds to a launch's time, so a plain kernel's parameters end before the extras. */
#if defined(FEATURES) && !IS_JVP
#define SM90_EXTRAS (((FEATURES) & ~(HAS_PACKED_HEADS | HAS_ROW_MAX)) != PLAIN)
#else
#define SM90_EXTRAS 1
#endif

typedef struct Sm90Params {
    AttentionParams attention;
    TensorMap resident[2], streamed[2], outputs[2], blank;
    Sm90Extras extras[SM90_EXTRAS];
} Sm90Params;

/* Beside the consumers' there is one for the producers, and maybe one that dequantises a cache. A
 * tile of only GROUP_ROWS has a pair of consumers (kernels/sm90/paired.cu). */
#define SM90_WARPGROUPS(features, rows)                                                            \
    (1 + (rows) / GROUP_ROWS + ((rows) == GROUP_ROWS) + (features) / HAS_FP8_CACHE % 2)

#define DBIAS_TILE 128 /* queries, and keys */
#define SM80_DBIAS_THREADS (2 * GROUP_THREADS)
#define SM80_DBIAS_BYTES (72 * 1024)
#define SM90_DBIAS_THREADS (3 * GROUP_THREADS)

typedef struct DbiasParams {
    Modifiers modifiers;
    Sequences queries, keys;
    Visibility rules;
    int32_t sequences, heads, group;
    int32_t input_dims[2];
    View row_stats;
    Elements dbias;
    int32_t shape[4];  /* of dbias: sequences, queries, heads, keys */
    uint32_t steps[4]; /* that each of its tiles sums along those axes */
    uint32_t tiles;
    /* With more than one split, each takes a share of every tile's steps, and `dbias` is their fp32
     * sums, one split after another along its first axis. */
    uint32_t splits;
} DbiasParams;

typedef struct Sm80DbiasParams {
    DbiasParams common;
    View of_queries[2], of_keys[2]; /* Q and dout; K and V */
} Sm80DbiasParams;

typedef struct Sm90DbiasParams {
    DbiasParams common;
    TensorMap of_queries[2], of_keys[2], bias, blank;
} Sm90DbiasParams;

#define ADD_SPLITS_THREADS 256

typedef struct AddSplitsParams {
    Elements to;
    const float *from; /* [splits] dense copies of `to` */
    Extent extent;
    int32_t splits;
} AddSplitsParams;

#define DSINKS_THREADS 1024

typedef struct DsinksParams {
    Elements sinks, dsinks;
    View lse, row_stats;
    Sequences queries;
    int32_t sequences, batch;
} DsinksParams;

/* The floats that the backward pass keeps for each query, as the last axis of a View. Its loops
 * load the first two. The next two are set only for a large LSE, and only fp16 has the last two. */
enum { LSE_LOG2, DELTA, LARGE_LSE, LSE_REMAINDER, DSCORE_SCALE, DOUT_NORM, ROW_STATS };
#define ROW_STATS_OF(is_fp16) ((is_fp16) ? ROW_STATS : DSCORE_SCALE)

/* How the backward's kernels find dout.v in fp32, which the kernel that prepares must follow. A
 * warp sums so many columns of a variant's `dim`. */
#define FP32_SHARE(dim) ((dim) == 128 ? 128 : 64)

#define PREPARE_THREADS 256
#define PREPARE_LANES 4 /* to a query; few, since each must find its addresses */
#define MOST_LAUNCHES 3

typedef struct PrepareParams {
    View out, out_remainder, dout; /* with contiguous, aligned rows */
    View lse, lse_remainder, dlse; /* the data of dlse and of the remainders may be NULL */
    View row_stats;
    Elements v;
    View value_norms; /* these two are for fp16 */
    Extent of_values;
    char *sums; /* to clear */
    int64_t sums_bytes;
    TileQueue *queues[MOST_LAUNCHES]; /* to reset; some may be NULL */
    Extent extent;                    /* of out */
    int32_t out_dtype;
    int32_t share;    /* for fp32 */
    bool has_padding; /* so that many queries may be unused */
    bool has_inverse; /* or no score is large, whatever a sink makes of the LSE */
} PrepareParams;

#define DSCORE_SCALE_THREADS 1024

typedef struct DscoreScaleParams {
    View row_stats, value_norms;
    Sequences queries, keys;
    int32_t sequences, kv_heads, group;
    int32_t team; /* the threads for one KV head of one sequence: a warp, or a whole block */
    float dropout_factor;
} DscoreScaleParams;

#define SCHEDULER_THREADS 256

/* A thread block's nanoseconds for a block of columns, and for the rest of a tile. */
typedef struct Costs {
    float block, tile;
} Costs;

#define SPLIT_TILE_COST 1.5F /* times that of a whole tile, since it also leaves sums in fp32 */

typedef struct SchedulerParams {
    Schedule schedule;
    int32_t tile_tokens;
    int32_t rows_left_out, columns_left_out; /* a sequence within both is another kernel's */

    /* A forward pass may have room for partials. For a ragged batch the scheduler then chooses the
     * splits. It clears whichever of the headings and the arrivals is not NULL. */
    Heading *headings;
    uint32_t *arrivals;
    int32_t slots, tile_columns, places;
    SplitLimits limits;
    Costs costs;
} SchedulerParams;

#define FILL_THREADS 256
#define MOST_FILLINGS 6 /* the output and the LSE, their remainders, and their tangents */

/* A result whose rows are contiguous and aligned to 4 bytes, and what its unused ones get. */
typedef struct Filling {
    View view;
    int32_t heads, words; /* of a row; 0 if there is no tensor */
    float unused;
} Filling;

/* The queries or the keys, with the results that have a row for each of them. */
typedef struct FilledSide {
    Sequences sequences;
    Filling results[MOST_FILLINGS];
    int32_t batch; /* the results' first axis; 0 if none has unused rows */
} FilledSide;

typedef struct FillParams {
    FilledSide queries, keys;
    Visibility rules;
    Pages pages;
    const bool *lost_token; /* as in Cache */
    int32_t sequences;
    int32_t checkers;        /* the first so many thread blocks; the others fill unused rows */
    int32_t decoded_queries; /* a decode kernel has checked the keys of a sequence with so few */
    bool inputs_are_ready;   /* the scheduler or the append has waited for them */
} FillParams;

/* How many sequences a thread block checks at once. All its threads share the pages of one. */
#define CHECKED_TOGETHER(pages) ((pages).table ? 1 : FILL_THREADS)

#define COPY_THREADS 256
#define COPY_RUN 256 /* the columns of a row that a warp takes at a time */

typedef struct CopyParams {
    View to, from;
    Extent extent;
    int32_t element_bytes;
    int32_t padded_dim; /* of `to`, which gets zeros from the extent's dim on */
} CopyParams;

#define GATHER_THREADS 256

/* to[batch, token, head] = scale * the sum of from[batch, token, head * splits + s], rounded. */
typedef struct GatherParams {
    View to, from;  /* in DTYPE, and in fp32 by panels; both have whole pieces */
    View row_stats; /* whose DSCORE_SCALE is undone; the data may be NULL */
    Extent extent;  /* of `to`; if INTERLEAVED, with each eight tokens as one */
    int32_t tokens, splits;
    float scale;
    int32_t order; /* IN_ORDER, SWIZZLED or INTERLEAVED */
    uint32_t threads_of_row;
} GatherParams;

#endif
