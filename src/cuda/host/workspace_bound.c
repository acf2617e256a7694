/* cattn_plan's workspace_bound, from what job.c can take for each of its choices. */
#include "cuda/host/job.h"

#include "cuda/host/split_kv.h"
#include "cuda/host/staging.h"
#include "cuda/host/tensor_map.h"

static int64_t partials_bound(const Kernel *kernel, const Gpu *gpu) {
    const Variant *variant = &kernel->variant;
    int64_t tiles = (int64_t)MOST_WAVES * gpu->multiprocessors * kernel->blocks;
    Arena arena = {0};
    if (has_fixed_splits(variant))
        cattn_take_fixed_partials(&arena, variant, tiles * units_of_tile(variant));
    else if (variant->part == FORWARD)
        cattn_take_partials(&arena, variant, tiles * units_of_tile(variant), 1, unit_rows(variant));
    return (int64_t)arena.used;
}

/* The most rows of fp32 sums for a gradient with so many rows, which sums over so many columns. */
static int64_t split_rows_bound(int64_t rows, int64_t group, int64_t columns) {
    int64_t by_groups = group > 1 ? min64(group * rows, MOST_SPLIT_ROWS) : 0;
    int64_t splits = min64(columns / SMALLEST_TILE, MOST_COLUMN_SPLIT_ROWS);
    return max64(by_groups,
                 min64(min64(group * rows, MOST_SPLIT_ROWS) * splits, MOST_COLUMN_SPLIT_ROWS));
}

/* What a job takes shrinks with its problem. But a smaller one may get other kernels or another
 * schedule, so this adds the most that any of those choices can take. */
size_t cattn_workspace_bound(const Job *job) {
    const Problem *p = &job->staged;
    int64_t forward_launches = job->launch_count ? job->launch_count : 2; /* for V's halves */
    int64_t launches = is_backward(p) ? MOST_LAUNCHES : forward_launches;
    int64_t aside = 0, partials = 0, dq_columns = 0;
    int64_t group = is_backward(p) ? p->heads / max32(p->kv_heads, 1) : 0;
    int64_t longest = max64(p->keys.tokens, group * (p->queries.tokens + LARGEST_TILE));
    const Kernel *all = first_of_kernels(has_functions(p));
    for (int64_t i = end_of_kernels(has_functions(p)) - all - 1; i >= 0; i--) {
        const Kernel *kernel = &all[i];
        if (kernel->family != job->family || kernel->variant.part == DECODE ||
            pass_of_part(kernel->variant.part) != pass_of(p) ||
            (int32_t)kernel->variant.dtype != working_dtype(p) || !can_run(job->gpu, kernel) ||
            !cattn_kernel_holds(kernel, p) ||
            (has_fixed_splits(&kernel->variant) && !p->invariant && !job->is_forced))
            continue;
        if (longest > longest_sum(&kernel->variant) - LARGEST_TILE)
            aside = max64(aside, kernel->blocks * aside_bytes(&kernel->variant));
        partials = max64(partials, partials_bound(kernel, job->gpu));
        if (kernel->variant.part == BACKWARD_DQKV && !p->deterministic &&
            !job->dq_sums.batch_stride)
            dq_columns = kernel->variant.dim;
    }
    int64_t key_rows = split_rows_bound(cattn_extent(&p->k).rows, group, p->queries.tokens);
    int64_t query_rows =
        is_backward(p) ? split_rows_bound(cattn_extent(&p->q).rows, 1, p->keys.tokens) : 0;

    Arena arena = {.used = job->workspace.used};
    if (may_decode(p))
        take(&arena, cattn_decoding_bound(job->decoded, job->gpu));
    for (int launch = 0; launch < launches; launch++) {
        take(&arena, queue_bytes(p));
        take(&arena, p->keys.tokens > SMALLEST_TILE ? partials : 0);
        take(&arena, job->gpu->multiprocessors * aside);
    }
    take(&arena, p->q.shape[BATCH] * p->heads * (dq_columns / PANEL_COLUMNS) * panel_bytes(p) +
                     DQ_SLACK_BYTES);
    take(&arena, query_rows * ROUND_UP(p->dim, PIECE_COLUMNS) * (int64_t)sizeof(float));
    take(&arena, key_rows * ROUND_UP(p->dim, PIECE_COLUMNS) * (int64_t)sizeof(float));
    take(&arena, key_rows * ROUND_UP(p->value_dim, PIECE_COLUMNS) * (int64_t)sizeof(float));
    if (job->family == SM90)
        take(&arena, cattn_staged_bias_bound(p));
    if (is_given(&p->dbias))
        take(&arena, (int64_t)sizeof(float[DBIAS_TILE][DBIAS_TILE]) * job->gpu->multiprocessors);
    take(&arena, cattn_captured_sums_bound(p));
    return arena.used;
}
