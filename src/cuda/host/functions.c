#include "cuda/host/functions.h"

#include "base/error.h"
#include "base/summary.h"
#include "cuda/host/features.h"
#include "cuda/host/spliced.h"

/* ---- The summary of a mask function ---------------------------------------------------------- */

static bool takes_positions(const Problem *p) {
    return p->rules.has_position || p->has_cache;
}

/* Packed sequences could share their lines, but those would be as long as all of them together. */
static bool has_lines_of_each_sequence(const Problem *p) {
    uint32_t dependence = dependence_of(p->mask_mod);
    bool origins_differ = p->has_cache && !p->rules.has_position && has_ragged_side(p);
    return p->queries.offsets || p->keys.offsets || dependence & ON_BATCH ||
           (origins_differ && dependence & ON_QUERY);
}

static int64_t count_lines(const Problem *p) {
    if (p->queries.offsets)
        return p->queries.tokens / SUMMARY_CELL + (int64_t)p->sequences;
    return (has_lines_of_each_sequence(p) ? (int64_t)p->sequences : 1) *
           CEIL_DIV(p->queries.tokens, SUMMARY_CELL);
}

static int32_t count_heads(const Problem *p) {
    return dependence_of(p->mask_mod) & ON_HEAD ? p->heads : 1;
}

size_t cattn_mask_mod_summary_bytes(const Problem *p) {
    double bytes = (double)count_heads(p) * (double)count_lines(p) *
                   (double)(int64_t)CEIL_DIV(p->keys.tokens, SUMMARY_CELL);
    return (size_t)fmin(fmax(bytes, 1),
                        0x1p60); /* which no allocation reaches, and no sum passes */
}

/* How long a call's masks let a sequence be must not change what the summary holds. */
static Sequences uncut(Sequences side) {
    side.longest = 0;
    return side;
}

static FunctionSummary describe_summary(const Problem *p) {
    int64_t columns = CEIL_DIV(p->keys.tokens, SUMMARY_CELL);
    int64_t lines = CEIL_DIV(p->queries.tokens, SUMMARY_CELL);
    bool has_stride = has_lines_of_each_sequence(p) && !p->queries.offsets;
    bool has_heads = count_heads(p) > 1;
    return (FunctionSummary){{.kinds = p->mask_mod_summary.data,
                              .sequence_stride = has_stride ? lines * columns : 0,
                              .head_stride = has_heads ? count_lines(p) * columns : 0,
                              .query_stride = columns,
                              .has_heads = has_heads},
                             uncut(p->queries)};
}

/* A summary for one call can leave out what its other rules hide, if they do so in all the
 * sequences and heads that share a line. */
static void rule_out(const Problem *p, ClassifyParams *params) {
    Cells cells[SOURCES];
    cattn_find_cells(p, cells);
    const Cells *blocks = &cells[OF_BLOCK_MASK];
    if (params->sequences || !has_ragged_side(p))
        params->rules = p->rules;
    if (!has_ragged_side(p) && (params->sequences || !blocks->sequence_stride) &&
        (params->heads > 1 || !blocks->head_stride))
        params->block_mask = *blocks;
}

cattn_status cattn_launch_classify(const Problem *p, void *summary, bool is_reused, const Gpu *gpu,
                                   CUstream stream) {
    ClassifyParams params = {
        .keys = uncut(p->keys),
        .rules = {UNBOUNDED, UNBOUNDED, 0, p->rules.position, p->rules.has_position},
        .lines = count_lines(p),
        .sequences = has_lines_of_each_sequence(p) ? p->sequences : 0,
        .heads = count_heads(p)};
    int64_t lines = params.lines * params.heads, most = 4 * blocks_to_fill(gpu, CLASSIFY_THREADS);
    int64_t turns = CEIL_DIV(p->keys.tokens, SUMMARY_CELL * (CLASSIFY_THREADS / 32));
    if (lines == 0 || turns == 0)
        return CATTN_OK;
    params.shares = (int32_t)min64(CEIL_DIV(most, lines), turns);
    if (!is_reused)
        rule_out(p, &params);
    Problem alone = {.queries = p->queries,
                     .keys = p->keys,
                     .sequences = p->sequences,
                     .heads = p->heads,
                     .rules = p->rules,
                     .has_cache = p->has_cache,
                     .mask_mod = p->mask_mod,
                     .mask_mod_summary = {.data = summary}};
    return cattn_launch_programmed(&cattn_helper_kernels[CLASSIFY], (Purpose){.problem = &alone},
                                   gpu, stream, min64(lines, most) * params.shares, &params);
}

/* ---- The gradients of captured tensors ------------------------------------------------------- */

#define MOST_COPIES 32
#define ROOM_FOR_COPIES (1 << 21) /* bytes, for each tensor */

static bool is_wanted(const Problem *p, int tensor) {
    return p->score_mod && is_backward(p) && p->score_mod->wanted >> tensor & 1 &&
           count_elements(&p->score_mod->captured[tensor]) > 0;
}

static int64_t bytes_of_sums(const Problem *p, CapturedSums sums) {
    int64_t each = p->deterministic ? LIMBS * sizeof(int64_t) : sizeof(float);
    return each * sums.elements * sums.copies;
}

/* One copy of floats is the gradient itself. */
static bool is_in_place(const Problem *p, CapturedSums sums) {
    return sums.copies == 1 && !p->deterministic;
}

void cattn_take_captured_sums(Arena *arena, const Problem *p, CapturedSums *all) {
    for (int tensor = 0; tensor < MOST_CAPTURED; tensor++) {
        CapturedSums *sums = &all[tensor];
        *sums = (CapturedSums){0};
        if (!is_wanted(p, tensor))
            continue;
        sums->elements = (int32_t)count_elements(&p->score_mod->captured[tensor]);
        sums->copies = MOST_COPIES;
        while (sums->copies > 1 && bytes_of_sums(p, *sums) > ROOM_FOR_COPIES)
            sums->copies /= 2;
        sums->data = is_in_place(p, *sums) ? p->score_mod->gradients[tensor]
                                           : take(arena, bytes_of_sums(p, *sums));
    }
}

int64_t cattn_captured_sums_bound(const Problem *p) {
    return p->score_mod ? __builtin_popcount(p->score_mod->wanted) * (int64_t)ROOM_FOR_COPIES : 0;
}

cattn_status cattn_clear_captured_sums(const Problem *p, const CapturedSums *sums,
                                       CUstream stream) {
    for (int tensor = 0; tensor < MOST_CAPTURED; tensor++)
        if (sums[tensor].data)
            TRY(cattn_driver_status(
                cattn_driver.cuMemsetD8Async((CUdeviceptr)(uintptr_t)sums[tensor].data, 0,
                                             (size_t)bytes_of_sums(p, sums[tensor]), stream),
                "clear a captured tensor's gradient"));
    return CATTN_OK;
}

cattn_status cattn_launch_add_copies(const Problem *p, const CapturedSums *sums, const Gpu *gpu,
                                     CUstream stream) {
    for (int tensor = 0; tensor < MOST_CAPTURED; tensor++) {
        if (!sums[tensor].data || is_in_place(p, sums[tensor]))
            continue;
        AddCopiesParams params = {p->score_mod->gradients[tensor], sums[tensor], p->deterministic};
        TRY(cattn_launch(&cattn_helper_kernels[ADD_COPIES], gpu, stream,
                         CEIL_DIV((int64_t)params.from.elements, ADD_COPIES_THREADS), &params));
    }
    return CATTN_OK;
}

/* ---- Launches -------------------------------------------------------------------------------- */

static void describe_captured(const Program *program, CapturedView *views) {
    for (int32_t tensor = 0; program && tensor < program->captured_count; tensor++) {
        const cattn_captured *captured = &program->captured[tensor];
        views[tensor].data = captured->data;
        for (int32_t axis = 0; axis < captured->rank; axis++) {
            views[tensor].shape[axis] = (int32_t)captured->shape[axis];
            views[tensor].stride[axis] = (int32_t)captured->stride[axis];
        }
    }
}

cattn_status cattn_launch_programmed(const Kernel *kernel, Purpose purpose, const Gpu *gpu,
                                     CUstream stream, int64_t blocks, void *params) {
    const Problem *p = purpose.problem;
    const Splice splice = {
        {.features = cattn_features_of(p) & kernel->variant.features,
         .has_packed_heads = purpose.has_packed_heads,
         .is_precise = kernel->variant.dtype == CATTN_F32,
         .has_limbs = p->deterministic && p->score_mod && p->score_mod->term_count > 0},
        {[OF_SCORE_MOD] = p->score_mod, [OF_MASK_MOD] = p->mask_mod}};
    FunctionParams functions = {.takes_positions = takes_positions(p)};
    if (p->mask_mod)
        functions.summary = describe_summary(p);
    if (purpose.sums)
        memcpy(functions.sums, purpose.sums, sizeof functions.sums);
    for (int function = 0; function < FUNCTIONS; function++)
        describe_captured(splice.programs[function], functions.captured[function]);
    return cattn_launch_spliced(kernel, &splice, gpu, stream, blocks,
                                (void *[]){params, &functions});
}
