/* Turns one op into calls of cattn. Start reading at attend.
 *
 * Most masks only state lengths and causality, and the op is then one call without a mask. Any
 * other mask becomes a bias over the keys that some query sees. Either way no other row of the
 * cache is read, so those may hold anything. */
#include "attend.h"

#include "mask.h"

#include <string.h>

#define TRY(call)                                                                                  \
    do {                                                                                           \
        cattn_status status = (call);                                                              \
        if (status != CATTN_OK)                                                                    \
            return status;                                                                         \
    } while (0)

enum {
    /* ALiBi's bias is made for all heads at once if it then has no more rows than this. */
    MOST_SLOPED_ROWS = 1024,

    /* Queries get calls of their own if each sees this many keys, and no more than one in
     * SHARING of all that are seen. Outside a sparse model they must also be few, as in decoding.
     */
    KEYS_PER_CALL = 256,
    SHARING = 4,
    MOST_SEPARATE_QUERIES = 64
};

/* ---- A mask as a bias ------------------------------------------------------------------------ */

static Op with_heads(Op op, Range heads) {
    int64_t group = op.q.shape[HEAD] / op.k.shape[HEAD], count = heads.end - heads.begin;
    op.q = slice(op.q, HEAD, heads.begin, count);
    op.out = slice(op.out, HEAD, heads.begin, count);
    op.sinks = slice(op.sinks, HEAD, heads.begin, count);
    op.k = slice(op.k, HEAD, heads.begin / group, (count + group - 1) / group);
    op.v = slice(op.v, HEAD, heads.begin / group, op.k.shape[HEAD]);
    return op;
}

static Op with_query(Op op, int64_t query) {
    op.q = slice(op.q, TOKEN, query, 1);
    op.out = slice(op.out, TOKEN, query, 1);
    op.mask = slice(op.mask, TOKEN, query, 1);
    return op;
}

static Op with_sequence(Op op, int64_t sequence) {
    op.q = slice(op.q, SEQUENCE, sequence, 1);
    op.out = slice(op.out, SEQUENCE, sequence, 1);
    op.rows = slice(op.rows, SEQUENCE, sequence, 1);
    op.mask = slice(op.mask, SEQUENCE, sequence % op.mask.shape[SEQUENCE], 1);
    op.k = slice(op.k, SEQUENCE, sequence % op.k.shape[SEQUENCE], 1);
    op.v = slice(op.v, SEQUENCE, sequence % op.v.shape[SEQUENCE], 1);
    return op;
}

/* Narrows the op of one sequence to the keys that are seen, as a list of rows. */
static cattn_status keep_keys(Runner *runner, Op *op, const SeenKeys *seen) {
    const int32_t *rows = (const int32_t *)op->rows.data;
    int32_t *table = reserve(runner, PAGE_TABLE, seen->count * sizeof *table);
    if (!table)
        return CATTN_OUT_OF_MEMORY;
    for (int32_t i = 0; i < seen->count; i++)
        table[i] = rows ? rows[seen->columns[i]] : seen->columns[i];
    op->rows = (View){.data = (char *)table, .shape = {seen->count, 1, 1, 1}};
    return keep_columns(runner, &op->mask, seen);
}

static cattn_status attend_with_bias(Runner *runner, const Op *op, const View *bias) {
    cattn_attention problem = describe(op);
    set_bias(&problem, bias);
    return run_problem(runner, &problem);
}

static cattn_status attend_seen_keys(Runner *runner, Op op, const SeenKeys *seen) {
    if (seen->count == 0) {
        for (int64_t row = 0; row < count_rows(&op.out); row++)
            memset(row_at(&op.out, row), 0, op.out.shape[COLUMN] * sizeof(float));
        return CATTN_OK;
    }
    TRY(keep_keys(runner, &op, seen));
    int32_t heads = (int32_t)op.q.shape[HEAD];
    if (op.max_bias <= 0 && (op.mask.shape[HEAD] == 1 || op.mask.shape[HEAD] == heads))
        return attend_with_bias(runner, &op, &op.mask);

    int32_t step = count_rows(&op.q) <= MOST_SLOPED_ROWS ? heads : 1;
    for (Range some = {0, step}; some.end <= heads; some = (Range){some.end, some.end + step}) {
        View bias;
        TRY(apply_slopes(runner, &op, &op.mask, some, &bias));
        Op part = with_heads(op, some);
        TRY(attend_with_bias(runner, &part, &bias));
    }
    return CATTN_OK;
}

/* Queries that share few keys are faster apart. A sparse model has such queries, and so has a
 * server that decodes several sequences over one cache without lists of rows. */
static bool has_separate_queries(const Op *op, const SeenKeys *seen) {
    int64_t queries = op->q.shape[TOKEN], rows = count_rows(&op->mask);
    bool shares_little = SHARING * seen->pairs <= rows * seen->count;
    return shares_little && seen->pairs >= rows * KEYS_PER_CALL &&
           (op->is_sparse || queries <= MOST_SEPARATE_QUERIES);
}

static cattn_status attend_sequence(Runner *runner, Op op) {
    SeenKeys seen;
    TRY(find_seen_keys(runner, &op.mask, &seen));
    if (!has_separate_queries(&op, &seen))
        return attend_seen_keys(runner, op, &seen);
    for (int64_t query = 0; query < op.q.shape[TOKEN]; query++) {
        Op part = with_query(op, query);
        TRY(find_seen_keys(runner, &part.mask, &seen));
        TRY(attend_seen_keys(runner, part, &seen));
    }
    return CATTN_OK;
}

/* ---- A whole op ------------------------------------------------------------------------------ */

typedef struct Rounding {
    const View *from, *to;
} Rounding;

static void round_row(void *argument, int32_t index) {
    const Rounding *rounding = argument;
    ggml_fp32_to_bf16_row(row_at(rounding->from, index), row_at(rounding->to, index),
                          rounding->from->shape[COLUMN]);
}

static bool is_finer_than_bf16(enum ggml_type type) {
    return type == GGML_TYPE_F32 || type == GGML_TYPE_F16;
}

/* Queries in bf16 let cattn use a processor's bf16 instructions, which shows in its plan as another
 * kernel. That would waste the precision of
 * an f16 cache, but beside the rounding of any coarser one it costs little. */
static bool gains_from_rounding(const Op *op, View rounded) {
    if (is_finer_than_bf16(op->k.type) || is_finer_than_bf16(op->v.type))
        return false;
    Op other = *op;
    other.q = rounded;
    const char *before = kernel_for(op), *after = kernel_for(&other);
    return before && after && strcmp(before, after) != 0;
}

static cattn_status round_queries(Runner *runner, Op *op) {
    View rounded = dense_like(op->q, GGML_TYPE_BF16);
    if (!gains_from_rounding(op, rounded))
        return CATTN_OK;
    rounded.data = reserve(runner, ROUNDED_QUERIES, dense_bytes(&rounded));
    if (!rounded.data)
        return CATTN_OUT_OF_MEMORY;
    for_each_row(runner, count_rows(&rounded), rounded.shape[COLUMN], round_row,
                 &(Rounding){&op->q, &rounded});
    op->q = rounded;
    return CATTN_OK;
}

cattn_status attend(Runner *runner, Op op) {
    TRY(round_queries(runner, &op));
    cattn_attention problem = describe(&op);
    bool is_stated = !is_present(&op.mask);
    if (!is_stated)
        TRY(state_as_ranges(runner, &op, &problem, &is_stated));
    if (is_stated)
        return run_problem(runner, &problem);
    for (int64_t sequence = 0; sequence < op.q.shape[SEQUENCE]; sequence++)
        TRY(attend_sequence(runner, with_sequence(op, sequence)));
    return CATTN_OK;
}
