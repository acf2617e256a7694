#include "cpu/append.h"

#include "base/fp8.h"
#include "cpu/tokens.h"

typedef struct Call {
    const Append *append;
    const Kernels *kernels;
} Call;

/* The rows of the rotary tables for one token. */
typedef struct Angles {
    FloatRow cos, sin;
} Angles;

static inline void rotate_pairs(float *restrict xs, float *restrict ys, int64_t step, int64_t pairs,
                                const Angles *angles) {
    for (int64_t pair = 0; pair < pairs; pair++) {
        float x = xs[pair * step], y = ys[pair * step];
        float cos = angles->cos.columns[pair], sin = angles->sin.columns[pair];
        xs[pair * step] = x * cos - y * sin;
        ys[pair * step] = x * sin + y * cos;
    }
}

static void rotate(const Append *append, const Angles *angles, FloatRow *row) {
    int64_t pairs = append->cos.shape[DIM];
    float *first = row->columns + append->rotary_column;
    if (append->interleaved)
        rotate_pairs(first, first + 1, 2, pairs, angles);
    else
        rotate_pairs(first, first + pairs, 1, pairs, angles);
}

/* Where the heads of a new token have their scales. */
typedef struct Scales {
    const cattn_tensor *tensor;
    Slot slot;
    bool are_found; /* and written, not read */
} Scales;

static float scale_of_row(const FloatRow *row, int64_t dim, const Scales *scales, int32_t head) {
    if (!is_given(scales->tensor))
        return 1;
    float *place = row_at(scales->tensor, scales->slot.page, scales->slot.row, head);
    if (scales->are_found) {
        float largest = 0;
        for (int64_t column = 0; column < dim; column++)
            largest = with_finite(largest, row->columns[column]);
        *place = scale_for(largest);
    }
    return *place;
}

static void scale_for_fp8(FloatRow *row, int64_t dim, float scale) {
    for (int64_t column = 0; column < dim; column++)
        row->columns[column] = finite_or_nan(row->columns[column]) / scale;
}

/* Copies from[source] to to[target] for each head, rotated if there are `angles`, and divided by
 * the `scales` if there are any. */
static void move_token(const Call *call, const cattn_tensor *to, Slot target,
                       const cattn_tensor *from, Slot source, const Angles *angles,
                       const Scales *scales) {
    int64_t dim = from->shape[DIM];
    bool is_verbatim =
        !angles && to->dtype == from->dtype && to->stride[DIM] == 1 && from->stride[DIM] == 1;
    /* Heads that lie end to end on both sides are copied as one. */
    int64_t heads_at_once =
        is_verbatim && to->stride[HEAD] == dim && from->stride[HEAD] == dim ? from->shape[HEAD] : 1;
    for (int64_t head = 0; head < from->shape[HEAD]; head += heads_at_once) {
        void *destination = row_at(to, target.page, target.row, head);
        void *origin = row_at(from, source.page, source.row, head);
        if (is_verbatim) {
            memmove(destination, origin, (size_t)(heads_at_once * dim * element_bytes(to->dtype)));
            continue;
        }
        FloatRow row;
        cattn_read_row(call->kernels, &row, from, origin);
        if (angles)
            rotate(call->append, angles, &row);
        if (scales && to->dtype == CATTN_F8_E4M3)
            scale_for_fp8(&row, dim, scale_of_row(&row, dim, scales, (int32_t)head));
        cattn_write_row(call->kernels, to, destination, &row);
    }
}

static void append_token(const void *argument, int32_t batch, int32_t token) {
    const Call *call = argument;
    const Append *a = call->append;
    int32_t sequence = sequence_of_token(&a->arrivals.tokens, a->sequences, batch, token);
    Span own = a->sequences ? sequence_span(&a->arrivals.tokens, sequence) : (Span){0};
    Arrival arrival = {.fate = SKIPPED};
    Angles found, *angles = NULL;
    if (token >= own.start && token < own.start + own.length) {
        arrival = find_arrival(&a->arrivals, sequence, own, token - own.start);
        angles = a->arrivals.positions_in_tables ? &found : NULL;
    }
    if (angles) {
        cattn_read_row(call->kernels, &found.cos, &a->cos, row_at(&a->cos, 0, arrival.position, 0));
        cattn_read_row(call->kernels, &found.sin, &a->sin, row_at(&a->sin, 0, arrival.position, 0));
    }

    Slot here = {batch, token};
    move_token(call, &a->rotated_q, here, &a->q, here, angles, NULL);
    if (arrival.fate == STORED) {
        Slot slot = slot_of_scale(&a->arrivals.pages, sequence, arrival.slot);
        move_token(call, &a->k_cache, arrival.slot, &a->k, here, angles,
                   &(Scales){&a->k_scale, slot, a->finds_k_scale});
        move_token(call, &a->v_cache, arrival.slot, &a->v, here, NULL,
                   &(Scales){&a->v_scale, slot, a->finds_v_scale});
    }
}

static int64_t elements_in_token(const cattn_tensor *tensor) {
    return tensor->shape[HEAD] * tensor->shape[DIM];
}

void cattn_cpu_append(const Append *a, const Kernels *kernels, const cattn_where *where) {
    int64_t elements =
        elements_in_token(&a->k) + elements_in_token(&a->v) + elements_in_token(&a->q);
    cattn_for_each_token(&a->k, elements, append_token, &(Call){a, float_kernels(kernels)}, where);
}
