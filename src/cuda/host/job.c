#include "cuda/host/job.h"

#include "base/backend.h"
#include "base/error.h"
#include "cuda/host/tensor_map.h"

#include <stdlib.h>

static void *take(Arena *arena, int64_t bytes) {
    void *start = arena->base ? arena->base + arena->used : NULL;
    arena->used += ROUND_UP((size_t)bytes, WORKSPACE_ALIGNMENT);
    return start;
}

/* Turns a view into one of new memory: dense, but for rows that are padded to whole pieces. */
static void move_to_workspace(Arena *arena, cattn_tensor *tensor) {
    const int64_t *shape = tensor->shape;
    int64_t dim = shape[DIM], padded = ROUND_UP(dim, PIECE_COLUMNS);
    void *data = take(arena, cattn_extent(tensor).rows * padded * element_bytes(tensor->dtype));
    *tensor = cattn_dense(data, tensor->dtype, shape[BATCH], shape[TOKEN], shape[HEAD], padded);
    tensor->shape[DIM] = dim;
}

static void stage_tensors(Arena *arena, Problem *p) {
    cattn_tensor *by_boxes[] = {&p->q, &p->k, &p->v};
    for (size_t i = 0; i < sizeof by_boxes / sizeof *by_boxes; i++)
        if (!cattn_is_mappable(by_boxes[i]))
            move_to_workspace(arena, by_boxes[i]);
    /* These are read or written in whole pieces. */
    cattn_tensor *by_pieces[] = {&p->out, &p->dout, &p->dq, &p->dk, &p->dv};
    for (size_t i = 0; i < sizeof by_pieces / sizeof *by_pieces; i++)
        if (!cattn_is_mappable(by_pieces[i]) || by_pieces[i]->shape[DIM] % PIECE_COLUMNS)
            move_to_workspace(arena, by_pieces[i]);
}

/* Searching the environment is slow. So the variable is read again at each call only as long as
 * it is there, be it empty. */
static const char *forced_name(void) {
    static atomic_bool absent;
    const char *name =
        atomic_load_explicit(&absent, memory_order_relaxed) ? NULL : getenv("CATTN_CUDA_KERNEL");
    if (!name)
        atomic_store_explicit(&absent, true, memory_order_relaxed);
    return name;
}

static cattn_status find_forced_kernel(const Problem *p, Kernel **forced) {
    const char *name = forced_name();
    if (!name || !*name)
        return CATTN_OK;
    for (int i = 0; i < cattn_attention_kernel_count; i++) {
        Kernel *kernel = &cattn_attention_kernels[i];
        if (strcmp(kernel->name, name) != 0)
            continue;
        if ((kernel->variant.part != FORWARD) != is_backward(p))
            return CATTN_OK;
        *forced = kernel;
        if (cattn_kernel_holds(kernel, p))
            return CATTN_OK;
        return FAIL(CATTN_UNSUPPORTED,
                    "CATTN_CUDA_KERNEL is %s, which cannot take %s with head dimensions %d and %d",
                    name, cattn_dtype_name(p->q.dtype), p->dim, p->value_dim);
    }
    return FAIL(CATTN_INVALID,
                "CATTN_CUDA_KERNEL is \"%s\"; it must name a kernel that `cattn info` lists", name);
}

/* The table in abi/params.h. */
static void assign_tensors(int32_t kind, const Problem *p, Part *part) {
    const cattn_tensor *of_queries[] = {&p->q, &p->dout}, *of_keys[] = {&p->k, &p->v};
    const cattn_tensor *first_result[] = {
        [FORWARD] = &p->out,    [BACKWARD_DQ] = &p->dq, [BACKWARD_DKV] = &p->dk,
        [BACKWARD_DK] = &p->dk, [BACKWARD_DV] = &p->dv, [BACKWARD_DQKV] = &p->dk};
    for (int which = 0; which < 2; which++) {
        part->resident[which] = (ROWS_ARE_KEYS(kind) ? of_keys : of_queries)[which];
        part->streamed[which] = (ROWS_ARE_KEYS(kind) ? of_queries : of_keys)[which];
    }
    part->results[0] = first_result[kind];
    part->results[1] = &p->dv;
}

static cattn_status add_part(int32_t kind, const Means *means, Arena *arena, Job *job) {
    const Problem *p = &job->staged;
    Part *part = &job->parts[job->part_count++];
    TRY(cattn_choose(kind, p, means, &part->choice));
    assign_tensors(kind, p, part);

    Work *work = &part->choice.work;
    int64_t entries = has_ragged_side(p) ? p->sequences : 0;
    if (part->choice.needs_agenda)
        work->agenda = take(arena, (int64_t)(sizeof(Agenda) + entries * sizeof(Entry)));

    const Variant *variant = &part->choice.kernel->variant;
    int64_t blocks = (int64_t)work->repeats * CEIL_DIV(work->columns.tokens, tile_columns(variant));
    int64_t floats = ASIDE_FLOATS((int64_t)tile_rows(variant), OUTPUTS_OF(kind) * variant->dim);
    part->aside = blocks > LONGEST_SUM / tile_columns(variant)
                      ? take(arena, part->choice.blocks * floats * (int64_t)sizeof(float))
                      : NULL;

    for (int which = 0; which < OUTPUTS_OF(kind); which++) {
        cattn_tensor *output = &part->outputs[which];
        *output = *part->results[which];
        if (work->splits > 1) {
            output->dtype = CATTN_F32;
            output->shape[HEAD] = work->heads;
            move_to_workspace(arena, output);
        }
    }
    return CATTN_OK;
}

/* One kernel does five products where two do seven, but dQ's fp32 sums must be cleared before it
 * and rounded after it: 10 bytes an element, at 3,000 bytes a nanosecond. */
static bool one_kernel_is_faster(const Problem *p, const Means *means) {
    Choice all, keys, queries;
    if (p->deterministic || !cattn_has_kernel(BACKWARD_DQKV, p) ||
        cattn_choose(BACKWARD_DQKV, p, means, &all) ||
        cattn_choose(BACKWARD_DKV, p, means, &keys) ||
        cattn_choose(BACKWARD_DQ, p, means, &queries))
        return false;
    double elements = (double)cattn_extent(&p->q).rows * all.kernel->variant.dim;
    return all.time + elements * 10 / 3000 < keys.time + queries.time;
}

/* The keys' parts go first: their tiles are the longer, and dQ's fill the gaps that they leave. */
static cattn_status add_backward_parts(const Means *means, Arena *arena, Job *job) {
    const Problem *p = &job->staged;
    int32_t forced = means->forced ? means->forced->variant.part : FORWARD;
    if (forced == BACKWARD_DQKV && p->deterministic)
        return FAIL(CATTN_UNSUPPORTED, "CATTN_CUDA_KERNEL is %s, which is not deterministic",
                    means->forced->name);
    if (forced == BACKWARD_DQKV || (forced == FORWARD && one_kernel_is_faster(p, means))) {
        TRY(add_part(BACKWARD_DQKV, means, arena, job));
        int64_t strip = p->queries.tokens * (int64_t)STRIP_ROW_BYTES;
        int64_t head = job->parts[0].choice.kernel->variant.dim / STRIP_COLUMNS * strip,
                batch = p->heads * head;
        job->dq_sums =
            (View){take(arena, p->q.shape[BATCH] * batch), batch, STRIP_ROW_BYTES, head, strip};
    } else if (cattn_has_kernel(BACKWARD_DKV, p) && forced != BACKWARD_DK &&
               forced != BACKWARD_DV) {
        TRY(add_part(BACKWARD_DKV, means, arena, job));
        TRY(add_part(BACKWARD_DQ, means, arena, job));
    } else {
        TRY(add_part(BACKWARD_DK, means, arena, job));
        TRY(add_part(BACKWARD_DV, means, arena, job));
        TRY(add_part(BACKWARD_DQ, means, arena, job));
    }

    /* [2, batch, heads, tokens] */
    int64_t line = p->queries.tokens * (int64_t)sizeof(float),
            plane = p->q.shape[BATCH] * p->heads * line;
    job->prepared = (View){take(arena, 2 * plane), p->heads * line, sizeof(float), line, plane};
    return CATTN_OK;
}

cattn_status cattn_arrange_job(const Problem *problem, const cattn_where *where, Arena *arena,
                               Job *job) {
    TRY(cattn_find_gpu(where->device, &job->gpu));
    TRY(cattn_check_architecture(job->gpu));
    Means means = {.multiprocessors =
                       (int32_t)max64(job->gpu->multiprocessors - where->spare_multiprocessors, 1),
                   .cache_bytes = job->gpu->cache_bytes};
    TRY(find_forced_kernel(problem, &means.forced));
    job->staged = *problem;
    job->part_count = 0;
    job->dq_sums = (View){0};
    job->relay =
        is_backward(problem) && !where->spare_multiprocessors; /* a follower would take them */
    stage_tensors(arena, &job->staged);
    return is_backward(problem) ? add_backward_parts(&means, arena, job)
                                : add_part(FORWARD, &means, arena, job);
}
