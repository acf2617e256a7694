#include "serving.h"

#include "fp8.h"
#include "inputs.h"
#include "rows.h"

#include <math.h>

/* A power of two, so that what an FP8 element stands for is exact in every dtype. */
static float fp8_scale(int which, int64_t kv_head) {
    return ldexpf(1, -2 - (int)((which + kv_head) % 4));
}

static cattn_tensor add_scales(Trial *trial, int which) {
    int64_t kv_heads = trial->spec.shape.kv_heads;
    Buffer *buffer =
        add_buffer(trial, which == K ? K_SCALE : V_SCALE, (size_t)kv_heads * sizeof(float));
    for (int64_t head = 0; head < kv_heads; head++)
        ((float *)buffer->host)[head] = fp8_scale(which, head);
    upload(buffer);
    return cattn_dense(buffer->device, CATTN_F32, 1, kv_heads, 1, 1);
}

/* The entries past a sequence's length are out of range. */
static const int32_t *add_page_table(Trial *trial, int64_t columns) {
    int64_t pages = trial->spec.shape.batch * columns;
    Buffer *buffer = add_buffer(trial, PAGE_TABLE, (size_t)pages * sizeof(int32_t));
    int32_t *table = (int32_t *)buffer->host;
    uint64_t state = trial->seed;
    for (int32_t page = 0; page < pages; page++) {
        int64_t other = random_below(&state, page + 1);
        table[page] = table[other];
        table[other] = page;
    }
    for (int64_t i = 0; i < pages; i++)
        if (i % columns * trial->spec.page_size >= keys_of(trial, i / columns).length)
            table[i] = INT32_MAX;
    upload(buffer);
    return (const int32_t *)buffer->device;
}

static cattn_tensor add_pages(Trial *trial, int which, int64_t dim) {
    const Case *spec = &trial->spec;
    cattn_dtype dtype = spec->fp8 ? CATTN_F8_E4M3 : spec->shape.dtype;
    int64_t pages = spec->shape.batch * trial->placed.pages_per_sequence;
    int64_t size = spec->page_size, heads = spec->shape.kv_heads;
    if (!spec->blocks)
        return add_poisoned(trial, which, cattn_dense(NULL, dtype, pages, size, heads, dim));
    int64_t bytes = dim / CATTN_QUANT_BLOCK * (int64_t)cattn_dtype_bytes(spec->blocks);
    void *data =
        add_poisoned(trial, which, cattn_dense(NULL, CATTN_U8, pages, size, heads, bytes)).data;
    return cattn_dense(data, spec->blocks, pages, size, heads, dim);
}

static cattn_tensor first_columns(cattn_tensor tensor, int64_t columns) {
    tensor.shape[DIM] = columns;
    return tensor;
}

void add_cache(Trial *trial) {
    const Case *spec = &trial->spec;
    cattn_attention *p = &trial->placed;
    trial->new_tokens = (cattn_new_tokens){.size = sizeof trial->new_tokens, .k = p->k};
    p->has_cache = true;
    p->pages_per_sequence = (spec->shape.keys + spec->page_size - 1) / spec->page_size;
    p->page_table = add_page_table(trial, p->pages_per_sequence);
    p->k = add_pages(trial, K_CACHE, spec->shape.dim);
    if (spec->latent) {
        p->v = first_columns(p->k, spec->shape.value_dim);
        trial->host.v = first_columns(trial->host.k, spec->shape.value_dim);
    } else {
        trial->new_tokens.v = p->v;
        p->v = add_pages(trial, V_CACHE, spec->shape.value_dim);
    }
    if (spec->fp8) {
        p->k_scale = add_scales(trial, K);
        p->v_scale = add_scales(trial, V);
    }
}

/* Makes each block small integers times a power of two, with a first element that decides its
 * scale. Every dtype and the format then hold it exactly. */
static void fit_to_blocks(float *row, int64_t dim, cattn_dtype format, int64_t token) {
    float peak = format == CATTN_Q8_0 ? 127 : 8;
    for (int64_t c = 0; c < dim; c++) {
        float quant = fmaxf(fminf(rintf(row[c] * peak / 3), peak - 1), 1 - peak);
        float scale = ldexpf(1, 1 - ilogbf(peak) - (int)((token + c / CATTN_QUANT_BLOCK) % 3));
        row[c] = (c % CATTN_QUANT_BLOCK ? quant : -peak) * scale;
    }
}

static void round_as_cached(const Trial *trial, int which) {
    const cattn_tensor *tensor = which == K ? &trial->host.k : &trial->host.v;
    float row[CATTN_MAX_CACHE_DIM];
    for (int64_t batch = 0; batch < tensor->shape[BATCH]; batch++)
        for (int64_t token = 0; token < keys_of(trial, batch).length; token++)
            for (int64_t head = 0; head < tensor->shape[HEAD]; head++) {
                load_row(tensor, batch, token, head, row);
                if (trial->spec.blocks)
                    fit_to_blocks(row, tensor->shape[DIM], trial->spec.blocks, token);
                else
                    round_to_fp8(row, tensor->shape[DIM], fp8_scale(which, head));
                store_row(tensor, batch, token, head, row);
            }
}

/* Rounding to FP8 is left to the append. Blocks are fitted first, or q's dtype could not hold what
 * they stand for. */
cattn_status fill_cache(const Trial *trial) {
    cattn_attention all_new = trial->placed;
    all_new.q_offsets = NULL;
    all_new.q_lengths = all_new.k_lengths;
    for (int which = K; which <= V && trial->spec.blocks; which++)
        round_as_cached(trial, which);
    cattn_status status = cattn_append(&all_new, &trial->new_tokens, &trial->where);
    for (int which = K; which <= V && trial->spec.fp8; which++)
        round_as_cached(trial, which);
    return status;
}

static void halve(cattn_tensor *tensor) {
    tensor->shape[BATCH] = 2;
    tensor->shape[TOKEN] /= 2;
    tensor->stride[BATCH] = tensor->shape[TOKEN] * tensor->stride[TOKEN];
}

static cattn_tensor add_two(Trial *trial, int which, const int64_t shape[AXES]) {
    return add_poisoned(trial, which,
                        cattn_dense(NULL, CATTN_F32, 2, shape[1], shape[2], shape[3]));
}

void split_keys(Trial *trial) {
    cattn_attention *p = &trial->placed;
    trial->parts =
        (cattn_parts){.size = sizeof trial->parts, .count = 2, .out = p->out, .lse = p->lse};
    p->sequences = p->q.shape[BATCH] = 2;
    p->q.stride[BATCH] = 0;
    halve(&p->k);
    halve(&p->v);
    p->out = add_two(trial, PART_OUTS, trial->host.out.shape);
    p->lse = add_two(trial, PART_LSES, trial->host.lse.shape);
}

static cattn_tensor half_of(cattn_tensor both, int64_t half) {
    both.data = row_address(&both, half, 0, 0);
    both.shape[BATCH] = 1;
    return both;
}

cattn_status merge_halves(const Trial *trial) {
    const cattn_attention *p = &trial->placed;
    cattn_parts parts = trial->parts;
    parts.outs = (cattn_tensor[]){half_of(p->out, 0), half_of(p->out, 1)};
    parts.lses = (cattn_tensor[]){half_of(p->lse, 0), half_of(p->lse, 1)};
    return cattn_merge(&parts, &trial->where);
}
