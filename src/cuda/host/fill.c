#include "cuda/host/fill.h"

#include "cuda/host/launch.h"
#include "cuda/host/tensor_map.h"

#include <math.h>

static Filling filling_of(const cattn_tensor *result, float unused) {
    int64_t words = CEIL_DIV(result->shape[DIM] * element_bytes(result->dtype), 4);
    return (Filling){cattn_view(result), (int32_t)result->shape[HEAD], (int32_t)words, unused};
}

static FilledSide side_of(const Sequences *side, const cattn_tensor *first) {
    int32_t batch = is_ragged(side) ? (int32_t)first->shape[BATCH] : 0;
    return (FilledSide){*side, {filling_of(first, 0)}, batch};
}

static FilledSide side_of_queries(const Problem *p) {
    if (is_backward(p))
        return side_of(&p->queries, &p->dq);
    FilledSide side = side_of(&p->queries, &p->out);
    side.results[1] = filling_of(&p->lse, -INFINITY);
    side.results[2] = filling_of(&p->out_remainder, 0);
    side.results[3] = filling_of(&p->lse_remainder, 0);
    side.results[4] =
        p->tangents ? filling_of(&p->tangents->out, 0) : filling_of(&p->row_max, -INFINITY);
    if (p->tangents)
        side.results[5] = filling_of(&p->tangents->lse, 0);
    return side;
}

static FilledSide side_of_keys(const Problem *p) {
    FilledSide side = side_of(&p->keys, &p->dk);
    side.results[1] = filling_of(&p->dv, 0);
    return side;
}

cattn_status cattn_launch_fill(const Job *job, CUstream stream) {
    const Problem *p = &job->staged;
    bool has_keys_to_check =
        (job->launch_count > 0 || job->of_short.kernel) &&
        (is_ragged(&p->keys) || p->keys.longest || p->pages.table || p->append);
    if (!is_ragged(&p->queries) && !has_keys_to_check)
        return CATTN_OK;
    int64_t most_blocks = 2 * (int64_t)job->gpu->multiprocessors;
    int64_t checks = CEIL_DIV((int64_t)p->sequences, CHECKED_TOGETHER(p->pages));
    bool has_sorted = job->launch_count > 0 && is_sorted(&job->launches[0].choice.schedule);
    FillParams params = {.queries = side_of_queries(p),
                         .keys = side_of_keys(p),
                         .rules = p->rules,
                         .pages = p->pages,
                         .lost_token = has_keys_to_check ? job->lost_token : NULL,
                         .sequences = p->sequences,
                         .checkers = (int32_t)min64(checks, 3 * most_blocks),
                         .decoded_queries = job->decoding.most_queries,
                         .inputs_are_ready = has_sorted || (job->launch_count == 0 && p->append)};
    int64_t tokens = max64((int64_t)params.queries.batch * p->queries.tokens,
                           (int64_t)params.keys.batch * p->keys.tokens);
    int64_t blocks = params.checkers + min64(CEIL_DIV(tokens, FILL_THREADS / 32), most_blocks);
    return blocks ? cattn_launch(&cattn_helper_kernels[FILL], job->gpu, stream, blocks, &params)
                  : CATTN_OK;
}
