/* cattn: exact attention, computed in tiles, on CPUs and NVIDIA GPUs.
 *
 *     cattn_attention problem = {
 *         .size = sizeof problem,
 *         .q = cattn_dense(q, CATTN_BF16, batch, n, heads, dim),
 *         .k = cattn_dense(k, CATTN_BF16, batch, n, kv_heads, dim),
 *         .v = cattn_dense(v, CATTN_BF16, batch, n, kv_heads, dim),
 *         .out = cattn_dense(out, CATTN_BF16, batch, n, heads, dim),
 *         .causal = true,
 *     };
 *     if (cattn_forward(&problem, NULL) != CATTN_OK)
 *         fprintf(stderr, "%s\n", cattn_last_error());
 *
 * Rules for the whole interface:
 *
 * - A struct that starts with `size` may gain fields at its end in a later release. Set `size` to
 *   its sizeof and leave zero whatever you do not use: zero means default or off. A library that is
 *   older than your header accepts the struct as long as the fields it does not know are zero.
 * - Every function may be called from any thread, at the same time as any other.
 * - The library never prints and never exits. A call that fails has written nothing, unless the
 *   CUDA driver failed while the call was putting its kernels on the stream.
 */
#ifndef CATTN_H
#define CATTN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CATTN_VERSION_MAJOR 0
#define CATTN_VERSION_MINOR 1
#define CATTN_VERSION_PATCH 0

/* Limits, which a later release may raise. */
#define CATTN_MAX_TOKENS 1000000000 /* along a tensor's second axis */
#define CATTN_MAX_DIM 512           /* the head dimension of v and out */
#define CATTN_MAX_CACHE_DIM 576     /* that of q and k in any call: the width of an MLA cache */
#define CATTN_MAX_TREE 64           /* queries under a tree mask */
#define CATTN_MAX_PARTS 32          /* in one merge */
#define CATTN_MAX_OPERATIONS 256 /* in one function; a read counts once for each of its indices */
#define CATTN_MAX_CAPTURED 8     /* tensors in one function */

#define CATTN_MAX_RANK 8 /* of a captured tensor; the layouts of two structs rest on it */

#if defined(__GNUC__)
#define CATTN_API __attribute__((visibility("default")))
#else
#define CATTN_API
#endif

/* ---- Errors and version ---------------------------------------------------------------------- */

/* A later release may add more kinds of failure. */
typedef enum cattn_status {
    CATTN_OK = 0,
    CATTN_INVALID = 1,             /* the arguments are wrong, or unknown to this version */
    CATTN_UNSUPPORTED = 2,         /* they are right, but this build or device cannot serve them */
    CATTN_WORKSPACE_TOO_SMALL = 3, /* a plan gives the size */
    CATTN_DEVICE_ERROR = 4,        /* the CUDA driver is missing, or reported a failure */
    CATTN_OUT_OF_MEMORY = 5
} cattn_status;

/* Why this thread's latest failed call failed: the argument, its value and what would be accepted.
 * Never NULL. The text lasts until the thread's next failure. */
CATTN_API const char *cattn_last_error(void);

/* The same failure as data, for a binding that has its own names for the arguments. The field is
 * the offending one, as the message spells it ("k_lengths", "tokens->k"), or NULL if none is to
 * blame. The template is the message with each field's name in braces, as in "{page_table}[0, 1] is
 * 7", and with any other brace doubled. It is never NULL. Both last as long as the message. */
CATTN_API const char *cattn_last_error_field(void);
CATTN_API const char *cattn_last_error_template(void);

/* The version of the library that is loaded, as "major.minor.patch". */
CATTN_API const char *cattn_version(void);

/* ---- Tensors --------------------------------------------------------------------------------- */

typedef enum cattn_dtype {
    CATTN_ABSENT = 0, /* an optional tensor that is not given */
    CATTN_F32 = 1,
    CATTN_BF16 = 2,
    CATTN_F16 = 3,
    CATTN_BOOL = 4,    /* one byte, which is true unless it is 0 */
    CATTN_F8_E4M3 = 5, /* OCP's: an infinity becomes NaN, and other large numbers +-448 */

    /* ggml's quantised blocks, for a KV cache on the host. A block holds CATTN_QUANT_BLOCK elements
     * of a row, and begins with an fp16 scale d. A block that is written from an infinity, a NaN,
     * or numbers whose scale is beyond fp16, is all NaN. */
    CATTN_Q8_0 = 6, /* then 32 signed bytes b: element i is d * b[i] */
    CATTN_Q4_0 = 7, /* then 16 bytes: d * (b[i] % 16 - 8), and element i + 16 d * (b[i] / 16 - 8) */

    CATTN_U8 = 8,  /* plain bytes, for out_remainder and captured tensors */
    CATTN_I32 = 9, /* these two are for captured tensors alone */
    CATTN_I64 = 10
} cattn_dtype;

#define CATTN_QUANT_BLOCK 32

/* A view of memory that the caller owns. Element (a, b, c, d) lies at
 * data + a * stride[0] + b * stride[1] + c * stride[2] + d * stride[3], counted in elements.
 * Any strides will do, negative ones too. On an input, a stride of 0 broadcasts.
 *
 * Quantised blocks are counted in elements too. Their last stride is 1, their last size and other
 * strides are multiples of CATTN_QUANT_BLOCK, and `data` is the start of a block, aligned to 2. */
typedef struct cattn_tensor {
    void *data;       /* aligned to one element; may be NULL if there are no elements */
    int32_t dtype;    /* a cattn_dtype */
    int32_t reserved; /* 0 */
    int64_t shape[4];
    int64_t stride[4];
} cattn_tensor;

/* A view of a contiguous row-major array. */
CATTN_API cattn_tensor cattn_dense(const void *data, cattn_dtype dtype, int64_t size0,
                                   int64_t size1, int64_t size2, int64_t size3);

/* The bytes in one element, or in one quantised block, and the dtype's name ("bf16"). 0 and NULL
 * for what is no dtype. */
CATTN_API size_t cattn_dtype_bytes(cattn_dtype dtype);
CATTN_API const char *cattn_dtype_name(cattn_dtype dtype);

/* Converts `count` contiguous numbers in host memory, rounding to nearest even. It is here because
 * C has no 16-bit floating types. The two arrays must not overlap. Quantised blocks are rounded
 * as ggml rounds them, and `count` must then be a multiple of CATTN_QUANT_BLOCK. */
CATTN_API cattn_status cattn_convert(void *to, cattn_dtype to_dtype, const void *from,
                                     cattn_dtype from_dtype, size_t count);

/* ---- Where a call runs ----------------------------------------------------------------------- */

typedef enum cattn_backend {
    CATTN_CPU = 0,      /* host memory; the call returns when the result is ready */
    CATTN_CUDA = 1,     /* device memory; the call returns when the work is on the stream */
    CATTN_REFERENCE = 2 /* host memory; naive, serial and in double, for checking the others */
} cattn_backend;

/* Runs task(argument, i) once for each i in [0, count) and returns when all are done. The tasks
 * never wait for each other, so they may run in any order, or one after another. */
typedef void cattn_task(void *argument, int32_t index);
typedef void cattn_run_tasks(void *context, int32_t count, cattn_task *task, void *argument);

/* A NULL pointer in place of this struct means all defaults: the CPU, with all its cores. */
typedef struct cattn_where {
    size_t size;
    int32_t backend; /* a cattn_backend */

    /* CUDA: the device's ordinal, and a cudaStream_t or CUstream (NULL is the default stream). The
     * call works in the thread's current context if that is on this device, and otherwise in the
     * device's primary context. It neither allocates nor waits, so a graph can capture it,
     * but the driver may do both when it loads a kernel for its first use: see cattn_preload.
     * On the host both must be 0. */
    int32_t device;
    void *stream;

    /* Scratch memory on the back end's device, of the size that the call's plan gives. Its
     * contents and alignment do not matter. Calls that may overlap in time each need their own.
     * On the host it may be NULL, and the call then allocates what it needs. */
    void *workspace;
    size_t workspace_bytes;

    /* CPU: your own thread pool in place of cattn's, and the most threads to use (0 means as many
     * as the process may run at once). Neither changes a bit of the result. */
    cattn_run_tasks *run_tasks;
    void *run_tasks_context;
    int64_t threads;

    /* CUDA: how many multiprocessors the attention kernels leave free, for communication that runs
     * beside them. At least one is always used. The short kernel that decodes from a cache uses
     * all. */
    int64_t spare_multiprocessors;
} cattn_where;

/* ---- Score and mask functions ---------------------------------------------------------------- */

/* Each operation gives a float, an int (of 32 bits, which wraps) or a bool. Its operands a, b and c
 * share one type unless it says otherwise: nothing is converted by itself. */
typedef enum cattn_opcode {
    /* The function's arguments: a float, which a mask function does not have, and four ints. */
    CATTN_OP_SCORE = 1,
    CATTN_OP_BATCH = 2,
    CATTN_OP_HEAD = 3,
    CATTN_OP_QUERY = 4,
    CATTN_OP_KEY = 5,

    /* Constants. A GPU compiles them in, so a number that changes belongs in a captured tensor. */
    CATTN_OP_FLOAT = 6, /* `number` */
    CATTN_OP_INT = 7,   /* `integer` */
    CATTN_OP_BOOL = 8,  /* whether `integer` is not 0 */

    /* captured[tensor][a, b, ...], with an int for each axis. A negative index counts from the end,
     * and an index that is then outside its axis is clamped. Numbers are read as a float, and
     * integers as an int, which is the low half of a CATTN_I64. */
    CATTN_OP_READ = 9,
    CATTN_OP_SIZE = 10, /* captured[tensor].shape[integer] */

    CATTN_OP_TO_FLOAT = 11, /* of an int or a bool */
    CATTN_OP_TO_INT = 12,   /* of a bool, or of a float: towards 0, saturating, and 0 for NaN */
    CATTN_OP_WHERE = 13,    /* a ? b : c, where a is a bool */

    /* Of floats or ints. MIN and MAX pass NaN on, and on a tie give a the gradient. */
    CATTN_OP_ADD = 14,
    CATTN_OP_SUB = 15,
    CATTN_OP_MUL = 16,
    CATTN_OP_MIN = 17,
    CATTN_OP_MAX = 18,
    CATTN_OP_NEG = 19,
    CATTN_OP_ABS = 20,

    /* Of floats or ints, giving a bool. The last two also take bools. */
    CATTN_OP_LESS = 21,
    CATTN_OP_LESS_EQUAL = 22,
    CATTN_OP_EQUAL = 23,
    CATTN_OP_NOT_EQUAL = 24,

    /* Of bools, or of the bits of ints. */
    CATTN_OP_AND = 25,
    CATTN_OP_OR = 26,
    CATTN_OP_XOR = 27,
    CATTN_OP_NOT = 28,

    /* Of ints. Division rounds down, as in Python, and both it and the remainder are 0 if b is. A
     * shift to the right keeps the sign. A count outside 0 to 31 shifts every bit out. */
    CATTN_OP_FLOOR_DIV = 29,
    CATTN_OP_MOD = 30,
    CATTN_OP_SHIFT_LEFT = 31,
    CATTN_OP_SHIFT_RIGHT = 32,

    /* Of floats. */
    CATTN_OP_DIV = 33,
    CATTN_OP_POW = 34,
    CATTN_OP_FLOOR = 35,
    CATTN_OP_SQRT = 36,
    CATTN_OP_EXP = 37,
    CATTN_OP_EXP2 = 38,
    CATTN_OP_LOG = 39,
    CATTN_OP_LOG2 = 40,
    CATTN_OP_TANH = 41,
    CATTN_OP_SIN = 42,
    CATTN_OP_COS = 43
} cattn_opcode;

/* Fields that its opcode does not use are ignored. */
typedef struct cattn_operation {
    int32_t opcode;                   /* a cattn_opcode */
    int32_t operands[CATTN_MAX_RANK]; /* earlier operations, by their index */
    int32_t tensor;                   /* an index into the function's captured tensors */
    int32_t integer;
    float number;
} cattn_operation;

/* Like a cattn_tensor, with any rank. It holds and spans fewer than 2^31 elements. */
typedef struct cattn_captured {
    void *data;
    int32_t dtype; /* fp32, bf16, fp16, CATTN_BOOL, CATTN_U8, CATTN_I32 or CATTN_I64 */
    int32_t rank;  /* from 0 to CATTN_MAX_RANK */
    int64_t shape[CATTN_MAX_RANK];
    int64_t stride[CATTN_MAX_RANK];
} cattn_captured;

/* Its result is that of its last operation. Both arrays are in host memory, and are not needed once
 * the call returns. The captured tensors' data is on the back end's device. A GPU compiles a
 * function at its first use, but not again for other data, shapes or strides. */
typedef struct cattn_function {
    size_t size;
    const cattn_operation *operations;
    int64_t operation_count;
    const cattn_captured *captured;
    int64_t captured_count;
} cattn_function;

/* ---- Attention ------------------------------------------------------------------------------- */

/* The arrays of integers that a call may have, as the bits of a set. */
typedef enum cattn_index_array {
    CATTN_Q_OFFSETS = 1,
    CATTN_K_OFFSETS = 2,
    CATTN_Q_LENGTHS = 4,
    CATTN_K_LENGTHS = 8,
    CATTN_Q_STARTS = 16,
    CATTN_K_STARTS = 32,
    CATTN_PAGE_TABLE = 64,
    CATTN_SLOTS = 128,
    CATTN_POSITIONS = 256
} cattn_index_array;

typedef struct cattn_new_tokens cattn_new_tokens;

/* out = dropout(softmax(scores over the visible keys)) v, for each sequence and head, where
 * scores = score_mod(softcap(scale * q k^T)) - alibi * distance + bias. */
typedef struct cattn_attention {
    size_t size;

    /* q, k and v share one dtype, except that on the host fp32 queries may meet a k and v that are
     * both bf16 or both fp16, which are read in place. For CATTN_F8_E4M3, see q_scale. kv_heads
     * divides heads, and query head h reads KV head h / (heads / kv_heads). The outputs may overlap
     * neither an input nor each other. */
    cattn_tensor q;   /* [batch, queries, heads, dim] */
    cattn_tensor k;   /* [batch, keys, kv_heads, dim] */
    cattn_tensor v;   /* [batch, keys, kv_heads, value_dim] */
    cattn_tensor out; /* [batch, queries, heads, value_dim], in q's dtype or in fp32 */
    cattn_tensor lse; /* optional: [batch, heads, queries, 1] in fp32, ln(sum of exp(score)) */

    /* Sequences of different lengths. The arrays live on the same device as the tensors.
     *
     * With q_offsets, q is packed: its batch is 1, and sequence s owns the tokens from
     * q_offsets[s] up to q_offsets[s + 1], in out and lse too. Without, sequence s owns q[s].
     * With q_lengths, it uses only the first q_lengths[s] of the tokens that it owns.
     * k_offsets and k_lengths say the same of k and v, whether or not q is packed.
     *
     * A query that no sequence uses gets an output of 0 and an LSE of -infinity. Values out of
     * range are an error on the host. On a GPU, that sequence's output, LSE and gradients are NaN.
     * For the error there, see cattn_check_indices, or put CATTN_VALIDATE=1 in the environment,
     * which makes the call wait for the stream and check, and so cannot be captured. */
    int64_t sequences;        /* needed with offsets; otherwise 0 or the batch */
    const int32_t *q_offsets; /* optional: [sequences + 1] */
    const int32_t *k_offsets; /* optional: [sequences + 1] */
    const int32_t *q_lengths; /* optional: [sequences] */
    const int32_t *k_lengths; /* optional: [sequences] */

    double scale; /* of any sign, finite as a float; by default 1 / sqrt(dim) */

    /* Query i stands at position p = query_position + i among the keys. By default the last query
     * of each sequence stands at its last key; a query_position of 0 puts the first query at the
     * first key, as PyTorch does. Key j is visible if every rule that is given allows it. A query
     * with no visible key gets an output of 0 and an LSE of -infinity. */
    int64_t query_position; /* within CATTN_MAX_TOKENS of 0 */
    int64_t window_left;    /* j >= p - window_left; not negative */
    int64_t window_right;   /* j <= p + window_right; not negative */
    int64_t chunk;          /* floor(j / chunk) == floor(p / chunk); not negative */
    bool causal;            /* j <= p */

    /* A field above counts if it is not zero, or if its flag here says that the zero is meant. */
    bool has_sequences;
    bool has_scale;
    bool has_query_position;
    bool has_window_left;
    bool has_window_right;
    uint8_t reserved[2]; /* 0 */

    /* All that follows is optional. The tensors have the axes of the scores, [sequences, heads,
     * queries, keys], and an axis of size 1 is broadcast. Queries and keys count from the start of
     * their own sequence. On a side with offsets, and along the keys of a cache with k_lengths or a
     * page table, the axis may have any size that holds the longest sequence, and a longer sequence
     * is out of range. Numbers are in fp32, bf16 or fp16, whatever q's dtype is. */
    cattn_tensor mask; /* CATTN_BOOL; a key is visible only where this is true */
    cattn_tensor bias; /* -infinity hides a key, as a mask does */

    /* What cattn_summarize made of that mask and that bias, with its size. Otherwise each call
     * makes its own. */
    const void *mask_summary;
    size_t mask_summary_bytes;
    const void *bias_summary;
    size_t bias_summary_bytes;

    /* A mask with one CATTN_BOOL for each block of so many queries and keys, where the last blocks
     * may be cut short. Multiples of 64 are fastest. */
    cattn_tensor block_mask;
    int64_t block_queries;
    int64_t block_keys;

    double softcap;     /* above 0: score = softcap * tanh(score / softcap) */
    cattn_tensor alibi; /* [sequences, heads, 1, 1]: score -= alibi * |p - j| */

    /* [1, heads, 1, 1]: one more score for each query, taken as it is. It has no value, so it only
     * adds to the softmax's denominator and to the LSE. */
    cattn_tensor sinks;

    /* The share of the weights to drop, from 0 to 1. The rest are divided by 1 - dropout, and the
     * LSE does not change. Which are dropped depends on the seed, the offset, the sequence, the
     * head, the query and the key, and on nothing else. The two pointers lead to memory on the
     * tensors' device, whose contents are added to the seed and the offset when the work runs, so
     * a captured graph can drop other weights in each replay. */
    double dropout;
    uint64_t dropout_seed;
    uint64_t dropout_offset;
    const uint64_t *dropout_seed_at;
    const uint64_t *dropout_offset_at;

    /* Left padding: sequence s leaves out the first q_starts[s] of the tokens that it would use,
     * and its queries count from there. q_lengths includes the padding. Likewise for the keys. */
    const int32_t *q_starts; /* [sequences] */
    const int32_t *k_starts; /* [sequences] */

    /* Says that k and v are a KV cache, of which k_lengths gives the part that is filled. Only the
     * rows that some query sees have any effect, and no page without such a row is looked up.
     * Causality, windows and chunks decide what is seen: a row that only a mask, a bias or a tree
     * hides must be in a valid page, and must not hold NaN.
     *
     * A cache is never copied, so its rows must be contiguous, and on a GPU whole multiples of 16
     * bytes and aligned to that. It has no k_offsets, no dropout and no backward pass.
     *
     * k and v have q's dtype, or CATTN_F8_E4M3. On the host they need not be alike, and each may
     * also be in CATTN_Q8_0 or CATTN_Q4_0, or under fp32 queries in bf16 or fp16. Where v is a view
     * of k's first columns, as in latent attention, those are read once. */
    bool has_cache;

    /* Makes a query's output and LSE depend, to the bit, on nothing but its own row of scores and
     * those values: not on the other queries, the batch, the threads or the pages, nor on whether
     * the keys are in a cache. That holds for one build on one kind of device. It is slower. */
    bool invariant;
    uint8_t reserved_too[6]; /* 0 */

    /* With a page table, which needs has_cache, k and v are [pages, page size, kv_heads, dim], and
     * row j of sequence s is in page page_table[s * page_table_stride + j / page size]. Sequences
     * may share pages. A table with one column thus picks a row of an ordinary batch. Without a
     * table, sequence s has page s. */
    const int32_t *page_table; /* [sequences, pages_per_sequence] */
    int64_t pages_per_sequence;

    /* At least pages_per_sequence. 0 is the default, which is just that: it does not broadcast. */
    int64_t page_table_stride;

    /* An FP8 element stands for itself times its scale, which by default is 1. Scales are fp32, and
     * an axis of size 1 is broadcast. Those of whole sequences are [sequences, kv_heads, 1, 1].
     * Outside a cache there may instead be one for each block of scale_block tokens along the
     * tensor's second axis: [batch, kv_heads, blocks, 1]. For a cache, see cache_scale_block.
     * Scales are finite and above 0, or outside a cache also 0. A scale that covers no used token
     * may be anything, except that attention over a cache needs each whole sequence's to be valid,
     * even if the sequence is empty. */
    cattn_tensor k_scale;
    cattn_tensor v_scale;

    /* For speculative drafts in a cache: CATTN_BOOL, [sequences, 1, n, n], where the first axis may
     * be 1. A sequence with m <= n queries has its drafts as its last m keys, and query i sees the
     * j-th of those only if tree_mask[s, 0, i, j] is true.
     *
     * The count of queries alone decides: a chunk of a prompt with at most n gets the tree too, and
     * a sequence with more gets none. So in a mixed batch give each sequence its own mask, which is
     * lower-triangular for a prompt, and let n cover the largest tree. Windows, chunks and ALiBi go
     * by a draft's index among the keys, not by its depth in the tree. */
    cattn_tensor tree_mask;

    /* Like k_scale, with q's heads, for a q in FP8. Then wide_dtype takes the place of q's dtype
     * for out. Hopper may multiply q by k in FP8. All else is done on inputs
     * that are dequantised to that dtype. There is no backward pass, and no invariant mode. */
    cattn_tensor q_scale;
    int64_t scale_block; /* a power of two; by default 1 */
    int32_t wide_dtype;  /* bf16 or fp16; by default fp16 if out is, and otherwise bf16 */

    /* A power of two gives an FP8 cache a scale for each block of so many rows of a page: k_scale
     * and v_scale are then [pages, kv_heads, blocks, 1]. By default they go by sequence. */
    int32_t cache_scale_block;

    /* One new token for each query, which cattn_forward appends to the cache before it attends, as
     * cattn_append would. If they have a rotated_q, that is what attends. On a GPU, a sequence that
     * has a token with no valid row, page, slot or position gets NaN. If the append finds scales,
     * those of the older rows are checked only after it has written. */
    const cattn_new_tokens *new_tokens;

    /* The cattn_index_arrays whose pointers, here or in the new tokens, really lead to int64_t. */
    uint64_t int64_arrays;

    /* What rounding takes from out and lse. cattn_forward writes each that is given, which needs
     * lse too, and cattn_backward reads it, for the true gradients. Without the first, the rounding
     * of a 16-bit out goes into dq and dk. Without the second, gradients are accurate only where
     * the LSE is within 1e4 of 0, and so not in a row whose every key has a bias of -1e9. Their
     * contents are private to the release, and fit only the out and lse that they were written
     * with. */
    cattn_tensor out_remainder; /* CATTN_U8, in the shape of an out that is not fp32 */
    cattn_tensor lse_remainder; /* like lse */

    /* Like lse: each query's largest score over its visible keys, as QK-clip wants it, or -infinity
     * if it has none. A sink is no key. Only cattn_forward writes it; cattn_jvp refuses it. */
    cattn_tensor row_max;

    /* score_mod gives a float, where -infinity hides the key. mask_mod gives a bool, and is one
     * more rule that a visible key must pass. What either gives for a pair that is otherwise hidden
     * has no effect. Their batch is the sequence, their head is q's, and their key counts from the
     * sequence's start. So does their query, plus query_position if that is given. Over a cache it
     * is the position p even by default, so one function serves both prefill and decoding. */
    const cattn_function *score_mod;
    const cattn_function *mask_mod;

    /* What cattn_summarize_mask_mod made, with its size. Otherwise each call makes its own. */
    const void *mask_mod_summary;
    size_t mask_mod_summary_bytes;
} cattn_attention;

/* Computes problem->out, and lse, the remainders and row_max if they are given. Every element is
 * written. */
CATTN_API cattn_status cattn_forward(const cattn_attention *problem, const cattn_where *where);

/* The derivatives of a loss with respect to the tensors of a cattn_attention, each in the shape and
 * the dtype of its tensor, except that dout is in q's dtype. dq, dk and dv may interleave, as the
 * slices of one packed QKV gradient do, but may overlap neither an input nor each other. */
typedef struct cattn_gradients {
    size_t size;
    cattn_tensor dout; /* read */
    cattn_tensor dlse; /* read; optional */
    cattn_tensor dq;   /* written */
    cattn_tensor dk;   /* written; summed over the query heads that share a KV head */
    cattn_tensor dv;   /* written; likewise */

    /* CUDA: add up in a fixed order, so that the same call gives the same bits. CPUs always do. */
    bool deterministic;
    uint8_t reserved[7]; /* 0 */

    /* Written if given, in the shapes and dtypes of bias and sinks. They are summed over the axes
     * of size 1, always in a fixed order. */
    cattn_tensor dbias;
    cattn_tensor dsinks;

    /* CPU: the most keys that a sequence has, if you know it. A plan reads no offsets, so the
     * workspace otherwise has room for one sequence with all the tokens. A number that is too low
     * costs time, and changes no bit. */
    int64_t longest_keys;

    /* Optional: one for each of score_mod's captured tensors, in host memory. Each that is not
     * CATTN_ABSENT is written. It is contiguous, in the shape of its tensor, and always in fp32. */
    const cattn_captured *dcaptured;
} cattn_gradients;

/* Computes dq, dk and dv. Here problem->out and problem->lse are both inputs, and the weights are
 * recomputed as exp(score - lse). So the two may also be those of longer rows than these keys make
 * up, which gives these keys' part of the gradients. Every element of dq, dk and dv is written:
 * tokens that no sequence uses, and keys that no query sees, get 0. */
CATTN_API cattn_status cattn_backward(const cattn_attention *problem,
                                      const cattn_gradients *gradients, const cattn_where *where);

typedef struct cattn_plan {
    size_t size;            /* set by the caller; the library fills in the rest */
    size_t workspace_bytes; /* often 0; linear in the tensors' sizes, but for mask_mod's summary */
    const char *kernel;     /* as cattn_kernel_name lists it; the first, if several run */
    int32_t tile_queries;   /* the tile of scores that the kernel holds at one time */
    int32_t tile_keys;

    /* CUDA: a smaller problem may need a larger workspace. This much serves every problem that has
     * no more sequences or tokens, and is otherwise the same. 0 on the host, which can allocate. */
    size_t workspace_bound;
} cattn_plan;

/* These say whether a pass supports this problem there, and how it would run it. They read no
 * tensor and no offsets, and ignore where->workspace. Data pointers count only by their alignment,
 * so you can plan before you allocate: NULL stands for memory from an allocator. */
CATTN_API cattn_status cattn_plan_forward(const cattn_attention *problem, const cattn_where *where,
                                          cattn_plan *plan);
CATTN_API cattn_status cattn_plan_backward(const cattn_attention *problem,
                                           const cattn_gradients *gradients,
                                           const cattn_where *where, cattn_plan *plan);

/* ---- Forward-mode derivatives ---------------------------------------------------------------- */

/* The tangents of a cattn_attention's tensors, each in the shape and the dtype of its tensor. */
typedef struct cattn_tangents {
    size_t size;
    cattn_tensor q, k, v, bias, sinks; /* read; one that is absent counts as 0 */
    cattn_tensor out;                  /* written */
    cattn_tensor lse;                  /* written; optional */
} cattn_tangents;

/* The Jacobian-vector product. In one pass it computes what cattn_forward does, and the tangents of
 * out and lse, which are 0 for a query that no sequence uses. It takes the problems that
 * cattn_backward takes, but for the invariant mode. Captured tensors count as constants. */
CATTN_API cattn_status cattn_jvp(const cattn_attention *problem, const cattn_tangents *tangents,
                                 const cattn_where *where);
CATTN_API cattn_status cattn_plan_jvp(const cattn_attention *problem,
                                      const cattn_tangents *tangents, const cattn_where *where,
                                      cattn_plan *plan);

/* ---- The weights themselves ------------------------------------------------------------------ */

/* What is wanted of the weights exp(score - lse), before any dropout. Both tensors are optional,
 * and in fp32. Their keys count along k's second axis, or with a page table along a sequence's
 * pages_per_sequence pages. */
typedef struct cattn_weights {
    size_t size;

    /* [k's batch, or the sequences if k is paged, kv_heads, keys, 1]: each key's weights, summed
     * over the queries and over the heads that share it. A GPU adds them up in no fixed order. */
    cattn_tensor key_totals;

    /* [q's batch, heads, n, keys]: the weights of the n queries from first_query on, which counts
     * along q's second axis. */
    cattn_tensor rows;
    int64_t first_query;
} cattn_weights;

/* Finds the weights again, from the lse that cattn_forward wrote, and its remainder if that is
 * given. It takes the same problem, but reads neither v nor out, whose data may be NULL. It appends
 * nothing, and with a rotary embedding reads rotated_q. Every element is written: a key that is
 * hidden, unused or of another sequence has a weight of 0. */
CATTN_API cattn_status cattn_weigh(const cattn_attention *problem, const cattn_weights *weights,
                                   const cattn_where *where);
CATTN_API cattn_status cattn_plan_weigh(const cattn_attention *problem,
                                        const cattn_weights *weights, const cattn_where *where,
                                        cattn_plan *plan);

/* ---- Filling a KV cache ---------------------------------------------------------------------- */

/* The new tokens of a step. Its arrays live on the same device as the tensors. */
struct cattn_new_tokens {
    size_t size;

    /* In one dtype that the cache could be read with. The problem's q_offsets, q_lengths and
     * q_starts say which tokens each sequence has. Leave v out if, and only if, the problem's v is
     * absent or is a view of its k's columns, as in latent attention. */
    cattn_tensor k; /* [batch, tokens, kv_heads, dim] */
    cattn_tensor v; /* [batch, tokens, kv_heads, value_dim] */

    /* By default a sequence's new tokens are its last, so k_lengths counts them already and the
     * same problem serves the attention that follows. With slots, a token goes instead to row slot
     * % page size of page slot / page size, or nowhere if its slot is -1. An append needs k_lengths
     * or slots. */
    const int32_t *slots; /* optional: [batch, tokens] */

    /* Optional rotary embedding, [1, positions, 1, pairs] in fp32 or in k's dtype. It rotates so
     * many pairs of k's columns from rotary_column on: (0, pairs), (1, pairs + 1) and so on, or if
     * `interleaved` (0, 1), (2, 3). A pair (x, y) becomes (x cos - y sin, x sin + y cos). A token's
     * position is by default its index among the sequence's keys, as if it had no slot. So a
     * rotation needs k_lengths or positions. */
    cattn_tensor cos;
    cattn_tensor sin;
    const int32_t *positions; /* optional: [batch, tokens] */
    int64_t rotary_column;
    bool interleaved;

    /* For an FP8 cache with a cache_scale_block of 1: the append chooses each new row's scale as
     * cattn_quantize would, after the rotary embedding, and writes it to the problem's k_scale or
     * v_scale. No axis of that may be broadcast. Otherwise a row is divided by the scale that it
     * has. */
    bool finds_k_scale;
    bool finds_v_scale;
    uint8_t reserved[5]; /* 0 */

    /* Optional: gets the problem's q, with the used tokens rotated likewise. It may be the very
     * same view as q. */
    cattn_tensor rotated_q;
};

/* Writes new tokens into problem->k and problem->v, which are a cache, and quantises them if that
 * is FP8 or in blocks, where an infinity becomes NaN. Of the problem it reads only the cache, the
 * sequences and, for rotated_q, q. It needs no workspace.
 *
 * On the host it is an error if two tokens go to one row. A GPU cannot tell, and may give that row
 * any mixture of them: see cattn_check_indices.
 *
 * A row, page, slot or position that is out of range is an error on the host. On a GPU such a
 * token's rotated_q is NaN, and so is its key if it has a row or a bad scale. Where a sequence's
 * length or offsets cannot place its tokens, its last key becomes NaN. A token without a row cannot
 * be stored, so make a whole step one call, with the problem's new_tokens: then the sequence's
 * output shows it. */
CATTN_API cattn_status cattn_append(const cattn_attention *problem, const cattn_new_tokens *tokens,
                                    const cattn_where *where);

/* Before a call on a GPU, gives the error that the host would give for its offsets, lengths,
 * starts, pages, slots or positions. `on_host` is the set of cattn_index_arrays that are in host
 * memory for this check. Nothing else is read, and a value is passed over if another array decides
 * whether it is used. With `tokens` the call is cattn_append, and with NULL either pass. */
CATTN_API cattn_status cattn_check_indices(const cattn_attention *problem,
                                           const cattn_new_tokens *tokens, uint64_t on_host);

/* ---- Quantising to FP8 ----------------------------------------------------------------------- */

/* Makes one of an FP8 problem's q, k and v, with its scales. */
typedef struct cattn_quantization {
    size_t size;
    cattn_tensor input; /* [batch, tokens, heads, dim] in fp32, bf16 or fp16 */
    cattn_tensor out;   /* the same shape in CATTN_F8_E4M3 */
    cattn_tensor scale; /* written: [batch, heads, blocks, 1] in fp32 */

    /* The tokens that share a scale: a power of two, and by default 1. The last block may be cut
     * short. A block knows nothing of sequences, so for a padded or packed batch keep it at 1. */
    int64_t scale_block;

    /* Spreads a row's outliers over its columns first. Set it for both q and k, whose products it
     * leaves as they are, and never for v. Column c changes its sign if the top bit of the 32-bit
     * product c * c * 0x9e3779b9 is set. Then each run of n columns is multiplied by Sylvester's
     * Hadamard matrix over sqrt(n), where n is the largest power of two that divides dim. */
    bool rotate;
    uint8_t reserved[7]; /* 0 */
} cattn_quantization;

/* A block's scale maps its largest finite element to 448, and is 1 if that is 0. An infinity
 * becomes NaN. It needs no workspace. */
CATTN_API cattn_status cattn_quantize(const cattn_quantization *quantization,
                                      const cattn_where *where);

/* ---- Merging partial results ----------------------------------------------------------------- */

/* Results of the same queries over separate sets of keys. */
typedef struct cattn_parts {
    size_t size;
    int64_t count;            /* from 1 to CATTN_MAX_PARTS */
    const cattn_tensor *outs; /* [count] in host memory; each [batch, queries, heads, value_dim] */
    const cattn_tensor *lses; /* [count] in host memory; each [batch, heads, queries, 1] in fp32 */

    /* Their result over all the keys. The dtypes of the outputs may all differ. Each of these two
     * may be the very same view as that of the first part, and otherwise overlaps nothing. */
    cattn_tensor out;
    cattn_tensor lse; /* optional */
} cattn_parts;

/* out = the sum of exp(lses[i] - lse) outs[i], in fp32. A part's row has no effect if its LSE is
 * -infinity. It needs no workspace. */
CATTN_API cattn_status cattn_merge(const cattn_parts *parts, const cattn_where *where);

/* ---- Summaries of masks ---------------------------------------------------------------------- */

/* A call first sorts the tiles of its mask, and of its bias, into those that are hidden (all false
 * or -infinity), which it skips, those that are full (all true or 0), which it need not read, and
 * the rest. cattn_summarize does that ahead, for any number of calls of either pass that are given
 * the same view with the same contents. The summary lies on the back end's device and is aligned to
 * 16 bytes. Its format is private to the back end and the release, so do not store it. */
CATTN_API cattn_status cattn_plan_summary(const cattn_tensor *mask_or_bias,
                                          const cattn_where *where, size_t *summary_bytes);
CATTN_API cattn_status cattn_summarize(const cattn_tensor *mask_or_bias, void *summary,
                                       size_t summary_bytes, const cattn_where *where);

/* The same for problem->mask_mod. The summary serves any call with the same function, captured
 * contents, sequences, heads, query_position and has_cache. If the function ignores the head, the
 * heads may differ. If it ignores the batch, so may that, without offsets, lengths and starts. Of
 * the problem's memory these read only those arrays and the captured tensors, so other data may be
 * NULL. */
CATTN_API cattn_status cattn_plan_mask_mod_summary(const cattn_attention *problem,
                                                   const cattn_where *where, size_t *summary_bytes);
CATTN_API cattn_status cattn_summarize_mask_mod(const cattn_attention *problem, void *summary,
                                                size_t summary_bytes, const cattn_where *where);

/* ---- Devices and kernels --------------------------------------------------------------------- */

typedef struct cattn_device {
    size_t size;           /* set by the caller; the library fills in the rest */
    char name[128];        /* "NVIDIA H100 80GB HBM3" */
    char architecture[32]; /* "sm_90", or the CPU's instruction level in use, such as "avx2" */
    int64_t memory_bytes;
    int64_t processors; /* a GPU's multiprocessors, or the threads that a CPU call may use */
} cattn_device;

/* Counts a back end's devices. Where there are none, it fails with the reason and sets 0. */
CATTN_API cattn_status cattn_count_devices(cattn_backend backend, int32_t *count);

CATTN_API cattn_status cattn_describe_device(const cattn_where *where, cattn_device *device);

/* The name of the index-th kernel that this build has for a back end, or NULL past the last. The
 * text is static. Names may change between releases. A GPU's kernels for score and mask functions
 * are compiled at first use, and only a plan names them. */
CATTN_API const char *cattn_kernel_name(cattn_backend backend, int32_t index);

/* Does now what first calls would otherwise do: loads all of a GPU's kernels, or starts the CPU's
 * threads. No result depends on it. */
CATTN_API cattn_status cattn_preload(const cattn_where *where);

#ifdef __cplusplus
}
#endif

#endif
