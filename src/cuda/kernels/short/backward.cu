/* The backward pass for short sequences: gradients.cuh says what it computes, and short/team.cuh
 * has the frame around it. A team holds all of a head's queries and keys, so five products give
 * dQ, dK and dV whole, with no atomics.
 *
 * A warp first finds the weights and dscores of its 16 queries, and pools them in shared memory.
 * It then takes dK and dV of its 16 keys from all of the pool, and dQ from its own part. */
#undef PART
#define PART BACKWARD_DQ /* rows are queries */
#define IS_SHORT 1

#include "cuda/kernels/gradients.cuh"
#include "cuda/kernels/short/team.cuh"

/* The columns of a strip at which the pool's two matrices [queries, keys] begin. */
enum { DSCORES_AT = 4 * QK_DIM, WEIGHTS_AT = DSCORES_AT + LONGEST_SHORT };

enum { DQ, DK, DV };

/* The registers hold so many columns of dK and dV, so the widest heads take two rounds. */
#define KEPT_COLUMNS (QK_DIM < 128 ? QK_DIM : 128)

/* ---- dbias ----------------------------------------------------------------------------------- */

/* A lane's sums lie behind the pool, 32 floats apart. */
INLINE float *dbias_sums(void) {
    char *strip = strips + threadIdx.x / 32 * STRIP_BYTES;
    return (float *)(strip + TILE_BYTES(16, WEIGHTS_AT + LONGEST_SHORT)) + lane_index();
}

INLINE void add_to_dbias(int column, const float *weights, const float *dp_minus_delta) {
    float *sums = dbias_sums() + column / 2 * 32;
    UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i++)
        sums[32 * i] = fmaf(weights[i], dp_minus_delta[i], sums[32 * i]);
}

/* Also what lies past the sequence's ends, which is 0. It leaves the sums cleared. */
INLINE void write_dbias(const Team *t) {
    const ShortParams *params = t->params;
    const Schedule *schedule = &params->attention.schedule;
    int batch = params->sums_dbias ? blockIdx.x / params->tasks_of_sequence : t->sequence;
    ROLLED_FOR (int i = 0; i < ROUND_UP(schedule->columns.tokens, 8) / 2; i++) {
        int query = t->row + row_of_side(side_of(i)), key = lane_column() + column_of(i);
        if (t->head < schedule->heads && query < schedule->rows.tokens &&
            key < schedule->columns.tokens)
            write_element(&params->dbias, view_row(&params->dbias.view, batch, query, t->head), key,
                          dbias_sums()[32 * i]);
        dbias_sums()[32 * i] = 0;
    }
}

/* ---- The five products ----------------------------------------------------------------------- */

INLINE void pool(const Team *t, int column, const uint32_t *words) {
    Matrix block = matrix_at(t, t->row, column);
    UNROLLED_FOR (int i = 0; i < WEIGHT_WORDS; i++)
        store_word(address_of(moved(block, i % 2 * 8, i / 2 * 8), row_of_side(0), lane_column()),
                   words[i]);
}

INLINE void pool_factors(const Team *t, int head, const RowStats *row_stats, float dscore_scale,
                         bool finds_dbias) {
    const BackwardParams *params = &t->params->attention.backward;
    const Modifiers *modifiers = &t->params->modifiers;
    BlockInfo info = start_info(t, head);
    const Range unmasked = t->row + 16 <= t->queries.length ? keys_of_strip(t, &info).all : Range{};
    ROLLED_FOR (info.column = 0; info.column < t->keys.length; info.column += TILE_COLUMNS) {
        float weights[TILE_COLUMNS / 2], dp_minus_delta[TILE_COLUMNS / 2];
        uint32_t kept[KEPT_WORDS];
        find_dots(t, weights, SHORT_Q, SHORT_K, info.column);
        find_dots(t, dp_minus_delta, SHORT_DOUT, SHORT_V, info.column);
        subtract_delta(dp_minus_delta, kept, row_stats, modifiers, &info, 0);
        score_mod(weights, block_of(t, &info), Gradient{at_hand, dp_minus_delta});
        if (has_large_lse(row_stats))
            subtract_large_lse(weights, params->factor, row_stats, &params->row_stats,
                               Place{t->queries.batch, t->queries.start + t->row, head});
        scores_to_weights(weights, params->factor.scale_log2, row_stats);
        mask(t, &info, reaches_outside(unmasked, info.column), weights, 0);
        if (finds_dbias)
            add_to_dbias(info.column, weights, dp_minus_delta);
        scale_dscores(dp_minus_delta, dscore_scale);
        Factors factors;
        find_factors(&factors, weights, dp_minus_delta);
        if (has(modifiers, HAS_DROPOUT))
            drop_again(factors.weights, kept);
        pool(t, DSCORES_AT + info.column, factors.dscores);
        pool(t, WEIGHTS_AT + info.column, factors.weights);
    }
}

INLINE void add_to_keys(const Team *t, int column, float *dk, float *dv) {
    ROLLED_FOR (int query = 0; query < t->queries.length; query += 16) {
        const Operand dscores = load_as_left(matrix_at(t, query, DSCORES_AT + t->row), true);
        const Operand weights = load_as_left(matrix_at(t, query, WEIGHTS_AT + t->row), true);
        add_product(dk, &dscores, input_at(t, SHORT_Q, query, column), KEPT_COLUMNS);
        add_product(dv, &weights, input_at(t, SHORT_DOUT, query, column), KEPT_COLUMNS);
    }
}

/* A box at a time, since dK and dV keep their registers meanwhile. */
INLINE void write_dq(const Team *t, int head, const float scale[2]) {
    enum { WIDTH = QK_DIM < BOX_COLUMNS ? QK_DIM : BOX_COLUMNS };
    UNROLLED_FOR (int column = 0; column < QK_DIM; column += WIDTH) {
        float dq[WIDTH / 2] = {};
        ROLLED_FOR (int key = 0; key < t->keys.length; key += 16) {
            const Operand dscores = load_as_left(matrix_at(t, t->row, DSCORES_AT + key), false);
            add_product(dq, &dscores, input_at(t, SHORT_K, key, column), WIDTH);
        }
        write_strip(t, DQ, t->params->attention.input_dims[0], t->queries, head, column, dq, WIDTH,
                    scale);
    }
}

/* All of a KV head's queries have the same. */
INLINE float dscore_scale_of(const Team *t, int head) {
    const Place first = {t->queries.batch, t->queries.start, head};
    bool exists =
        DTYPE_IS_FP16 && t->queries.length > 0 && t->head < t->params->attention.schedule.heads;
    return exists ? *row_stat(&t->params->attention.backward.row_stats, first, DSCORE_SCALE) : 1;
}

/* Loads a query head, and fills the pool from it. */
INLINE void take_head(const Team *t, int head, float dscore_scale, bool finds_dbias) {
    const View *all_stats = &t->params->attention.backward.row_stats;
    load_strip(t, SHORT_Q, head);
    load_strip(t, SHORT_DOUT, head);
    RowStats row_stats = {};
    UNROLLED_FOR (int side = 0; side < 2 && has_strip(t, t->queries); side++)
        fetch_row_stats(&row_stats, side, all_stats,
                        address_in(all_stats, own_place(t, t->queries, head, side)));
    await_loads();
    if (has_strip(t, t->queries))
        pool_factors(t, head, &row_stats, dscore_scale, finds_dbias);
    __syncthreads();
}

/* dK and dV from `column` on. The first round also finds dQ and dbias. */
INLINE void sum_over_group(const Team *t, int column, float dscore_scale) {
    const AttentionParams *params = &t->params->attention;
    const int group = params->schedule.sharers;
    const bool has_keys = has_strip(t, t->keys);
    const float scale = scale_of_sums(params, dscore_scale), scaled[2] = {scale, scale};
    float dk[KEPT_COLUMNS / 2] = {}, dv[KEPT_COLUMNS / 2] = {};
    ROLLED_FOR (int head = t->head * group; head < (t->head + 1) * group; head++) {
        if (column == 0 || group > 1)
            take_head(t, head, dscore_scale, column == 0 && t->params->dbias.view.data);
        if (has_keys)
            add_to_keys(t, column, dk, dv);
        if (column == 0 && has_strip(t, t->queries))
            write_dq(t, head, scaled);
        __syncthreads();
    }
    const float factor = dropout_factor(&t->params->modifiers), undropped[2] = {factor, factor};
    if (has_keys) {
        write_strip(t, DK, params->input_dims[0], t->keys, t->head, column, dk, KEPT_COLUMNS,
                    scaled);
        write_strip(t, DV, params->input_dims[1], t->keys, t->head, column, dv, KEPT_COLUMNS,
                    undropped);
    }
}

INLINE void attend(const Team *t) {
    load_strip(t, SHORT_K, t->head);
    load_strip(t, SHORT_V, t->head);
    const float dscore_scale = dscore_scale_of(t, t->head * t->params->attention.schedule.sharers);
    ROLLED_FOR (int column = 0; column < QK_DIM; column += KEPT_COLUMNS)
        sum_over_group(t, column, dscore_scale);
    if (t->params->dbias.view.data && (!t->params->sums_dbias || t->is_last))
        write_dbias(t);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    KERNEL(const __grid_constant__ ShortParams params) {
    ROLLED_FOR (int i = 0; i < LONGEST_SHORT / 2 && params.dbias.view.data; i++)
        dbias_sums()[32 * i] = 0;
    work_through_tasks(&params);
}
