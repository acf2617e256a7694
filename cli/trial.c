#include "trial.h"

#include "fp8.h"
#include "gpu.h"
#include "inputs.h"
#include "modifiers.h"
#include "rows.h"
#include "serving.h"

#include <string.h>

enum {
    GUARD_BYTES = 256, /* before and after each tensor */
    SPARE_TOKENS = 3,  /* that no sequence uses: after a ragged side's last, and in each gap */
};

const char *const output_names[WORKSPACE] = {
    [OUT] = "out", [LSE] = "lse",     [DQ] = "dq",        [DK] = "dk",
    [DV] = "dv",   [DBIAS] = "dbias", [DSINKS] = "dsinks"};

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

static void free_buffer(const Buffer *buffer) {
    if (buffer->device != buffer->host)
        gpu_free(buffer->device);
    free(buffer->host);
}

Buffer *add_buffer(Trial *trial, int which, size_t bytes) {
    Buffer *buffer = &trial->buffers[which];
    free_buffer(buffer);
    buffer->bytes = bytes;
    buffer->host = allocate(bytes);
    buffer->device = trial->where.backend == CATTN_CUDA ? gpu_allocate(bytes) : buffer->host;
    return buffer;
}

void add_tensor(Trial *trial, int which, cattn_tensor *host, cattn_tensor *placed) {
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

void upload(const Buffer *buffer) {
    if (buffer->device != buffer->host)
        gpu_upload(buffer->device, buffer->host, buffer->bytes);
}

static void poison(const Buffer *buffer) {
    if (buffer->host)
        memset(buffer->host, POISON, buffer->bytes);
}

cattn_tensor add_poisoned(Trial *trial, int which, cattn_tensor host) {
    cattn_tensor placed;
    add_tensor(trial, which, &host, &placed);
    poison(&trial->buffers[which]);
    upload(&trial->buffers[which]);
    return placed;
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

static void add_modifier(Trial *trial, int which, cattn_tensor *host, cattn_tensor *placed) {
    if (!host->dtype)
        return;
    add_tensor(trial, which, host, placed);
    poison(&trial->buffers[which]);
}

static void add_modifiers(Trial *trial) {
    cattn_attention *host = &trial->host, *placed = &trial->placed;
    shape_modifiers(trial);
    add_modifier(trial, MASK, &host->mask, &placed->mask);
    add_modifier(trial, BIAS, &host->bias, &placed->bias);
    add_modifier(trial, BLOCK_MASK, &host->block_mask, &placed->block_mask);
    add_modifier(trial, ALIBI, &host->alibi, &placed->alibi);
    add_modifier(trial, SINKS, &host->sinks, &placed->sinks);
    if (host->dropout != 0) { /* the seed goes by value, and the offset by address */
        Buffer *offset = add_buffer(trial, DROPOUT_OFFSET, sizeof(uint64_t));
        memcpy(offset->host, &(uint64_t){~trial->seed}, offset->bytes);
        host->dropout_seed = placed->dropout_seed = trial->seed;
        host->dropout_offset_at = (const uint64_t *)offset->host;
        placed->dropout_offset_at = (const uint64_t *)offset->device;
    }
}

static cattn_status add_summary(Trial *trial, int which, const cattn_tensor *tensor,
                                const void **summary, size_t *bytes) {
    if (!trial->spec.summarized || !tensor->dtype)
        return CATTN_OK;
    cattn_status status = cattn_plan_summary(tensor, &trial->where, bytes);
    if (status != CATTN_OK)
        return status;
    Buffer *buffer = add_buffer(trial, which, *bytes);
    poison(buffer);
    upload(buffer);
    *summary = buffer->device;
    return cattn_summarize(tensor, buffer->device, *bytes, &trial->where);
}

static cattn_status add_summaries(Trial *trial) {
    cattn_attention *p = &trial->placed;
    cattn_status status =
        add_summary(trial, MASK_SUMMARY, &p->mask, &p->mask_summary, &p->mask_summary_bytes);
    if (status != CATTN_OK)
        return status;
    return add_summary(trial, BIAS_SUMMARY, &p->bias, &p->bias_summary, &p->bias_summary_bytes);
}

/* Plans the trial's pass, and gives it exactly the workspace that it asks for. */
static cattn_status plan_pass(Trial *trial) {
    cattn_plan *plan = &trial->plan;
    *plan = (cattn_plan){.size = sizeof *plan};
    cattn_status status =
        trial->is_backward
            ? cattn_plan_backward(&trial->placed, &trial->placed_gradients, &trial->where, plan)
            : cattn_plan_forward(&trial->placed, &trial->where, plan);
    if (status != CATTN_OK)
        return status;
    trial->where.workspace_bytes = plan->workspace_bytes;
    trial->where.workspace =
        add_buffer(trial, WORKSPACE, plan->workspace_bytes + GUARD_BYTES)->device;
    return CATTN_OK;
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
    add_modifiers(trial);
    trial->placed.sequences = shape->batch;
    trial->placed.has_sequences = true;
    trial->placed.q_offsets = add_offsets(trial, Q_OFFSETS, &spec->q);
    trial->placed.k_offsets = add_offsets(trial, K_OFFSETS, &spec->k);
    trial->placed.q_lengths = add_lengths(trial, Q_LENGTHS, &spec->q);
    trial->placed.k_lengths = add_lengths(trial, K_LENGTHS, &spec->k);
    if (spec->page_size)
        add_cache(trial);
    if (spec->merged)
        split_keys(trial);
    if (spec->quantized)
        add_quantized(trial);

    cattn_status status = plan_pass(trial);
    if (status != CATTN_OK)
        return status;

    for (int which = Q; which <= V; which++)
        poison(&trial->buffers[which]);
    make_inputs(trial);
    for (int which = Q; which <= V; which++)
        upload(&trial->buffers[which]);
    make_modifiers(trial);
    for (int which = DROPOUT_OFFSET; which <= SINKS; which++)
        upload(&trial->buffers[which]);
    status = spec->page_size ? fill_cache(trial) : add_summaries(trial);
    if (status == CATTN_OK && spec->quantized)
        status = fill_quantized(trial);
    return status == CATTN_OK && spec->summarized ? plan_pass(trial) : status;
}

/* On the host it gets the axes of the other gradients, so that it has rows like theirs. */
static void add_modifier_gradient(Trial *trial, int which, cattn_tensor of, cattn_tensor *host,
                                  cattn_tensor *placed) {
    add_modifier(trial, which, &of, placed);
    *host = of;
    host->shape[TOKEN] = of.shape[HEAD];
    host->shape[HEAD] = of.shape[TOKEN];
    host->stride[TOKEN] = of.stride[HEAD];
    host->stride[HEAD] = of.stride[TOKEN];
}

static void add_gradients(Trial *trial) {
    cattn_gradients *host = &trial->host_gradients, *placed = &trial->placed_gradients;
    const cattn_attention *problem = &trial->host;
    *host = (cattn_gradients){
        .dout = problem->out, .dq = problem->q, .dk = problem->k, .dv = problem->v};
    host->dout.dtype = problem->q.dtype;
    placed->size = sizeof *placed;
    add_tensor(trial, DOUT, &host->dout, &placed->dout);
    add_tensor(trial, DQ, &host->dq, &placed->dq);
    add_tensor(trial, DK, &host->dk, &placed->dk);
    add_tensor(trial, DV, &host->dv, &placed->dv);
    add_modifier_gradient(trial, DBIAS, problem->bias, &host->dbias, &placed->dbias);
    add_modifier_gradient(trial, DSINKS, problem->sinks, &host->dsinks, &placed->dsinks);
    if (trial->spec.dlse) {
        host->dlse = problem->lse;
        add_tensor(trial, DLSE, &host->dlse, &placed->dlse);
    }
    for (int which = DOUT; which <= DLSE; which++)
        poison(&trial->buffers[which]);
    make_output_gradients(trial);
    for (int which = DOUT; which <= DLSE; which++)
        upload(&trial->buffers[which]);
}

cattn_status begin_backward(Trial *trial, bool deterministic) {
    if (!trial->is_backward)
        add_gradients(trial);
    trial->is_backward = true;
    trial->placed_gradients.deterministic = deterministic;
    return plan_pass(trial);
}

void end_trial(Trial *trial) {
    for (int which = 0; which < BUFFERS; which++)
        free_buffer(&trial->buffers[which]);
    free(trial->dropout_factors.data);
}

const cattn_tensor *host_tensor(const Trial *trial, int which) {
    const cattn_gradients *gradients = &trial->host_gradients;
    const cattn_tensor *tensors[] = {
        [OUT] = &trial->host.out,     [LSE] = &trial->host.lse, [DQ] = &gradients->dq,
        [DK] = &gradients->dk,        [DV] = &gradients->dv,    [DBIAS] = &gradients->dbias,
        [DSINKS] = &gradients->dsinks};
    return tensors[which];
}

/* The forward pass has no memory for the gradients, so each pass writes all from here on. */
static int first_output(const Trial *trial) {
    return trial->is_backward ? DQ : OUT;
}

cattn_status call_pass(const Trial *trial) {
    if (trial->is_backward)
        return cattn_backward(&trial->placed, &trial->placed_gradients, &trial->where);
    cattn_status status = cattn_forward(&trial->placed, &trial->where);
    return status == CATTN_OK && trial->spec.merged ? merge_halves(trial) : status;
}

bool run_trial(Trial *trial, Text *why) {
    Buffer *first = trial->buffers + first_output(trial), *last = trial->buffers + WORKSPACE;
    for (Buffer *buffer = first; buffer <= last; buffer++) {
        poison(buffer);
        upload(buffer);
    }
    if (call_pass(trial) != CATTN_OK)
        return failure(why, "%s", cattn_last_error());
    if (trial->where.backend != CATTN_CUDA)
        return true;
    if (!gpu_wait(trial->where.stream, why))
        return false;
    for (Buffer *buffer = first; buffer <= last; buffer++)
        if (buffer->host)
            gpu_download(buffer->host, buffer->device, buffer->bytes);
    return true;
}

uint64_t hash_outputs(const Trial *trial) {
    uint64_t hash = 0;
    uint32_t word;
    for (int which = first_output(trial); which < WORKSPACE; which++)
        for (size_t at = 0; at + sizeof word <= trial->buffers[which].bytes; at += sizeof word) {
            memcpy(&word, trial->buffers[which].host + at, sizeof word);
            hash = hash * 1000003 + word;
        }
    return hash;
}

static void poison_elements(const cattn_tensor *tensor) {
    int64_t element = (int64_t)cattn_dtype_bytes((cattn_dtype)tensor->dtype);
    for (int64_t batch = 0; batch < tensor->shape[BATCH]; batch++)
        for (int64_t token = 0; token < tensor->shape[TOKEN]; token++)
            for (int64_t head = 0; head < tensor->shape[HEAD]; head++) {
                char *row = row_address(tensor, batch, token, head);
                for (int64_t c = 0, run = run_length(tensor); c < tensor->shape[DIM]; c += run)
                    memset(row + c * tensor->stride[DIM] * element, POISON,
                           (size_t)(run * element));
            }
}

bool wrote_only_outputs(Trial *trial, Text *why) {
    for (int which = first_output(trial); which < WORKSPACE; which++)
        poison_elements(host_tensor(trial, which));
    memset(trial->buffers[WORKSPACE].host, POISON, trial->plan.workspace_bytes);
    for (int which = first_output(trial); which <= WORKSPACE; which++)
        for (size_t at = 0; at < trial->buffers[which].bytes; at++)
            if ((unsigned char)trial->buffers[which].host[at] != POISON)
                return failure(why, "the call wrote outside %s",
                               which == WORKSPACE ? "workspace" : output_names[which]);
    return true;
}
