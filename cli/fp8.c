#include "fp8.h"

#include "rows.h"

#include <math.h>

#define LARGEST_FP8 448.0F

void round_to_fp8(float *row, int64_t count, float scale) {
    uint8_t narrow[CATTN_MAX_CACHE_DIM];
    for (int64_t c = 0; c < count; c++)
        row[c] /= scale;
    cattn_convert(narrow, CATTN_F8_E4M3, row, CATTN_F32, (size_t)count);
    cattn_convert(row, CATTN_F32, narrow, CATTN_F8_E4M3, (size_t)count);
    for (int64_t c = 0; c < count; c++)
        row[c] *= scale;
}

static int last_quantized(const Trial *trial) {
    return trial->spec.page_size ? Q : V;
}

void add_quantized(Trial *trial) {
    cattn_attention *p = &trial->placed;
    cattn_tensor *inputs[] = {&p->q, &p->k, &p->v};
    cattn_tensor *scales[] = {&p->q_scale, &p->k_scale, &p->v_scale};
    for (int which = Q; which <= last_quantized(trial); which++) {
        const int64_t *n = inputs[which]->shape;
        cattn_quantization *job = &trial->quantizations[which];
        *job = (cattn_quantization){.size = sizeof *job, .input = *inputs[which]};
        *inputs[which] = job->out =
            add_poisoned(trial, NARROW_Q + which,
                         cattn_dense(NULL, CATTN_F8_E4M3, n[BATCH], n[TOKEN], n[HEAD], n[DIM]));
        *scales[which] = job->scale = add_poisoned(
            trial, Q_SCALE + which, cattn_dense(NULL, CATTN_F32, n[BATCH], n[HEAD], n[TOKEN], 1));
    }
}

/* Moves the largest element to LARGEST_FP8 times a power of two, which thus becomes the scale. */
static void make_exact(float *row, int64_t dim) {
    int64_t top = 0;
    for (int64_t c = 1; c < dim; c++)
        top = fabsf(row[c]) > fabsf(row[top]) ? c : top;
    float scale = exp2f(ceilf(log2f(fabsf(row[top]) / LARGEST_FP8)));
    row[top] = copysignf(LARGEST_FP8 * scale, row[top]);
    round_to_fp8(row, dim, scale);
}

static void make_rows_exact(const cattn_tensor *tensor, Place place) {
    float row[CATTN_MAX_DIM];
    for (int64_t token = place.start; token < place.start + place.length; token++)
        for (int64_t head = 0; head < tensor->shape[HEAD]; head++) {
            load_row(tensor, place.batch, token, head, row);
            for (int64_t c = 0; c < tensor->shape[DIM]; c++) /* so that the scales differ */
                row[c] /= (float)(1 << (token + head) % 3);
            make_exact(row, tensor->shape[DIM]);
            store_row(tensor, place.batch, token, head, row);
        }
}

cattn_status fill_quantized(const Trial *trial) {
    const cattn_tensor *inputs[] = {&trial->host.q, &trial->host.k, &trial->host.v};
    cattn_status status = CATTN_OK;
    for (int which = Q; which <= last_quantized(trial) && status == CATTN_OK; which++) {
        for (int64_t sequence = 0; sequence < trial->spec.shape.batch; sequence++)
            make_rows_exact(inputs[which], (which == Q ? queries_of : keys_of)(trial, sequence));
        upload(&trial->buffers[which]);
        status = cattn_quantize(&trial->quantizations[which], &trial->where);
    }
    return status;
}
