/* cattn_weigh on any GPU. It goes through the keys as the forward pass does, finds each weight from
 * its row's LSE, and reads no value. It keeps no sums, so a tile's keys can be split at no cost.
 * This is one warp's arithmetic; kernel.cuh has the frame around it. */
#undef PART
#define PART FORWARD

#include "cuda/kernels/sm80/scores.cuh"

static_assert(STRIPS == 1 && STAGES == 1, "the next keys load while the weights are written");

/* Of a lane's two rows. One that does not exist, or that saw no key, has an LSE of -infinity. */
typedef struct State {
    Lse lse[2];
    char *chosen[2]; /* where the row's weights go; or NULL */
    float key_scale;
    bool is_usual; /* all of the warp's LSEs are finite, and none is large */
} State;

INLINE void begin(const Warp *w, State *s) {
    const Epilogue *epilogue = &w->params->attention.epilogue;
    const WeighParams *weigh = &w->params->weigh;
    bool is_usual = true;
    s->key_scale = cache_scale(w, KEYS);
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        RowPlace row = own_place(w, w->row, side);
        const float *lse = (const float *)address_in(&epilogue->lse, row);
        const float *remainder = (const float *)address_in(&epilogue->lse_remainder, row);
        s->lse[side] =
            Lse{lse ? *lse : -INFINITY, lse && epilogue->lse_remainder.data ? *remainder : 0};
        is_usual &= isfinite(s->lse[side].value) && !is_large_lse(s->lse[side].value);
        row.exists &=
            row.place.token >= weigh->queries.begin && row.place.token < weigh->queries.end;
        row.place.token -= weigh->queries.begin;
        s->chosen[side] = address_in(&weigh->rows, row);
    }
    s->is_usual = !any_lane(!is_usual);
}

/* less_large_lse would make a weight of NaN into 1. */
INLINE float weight_under_any_lse(float score, float scale, Lse lse) {
    float weight = __expf(less_large_lse(score, scale, lse.value, lse.remainder));
    return lse.value == -INFINITY || score == -INFINITY ? 0 : isnan(lse.value) ? lse.value : weight;
}

INLINE void find_weights(const Warp *w, const State *s, float *block) {
    const AttentionParams *params = &w->params->attention;
    if (s->is_usual) {
        UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i++)
            block[i] = fast_exp2(
                fmaf(block[i], params->scale_log2, -s->lse[side_of(i)].value * (float)M_LOG2E));
    } else {
        UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i++)
            block[i] = weight_under_any_lse(block[i], params->scale, s->lse[side_of(i)]);
    }
}

/* Along the outputs' keys. Those that a block has past its sequence's end get a weight of 0, and a
 * weight of 0 is never written. */
INLINE int64_t key_of(const Warp *w, int column) {
    return w->tile->columns.start + w->info.column + column;
}

INLINE void write_chosen_rows(const Warp *w, const State *s, const float *weights) {
    const int64_t stride = w->params->weigh.rows.dim_stride;
    UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i++)
        if (s->chosen[side_of(i)] && weights[i] != 0)
            *(float *)(s->chosen[side_of(i)] + key_of(w, lane_column() + column_of(i)) * stride) =
                weights[i] > 1 ? 1 : weights[i];
}

/* In each of three rounds a lane hands half of its columns to another quad, and adds up the other
 * half. That leaves lane i with the totals of columns 2 i and 2 i + 1. */
INLINE void add_to_keys(const Warp *w, const float *weights) {
    static_assert(TILE_COLUMNS <= 64, "a lane ends with two columns");
    float own[16] = {};
    UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 4; i++)
        own[i] = weights[i / 2 * 4 + i % 2] + weights[i / 2 * 4 + i % 2 + 2];
    UNROLLED_FOR (int half = 8; half >= 2; half /= 2) {
        bool is_upper = lane_index() & 2 * half;
        UNROLLED_FOR (int i = 0; i < half; i++)
            own[i] = (is_upper ? own[half + i] : own[i]) +
                     __shfl_xor_sync(ALL_LANES, is_upper ? own[i] : own[half + i], 2 * half);
    }
    UNROLLED_FOR (int i = 0; i < 2; i++)
        if (own[i] != 0)
            add_float(view_row(&w->params->weigh.key_totals, w->tile->columns.batch,
                               key_of(w, 2 * lane_index() + i), streamed_head(w)),
                      own[i]);
}

/* The algorithm: for each block of keys, scores, modify, mask, weights. */
INLINE void work(Warp *w, State *s, Walk *walk) {
    const bool has_totals = w->params->weigh.key_totals.data;
    const bool has_chosen = __syncthreads_or(s->chosen[0] || s->chosen[1]);
    if (!has_totals && !has_chosen)
        return;
    if (has_next(walk))
        load_block(w, walk, KEYS, 0);
    while (has_next(walk)) {
        float scores[STRIPS][TILE_COLUMNS / 2];
        enter_block(w, walk);
        advance(w, walk);
        await_block(w, KEYS);
        if (!is_idle(w))
            find_scaled_dots(w, scores, s->key_scale);
        __syncthreads();
        if (has_next(walk))
            load_block(w, walk, KEYS, 0);
        if (is_idle(w) || w->partner > 0)
            continue;
        modify_and_mask(w, 0, scores[0], Gradient{});
        find_weights(w, s, scores[0]);
        if (has_chosen)
            write_chosen_rows(w, s, scores[0]);
        if (has_totals)
            add_to_keys(w, scores[0]);
    }
}

INLINE void set_aside(const Warp *, State *) {}

INLINE void add_back(const Warp *, State *) {}

INLINE void finish(const Warp *, const State *) {}

#include "cuda/kernels/sm80/kernel.cuh"
