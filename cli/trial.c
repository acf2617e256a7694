#include "trial.h"

#include "gpu.h"
#include "inputs.h"
#include "rows.h"

#include <string.h>

enum {
    GUARD_BYTES = 256, /* before and after each tensor */
    SPARE_TOKENS = 3,  /* that no sequence uses: after a ragged side's last, and in each gap */
};

static bool is_packed(const Side *side) {
    return side->packing == PACKED || side->packing == PACKED_WITH_GAPS;
}

static int64_t offset_of(const Side *side, int64_t sequence) {
    int64_t offset = 0;
    for (int64_t s = 0; s < sequence; s++)
        offset += side->lengths[s] + (side->packing == PACKED_WITH_GAPS ? SPARE_TOKENS : 0);
    return offset;
}

static int64_t tokens_of(const Side *side, int64_t sequences, int64_t dense_tokens) {
    if (side->packing == DENSE)
        return dense_tokens;
    int64_t longest = 0;
    for (int64_t s = 0; s < sequences; s++)
        longest = larger(longest, side->lengths[s]);
    return (is_packed(side) ? offset_of(side, sequences) : longest) + SPARE_TOKENS;
}

static Place place_of(const Side *side, int64_t sequence, int64_t tokens) {
    if (is_packed(side))
        return (Place){0, offset_of(side, sequence), side->lengths[sequence]};
    return (Place){sequence, 0, side->packing == PADDED ? side->lengths[sequence] : tokens};
}

Place queries_of(const Trial *trial, int64_t sequence) {
    return place_of(&trial->spec.q, sequence, trial->spec.shape.queries);
}

Place keys_of(const Trial *trial, int64_t sequence) {
    return place_of(&trial->spec.k, sequence, trial->spec.shape.keys);
}

static Buffer *add_buffer(Trial *trial, int which, size_t bytes) {
    Buffer *buffer = &trial->buffers[which];
    buffer->bytes = bytes;
    buffer->host = allocate(bytes);
    buffer->device = trial->where.backend == CATTN_CUDA ? gpu_allocate(bytes) : buffer->host;
    return buffer;
}

/* Gives a tensor that has its shape the strides of the trial's layout, and memory. */
static void add_tensor(Trial *trial, int which, cattn_tensor *host, cattn_tensor *placed) {
    static const int usual[] = {BATCH, TOKEN, HEAD, DIM}, heads_first[] = {BATCH, HEAD, TOKEN, DIM},
                     tokens_last[] = {BATCH, HEAD, DIM, TOKEN};
    Layout layout = trial->spec.layout;
    const int *order = layout == HEADS_FIRST   ? heads_first
                       : layout == TOKENS_LAST ? tokens_last
                                               : usual;
    int64_t gap = layout == SLICED ? 8 : layout == UNALIGNED, elements = 1, first = gap;
    for (int i = AXES - 1; i >= 0; i--) {
        host->stride[order[i]] = elements;
        elements = elements * host->shape[order[i]] + gap;
    }
    if (layout == BROADCAST_KV && (which == K || which == V))
        host->stride[BATCH] = 0;
    if (layout == REVERSED) {
        first = (host->shape[TOKEN] - 1) * host->stride[TOKEN];
        host->stride[TOKEN] *= -1;
    }
    size_t element = cattn_dtype_bytes((cattn_dtype)host->dtype);
    Buffer *buffer = add_buffer(trial, which, (size_t)elements * element + 2 * GUARD_BYTES);
    *placed = *host;
    host->data = buffer->host + GUARD_BYTES + (size_t)first * element;
    placed->data = buffer->device + GUARD_BYTES + (size_t)first * element;
}

static void add_tensors(Trial *trial) {
    const Case *spec = &trial->spec;
    const Shape *s = &spec->shape;
    int64_t q_batch = is_packed(&spec->q) ? 1 : s->batch;
    int64_t k_batch = is_packed(&spec->k) ? 1 : s->batch;
    cattn_attention *host = &trial->host, *placed = &trial->placed;
    host->q = cattn_dense(NULL, s->dtype, q_batch, s->queries, s->heads, s->dim);
    host->k = cattn_dense(NULL, s->dtype, k_batch, s->keys, s->kv_heads, s->dim);
    host->v = cattn_dense(NULL, s->dtype, k_batch, s->keys, s->kv_heads, s->value_dim);
    host->out = cattn_dense(NULL, spec->fp32_out ? CATTN_F32 : s->dtype, q_batch, s->queries,
                            s->heads, s->value_dim);
    add_tensor(trial, Q, &host->q, &placed->q);
    add_tensor(trial, K, &host->k, &placed->k);
    add_tensor(trial, V, &host->v, &placed->v);
    add_tensor(trial, OUT, &host->out, &placed->out);
    if (!spec->no_lse) {
        host->lse = cattn_dense(NULL, CATTN_F32, q_batch, s->heads, s->queries, 1);
        add_tensor(trial, LSE, &host->lse, &placed->lse);
    }
}

static void upload(const Buffer *buffer) {
    if (buffer->device != buffer->host)
        gpu_upload(buffer->device, buffer->host, buffer->bytes);
}

static void poison(const Buffer *buffer) {
    if (buffer->host)
        memset(buffer->host, POISON, buffer->bytes);
}

static const int32_t *add_integers(Trial *trial, int which, const int32_t *values, int64_t count) {
    Buffer *buffer = add_buffer(trial, which, (size_t)count * sizeof *values);
    memcpy(buffer->host, values, buffer->bytes);
    upload(buffer);
    return (const int32_t *)buffer->device;
}

static const int32_t *add_offsets(Trial *trial, int which, const Side *side) {
    if (!is_packed(side))
        return NULL;
    int32_t offsets[MAX_RAGGED_BATCH + 1];
    for (int64_t s = 0; s <= trial->spec.shape.batch; s++)
        offsets[s] = (int32_t)offset_of(side, s);
    return add_integers(trial, which, offsets, trial->spec.shape.batch + 1);
}

static const int32_t *add_lengths(Trial *trial, int which, const Side *side) {
    if (side->packing != PADDED && side->packing != PACKED_WITH_GAPS)
        return NULL;
    return add_integers(trial, which, side->lengths, trial->spec.shape.batch);
}

cattn_status begin_trial(Trial *trial, const Case *spec, const Device *device, uint64_t seed) {
    *trial = (Trial){.spec = *spec, .seed = seed, .where = device->where};
    Shape *shape = &trial->spec.shape;
    *shape = complete_shape(*shape);
    shape->queries = tokens_of(&spec->q, shape->batch, shape->queries);
    shape->keys = tokens_of(&spec->k, shape->batch, shape->keys);
    shape->options.size = sizeof shape->options;

    trial->host = trial->placed = shape->options;
    add_tensors(trial);
    trial->placed.sequences = shape->batch;
    trial->placed.q_offsets = add_offsets(trial, Q_OFFSETS, &spec->q);
    trial->placed.k_offsets = add_offsets(trial, K_OFFSETS, &spec->k);
    trial->placed.q_lengths = add_lengths(trial, Q_LENGTHS, &spec->q);
    trial->placed.k_lengths = add_lengths(trial, K_LENGTHS, &spec->k);

    trial->plan.size = sizeof trial->plan;
    cattn_status status = cattn_plan_forward(&trial->placed, &trial->where, &trial->plan);
    if (status != CATTN_OK)
        return status;
    trial->where.workspace_bytes = trial->plan.workspace_bytes;
    trial->where.workspace =
        add_buffer(trial, WORKSPACE, trial->plan.workspace_bytes + GUARD_BYTES)->device;

    for (int which = Q; which <= V; which++)
        poison(&trial->buffers[which]);
    make_inputs(trial);
    for (int which = Q; which <= V; which++)
        upload(&trial->buffers[which]);
    return CATTN_OK;
}

void end_trial(Trial *trial) {
    for (Buffer *buffer = trial->buffers; buffer < trial->buffers + BUFFERS; buffer++) {
        if (buffer->device != buffer->host)
            gpu_free(buffer->device);
        free(buffer->host);
    }
}

bool run_trial(Trial *trial, Text *why) {
    for (int which = OUT; which <= WORKSPACE; which++) {
        poison(&trial->buffers[which]);
        upload(&trial->buffers[which]);
    }
    if (cattn_forward(&trial->placed, &trial->where) != CATTN_OK)
        return failure(why, "%s", cattn_last_error());
    if (trial->where.backend != CATTN_CUDA)
        return true;
    if (!gpu_wait(trial->where.stream, why))
        return false;
    for (Buffer *buffer = trial->buffers + OUT; buffer <= trial->buffers + WORKSPACE; buffer++)
        if (buffer->host)
            gpu_download(buffer->host, buffer->device, buffer->bytes);
    return true;
}

static void poison_elements(const cattn_tensor *tensor) {
    int64_t element = (int64_t)cattn_dtype_bytes((cattn_dtype)tensor->dtype);
    for (int64_t batch = 0; batch < tensor->shape[BATCH]; batch++)
        for (int64_t token = 0; token < tensor->shape[TOKEN]; token++)
            for (int64_t head = 0; head < tensor->shape[HEAD]; head++) {
                char *row = row_address(tensor, batch, token, head);
                for (int64_t c = 0; c < tensor->shape[DIM]; c++)
                    memset(row + c * tensor->stride[DIM] * element, POISON, (size_t)element);
            }
}

bool wrote_only_outputs(Trial *trial, Text *why) {
    static const char *const names[] = {[OUT] = "out", [LSE] = "lse", [WORKSPACE] = "workspace"};
    poison_elements(&trial->host.out);
    poison_elements(&trial->host.lse);
    memset(trial->buffers[WORKSPACE].host, POISON, trial->plan.workspace_bytes);
    for (int which = OUT; which <= WORKSPACE; which++)
        for (size_t at = 0; at < trial->buffers[which].bytes; at++)
            if ((unsigned char)trial->buffers[which].host[at] != POISON)
                return failure(why, "the call wrote outside %s", names[which]);
    return true;
}
