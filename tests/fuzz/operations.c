/* A round for score and mask functions. It draws two that are right, perhaps spoils their arrays,
 * and runs one pass on the CPU and on the reference. Both must fail alike and write nothing, or
 * else succeed. Their numbers must agree unless a spoilt function may have made them wild. */
#include "call.h"
#include "memory.h"
#include "random_function.h"

enum { WIDTH = 4, MOST_RESULTS = 5 + CATTN_MAX_CAPTURED };

typedef enum Pass { FORWARD, BACKWARD, JVP, WEIGH } Pass;

typedef struct Trial {
    Pass pass;
    cattn_attention problem;
    cattn_tensor dout;
    Draft score_mod, mask_mod;
    uint32_t wanted; /* the captured tensors that get gradients */
} Trial;

/* What one back end wrote. */
typedef struct Results {
    float *arrays[MOST_RESULTS];
    int64_t sizes[MOST_RESULTS];
    int count;
} Results;

static void *allocate(size_t bytes) {
    return new_block((int64_t)bytes, KEPT);
}

static cattn_tensor random_input(int64_t batch, int64_t tokens, int64_t heads) {
    int64_t count = batch * tokens * heads * WIDTH;
    float *data = allocate((size_t)count * sizeof *data);
    for (int64_t i = 0; i < count; i++)
        data[i] = (float)between(-12, 12) / 8;
    return cattn_dense(data, CATTN_F32, batch, tokens, heads, WIDTH);
}

static const int32_t *random_lengths(int64_t batch, int64_t most) {
    int32_t *lengths = allocate((size_t)batch * sizeof *lengths);
    for (int64_t s = 0; s < batch; s++)
        lengths[s] = (int32_t)between(0, most);
    return lengths;
}

static void draw_trial(Trial *t) {
    int64_t batch = between(1, 2), kv_heads = between(1, 2), heads = kv_heads * ONE_OF(1, 1, 2, 3);
    int64_t queries = between(1, ONE_OF(3, 20, 150)),
            keys = between(1, 1 + 3000 / heads / (queries + 8));
    cattn_attention *p = &t->problem;
    t->pass = (Pass)between(FORWARD, WEIGH);
    *p = (cattn_attention){.size = sizeof *p, .q = random_input(batch, queries, heads)};
    p->k = random_input(batch, keys, kv_heads);
    p->v = random_input(batch, keys, kv_heads);
    t->dout = random_input(batch, queries, heads);
    p->q_lengths = one_in(4) ? random_lengths(batch, queries) : NULL;
    p->k_lengths = one_in(4) ? random_lengths(batch, keys) : NULL;
    p->causal = one_in(4);
    p->query_position = one_in(4) ? between(-20, 200) : 0;
    p->has_cache = (t->pass == FORWARD || t->pass == WEIGH) && one_in(2);
    t->score_mod = t->mask_mod = (Draft){.between = between, .allocate = allocate};
    p->score_mod = one_in(4) ? NULL : random_score_mod(&t->score_mod);
    p->mask_mod = p->score_mod && one_in(2) ? NULL : random_mask_mod(&t->mask_mod);
    for (int32_t i = 0; i < t->score_mod.function.captured_count; i++)
        t->wanted |= (uint32_t)(is_number(t->score_mod.captured[i].dtype) && !one_in(4)) << i;
}

/* A tensor is only ever given less than the memory that it has, or something that is refused. */
static void spoil_captured(cattn_captured *tensor) {
    int64_t axis = between(0, CATTN_MAX_RANK - 1), choice = between(0, 5);
    if (choice == 0)
        tensor->dtype = (int32_t)ONE_OF(-1, 0, CATTN_BOOL, CATTN_F8_E4M3, CATTN_U8, CATTN_I64 + 1);
    else if (choice == 1)
        tensor->rank = (int32_t)ONE_OF(-1, 0, CATTN_MAX_RANK + 1, INT32_MAX);
    else if (choice == 2)
        tensor->data = NULL;
    else if (choice == 3)
        tensor->stride[axis] = ONE_OF(0, INT32_MAX, INT64_MAX, INT64_MIN);
    else
        tensor->shape[axis] = ONE_OF(-1, 0, 1, 1LL << 31, INT64_MAX);
}

static void spoil_function(Draft *d, int64_t count) {
    int64_t index = between(0, count - 1);
    cattn_operation *operation = &d->operations[index];
    int32_t odd = (int32_t)awkward_integer();
    switch (between(0, 9)) {
    case 0:
        d->function.operation_count = ONE_OF(-1, index, index, CATTN_MAX_OPERATIONS + 1);
        break;
    case 1:
        d->function.captured_count = ONE_OF(-1, 0, CATTN_MAX_CAPTURED, CATTN_MAX_CAPTURED + 1);
        break;
    case 2:
        operation->tensor = operation->integer = odd;
        operation->number = (float)ONE_OF(0, -1, 100) / (float)between(0, 1);
        break;
    case 3:
        spoil_captured(&d->captured[between(0, 2)]);
        break;
    case 4:
    case 5:
        operation->opcode = one_in(4) ? odd : (int32_t)between(0, CATTN_OP_COS + 1);
        break;
    default:
        operation->operands[between(0, 2)] = one_in(4) ? odd : (int32_t)between(0, index);
    }
}

static float *new_result(Results *results, int64_t count) {
    results->sizes[results->count] = count;
    return results->arrays[results->count++] = (float *)new_block(4 * count, SCRATCH);
}

static cattn_tensor result_like(Results *results, cattn_tensor tensor) {
    const int64_t *shape = tensor.shape;
    tensor.data = new_result(results, shape[0] * shape[1] * shape[2] * shape[3]);
    return tensor;
}

static void summarize(cattn_attention *p, const cattn_where *where) {
    size_t bytes;
    if (cattn_plan_mask_mod_summary(p, where, &bytes) != CATTN_OK || !bytes)
        return;
    void *summary = new_block((int64_t)ROUND_UP(bytes, 16), KEPT);
    if (cattn_summarize_mask_mod(p, summary, bytes, where) != CATTN_OK)
        return;
    p->mask_mod_summary = summary;
    p->mask_mod_summary_bytes = bytes;
}

static cattn_status run_backward(const Trial *t, const cattn_attention *p, const cattn_where *where,
                                 Results *results) {
    cattn_captured dcaptured[CATTN_MAX_CAPTURED] = {0};
    cattn_gradients g = {.size = sizeof g, .dout = t->dout, .dq = result_like(results, p->q)};
    g.dk = result_like(results, p->k);
    g.dv = result_like(results, p->v);
    g.dcaptured = p->score_mod ? dcaptured : NULL;
    for (int32_t i = 0; i < t->score_mod.function.captured_count; i++) {
        const cattn_captured *of = &t->score_mod.captured[i];
        if (t->wanted >> i & 1)
            dcaptured[i] = contiguous(new_result(results, captured_elements(of)), CATTN_F32,
                                      of->rank, of->shape);
    }
    return cattn_backward(p, &g, where);
}

static cattn_status run_pass(const Trial *t, cattn_backend backend, Results *results) {
    cattn_where where = {.size = sizeof where, .backend = backend, .threads = between(1, 3)};
    cattn_attention p = t->problem;
    const int64_t *q = p.q.shape;
    if (one_in(2))
        summarize(&p, &where);
    p.out = result_like(results, p.q);
    p.lse = result_like(results, cattn_dense(NULL, CATTN_F32, q[0], q[2], q[1], 1));
    cattn_tangents tangents = {.size = sizeof tangents, .q = t->dout, .k = p.v};
    if (t->pass == JVP)
        tangents.out = result_like(results, p.q);
    remember_memory();
    cattn_status status =
        t->pass == JVP ? cattn_jvp(&p, &tangents, &where) : cattn_forward(&p, &where);
    if (memory_has_changed(status != CATTN_OK))
        found("a call with functions wrote what it must not; its status is %d", status);
    if (status != CATTN_OK || t->pass == FORWARD || t->pass == JVP)
        return status;
    if (t->pass == BACKWARD)
        return run_backward(t, &p, &where, results);
    cattn_tensor rows = cattn_dense(NULL, CATTN_F32, q[0], q[2], q[1], p.k.shape[TOKEN]);
    cattn_weights weights = {.size = sizeof weights, .rows = result_like(results, rows)};
    return cattn_weigh(&p, &weights, &where);
}

/* A gradient may be all that is left of terms that cancel, so the error is relative to 1 at least,
 * and a captured tensor's to the number of rows that add to it. */
static void compare(const Results *ours, const Results *theirs) {
    for (int r = 0; r < ours->count; r++) {
        float size = r < 5 ? 1 : sqrtf((float)ours->sizes[1]);
        for (int64_t i = 0; i < ours->sizes[r]; i++)
            size = isfinite(theirs->arrays[r][i]) ? fmaxf(size, fabsf(theirs->arrays[r][i])) : size;
        for (int64_t i = 0; i < ours->sizes[r]; i++) {
            float got = ours->arrays[r][i], wanted = theirs->arrays[r][i];
            if (got != wanted && !(fabsf(got - wanted) <= 1e-4F * size))
                found("with functions, element %lld of result %d is %.9g and not %.9g",
                      (long long)i, r, got, wanted);
        }
    }
}

void try_operations(void) {
    static Trial trial;
    trial = (Trial){0};
    draw_trial(&trial);
    bool spoils_score = trial.problem.score_mod && one_in(4);
    bool spoils_mask = trial.problem.mask_mod && one_in(4);
    Draft spoilt[] = {trial.score_mod, trial.mask_mod};
    for (int f = 0; f < 2; f++) {
        if (!(f ? spoils_mask : spoils_score))
            continue;
        Draft *d = &spoilt[f];
        d->function.operations = d->operations;
        d->function.captured = d->captured;
        for (int64_t count = d->function.operation_count, n = ONE_OF(1, 1, 3); n > 0; n--)
            spoil_function(d, count);
        *(f ? &trial.problem.mask_mod : &trial.problem.score_mod) = &d->function;
    }
    Results ours = {0}, theirs = {0};
    cattn_status expected = run_pass(&trial, CATTN_REFERENCE, &theirs);
    cattn_status status = run_pass(&trial, CATTN_CPU, &ours);
    if (status != expected || (status != CATTN_OK && status != CATTN_INVALID) ||
        (status != CATTN_OK && !spoils_score && !spoils_mask))
        found("functions gave status %d, and %d on the reference: %s", status, expected,
              cattn_last_error());
    if (status == CATTN_OK && !spoils_score)
        compare(&ours, &theirs);
}
