#include "cuda/host/fill.h"

#include "cuda/host/launch.h"
#include "cuda/host/tensor_map.h"

#include <math.h>

static Filling filling_of(const cattn_tensor *result, float unused) {
    int64_t words = CEIL_DIV(result->shape[DIM] * element_bytes(result->dtype), 4);
    return (Filling){cattn_view(result), (int32_t)result->shape[HEAD], (int32_t)words, unused};
}

static FilledSide side_of(const Sequences *side, const cattn_tensor *first,
                          const cattn_tensor *second, float unused_of_second) {
    int32_t batch = is_ragged(side) ? (int32_t)first->shape[BATCH] : 0;
    return (FilledSide){*side, {filling_of(first, 0), filling_of(second, unused_of_second)}, batch};
}

cattn_status cattn_launch_fill(const Job *job, CUstream stream) {
    const Problem *p = &job->staged;
    bool has_keys_to_check = job->launch_count > 0 && (is_ragged(&p->keys) || p->keys.longest ||
                                                       p->pages.table || p->append);
    if (!is_ragged(&p->queries) && !has_keys_to_check)
        return CATTN_OK;
    int64_t most_blocks = 2 * (int64_t)job->gpu->multiprocessors;
    int64_t checks = CEIL_DIV((int64_t)p->sequences, CHECKED_TOGETHER(p->pages));
    FillParams params = {
        .queries = is_backward(p) ? side_of(&p->queries, &p->dq, &(cattn_tensor){0}, 0)
                                  : side_of(&p->queries, &p->out, &p->lse, -INFINITY),
        .keys = side_of(&p->keys, &p->dk, &p->dv, 0),
        .rules = p->rules,
        .pages = p->pages,
        .lost_token = has_keys_to_check ? job->lost_token : NULL,
        .sequences = p->sequences,
        .checkers = (int32_t)min64(checks, 3 * most_blocks),
        .decoded_queries = job->decoding.most_queries,
        .inputs_are_ready = job->launch_count > 0 ? has_ragged_side(p) : p->append != NULL};
    int64_t tokens = max64((int64_t)params.queries.batch * p->queries.tokens,
                           (int64_t)params.keys.batch * p->keys.tokens);
    int64_t blocks = params.checkers + min64(CEIL_DIV(tokens, FILL_THREADS), most_blocks);
    return blocks ? cattn_launch(&cattn_helper_kernels[FILL], job->gpu, stream, blocks, &params)
                  : CATTN_OK;
}
