#include "cuda/host/parts.h"

#include "base/error.h"
#include "cuda/host/cache.h"
#include "cuda/host/fp8.h"
#include "cuda/host/launch.h"
#include "cuda/host/modifiers.h"
#include "cuda/host/tensor_map.h"

static int32_t overlap_of(const Job *job, const Part *part) {
    if (job->multiprocessors < job->gpu->multiprocessors)
        return STARTS_NO_OTHER;
    if (job->part_count == 1)
        return USUAL;
    return part == job->parts ? OPENS_RELAY : FOLLOWS_IN_RELAY;
}

static int32_t value_dim_of(const Part *part) {
    return (int32_t)part->streamed[1]->shape[DIM];
}

static void describe_part(const Job *job, const Part *part, AttentionParams *params) {
    const Problem *p = &job->staged;
    *params = (AttentionParams){.work = part->choice.work,
                                .lse = cattn_view(&p->lse),
                                .prepared = job->prepared,
                                .input_dims = {stored_dim(&p->q), value_dim_of(part)},
                                .dq_sums = job->dq_sums,
                                .aside = part->aside,
                                .overlap = overlap_of(job, part),
                                .sinks = cattn_numbers(&p->sinks)};
    cattn_split_last_factor(p, &params->sign, &params->scale, &params->scale_log2);
    for (int which = 0; which < OUTPUTS_OF(kind_of(part)); which++) {
        const cattn_tensor *output = &part->outputs[which];
        params->output_dims[which] = (int32_t)output->shape[DIM];
        if (output->dtype == CATTN_F32)
            params->outputs_fp32[which] = cattn_view(output);
    }
}

static cattn_status launch_sm80(const Job *job, const Part *part, CUstream stream) {
    Sm80Params params = {.modifiers = cattn_describe_modifiers(&job->staged),
                         .cache = cattn_describe_cache(&job->staged)};
    describe_part(job, part, &params.attention);
    for (int which = 0; which < 2; which++) {
        params.resident[which] = cattn_view(part->resident[which]);
        params.streamed[which] = cattn_view(part->streamed[which]);
    }
    for (int which = 0; which < OUTPUTS_OF(kind_of(part)); which++)
        params.outputs[which] = cattn_view(&part->outputs[which]);
    return cattn_launch(part->choice.kernel, job->gpu, stream, part->choice.blocks, &params);
}

/* If a head is a whole box narrower than the kernel's, a group with no rows takes part, or a bias
 * ends in a block's first box; or if blocks come in slabs. */
static bool may_load_empty_boxes(const Part *part, const Problem *p) {
    const Variant *variant = &part->choice.kernel->variant;
    return ROUND_UP(p->dim, BOX_COLUMNS) < variant->dim ||
           ROUND_UP(value_dim_of(part), BOX_COLUMNS) < variant->value_dim ||
           variant->part == BACKWARD_DQKV || variant->features == BIASED || is_paged(variant);
}

static cattn_status map_tensors(const Problem *p, const Part *part, Sm90Params *params) {
    const Variant *variant = &part->choice.kernel->variant;
    if (may_load_empty_boxes(part, p))
        TRY(cattn_map_blank(&p->q, &params->blank));
    for (int which = 0; which < RESIDENTS_OF(variant->part); which++)
        TRY(cattn_map_tensor(part->resident[which], GROUP_ROWS, &params->resident[which]));
    int32_t streamed_rows = is_paged(variant) ? cattn_slab_rows(p) : tile_columns(variant);
    for (int which = 0; which < 2; which++)
        TRY(cattn_map_tensor(part->streamed[which], streamed_rows, &params->streamed[which]));
    for (int which = 0; which < OUTPUTS_OF(variant->part); which++)
        if (part->outputs[which].dtype != CATTN_F32)
            TRY(cattn_map_tensor(&part->outputs[which], GROUP_ROWS, &params->outputs[which]));
    return CATTN_OK;
}

static cattn_status launch_sm90(const Job *job, const Part *part, CUstream stream) {
    const Problem *p = &job->staged;
    Kernel *kernel = part->choice.kernel;
    union {
        Sm90Params plain;
        Sm90PagedParams paged;
        Sm90Fp8Params fp8;
        Sm90ModifiedParams modified;
    } params;
    memset(&params.plain, 0, sizeof params.plain);
    describe_part(job, part, &params.plain.attention);
    TRY(map_tensors(p, part, &params.plain));
    if (has_fp8_queries(p))
        cattn_describe_scales(p, &params.fp8);
    if (is_paged(&kernel->variant)) {
        params.paged.pages = cattn_describe_cache(p).pages;
        params.paged.slab_rows = cattn_slab_rows(p);
        params.plain.attention.input_dims[1] = stored_dim(&p->v);
        for (int which = 0; which < 2; which++)
            TRY(cattn_map_late_rows(part->streamed[which], params.paged.slab_rows,
                                    &params.paged.late[which]));
    } else if (APART_FROM_FP8(kernel->variant.features) != PLAIN) {
        params.modified.modifiers = cattn_describe_modifiers(p);
    }
    if (kernel->variant.features == BIASED)
        TRY(cattn_map_bias(p,
                           ROWS_ARE_KEYS(kind_of(part)) ? kernel->variant.tile_queries : GROUP_ROWS,
                           &params.modified.bias));
    return cattn_launch(kernel, job->gpu, stream, part->choice.blocks, &params);
}

cattn_status cattn_launch_part(const Job *job, const Part *part, CUstream stream) {
    return job->family == SM90 ? launch_sm90(job, part, stream) : launch_sm80(job, part, stream);
}
