#include "cuda/host/attention.h"

#include "base/error.h"
#include "cuda/host/cache.h"
#include "cuda/host/features.h"
#include "cuda/host/fp8.h"
#include "cuda/host/modifier_gradients.h"
#include "cuda/host/modifiers.h"
#include "cuda/host/split_kv.h"
#include "cuda/host/tensor_map.h"

static int32_t overlap_of(const Job *job, const Launch *launch) {
    if (job->multiprocessors < job->gpu->multiprocessors)
        return STARTS_NO_OTHER;
    if (job->launch_count == 1)
        return USUAL;
    return launch == job->launches ? OPENS_PDL_CHAIN : FOLLOWS_IN_PDL_CHAIN;
}

static int32_t value_dim_of(const Launch *launch) {
    return (int32_t)launch->streamed[1]->shape[DIM];
}

static Epilogue epilogue_of(const Problem *p, const Launch *launch) {
    Epilogue epilogue = cattn_describe_epilogue(p);
    if (epilogue.out_remainder.data)
        epilogue.out_remainder.data += launch->first_column;
    return epilogue;
}

/* What all of a job's kernels are told. */
static void describe_pass(const Job *job, AttentionParams *params) {
    const Problem *p = &job->staged;
    int32_t dim = has_fp8_queries(p) ? stored_dim(&p->q) : p->dim;
    *params = (AttentionParams){.input_dims = {dim, p->value_dim}, .sign = 1};
    if (is_backward(p)) {
        params->backward =
            (BackwardParams){job->row_stats, job->dq_sums, cattn_last_factor(p), (float)p->scale};
    } else {
        cattn_split_last_factor(p, &params->sign, &params->scale, &params->scale_log2);
        params->epilogue = cattn_describe_epilogue(p);
    }
}

static void describe_launch(const Job *job, const Launch *launch, AttentionParams *params) {
    describe_pass(job, params);
    params->schedule = launch->choice.schedule;
    params->input_dims[1] = value_dim_of(launch);
    params->aside = launch->aside;
    params->overlap = overlap_of(job, launch);
    params->partials = launch->partials;
    if (launch->first_column)
        params->epilogue = epilogue_of(&job->staged, launch);
    for (int which = 0; which < OUTPUTS_OF(part_of(launch)); which++) {
        const cattn_tensor *output = &launch->outputs[which];
        params->output_dims[which] = (int32_t)output->shape[DIM];
        if (output->dtype == CATTN_F32)
            params->outputs_fp32[which] = cattn_view(output);
    }
}

static WeighParams describe_weighing(const Weighing *weighing) {
    int32_t first = weighing->first_query;
    return (WeighParams){cattn_elements(&weighing->key_totals).view,
                         cattn_elements(&weighing->rows).view,
                         {first, first + (int32_t)weighing->rows.shape[TOKEN]}};
}

static cattn_status launch_with(const Job *job, const Launch *launch, CUstream stream,
                                void *params) {
    const Choice *choice = &launch->choice;
    const Purpose purpose = {&job->staged, choice->schedule.packing.heads > 1, job->captured_sums};
    return launch_for(choice->kernel, purpose, job->gpu, stream, choice->blocks, params);
}

static cattn_status launch_sm80(const Job *job, const Launch *launch, CUstream stream) {
    Sm80Params params = {.modifiers = cattn_describe_modifiers(&job->staged),
                         .cache = cattn_describe_cache(&job->staged)};
    describe_launch(job, launch, &params.attention);
    for (int which = 0; which < 2; which++) {
        params.resident[which] = cattn_view(launch->resident[which]);
        params.streamed[which] = cattn_view(launch->streamed[which]);
    }
    for (int which = 0; which < OUTPUTS_OF(part_of(launch)); which++)
        params.outputs[which] = cattn_view(&launch->outputs[which]);
    if (job->staged.tangents) {
        params.streamed_tangents[0] = cattn_view(&job->tangents.k);
        params.streamed_tangents[1] = cattn_view(&job->tangents.v);
        params.jvp = cattn_describe_jvp(&job->staged);
    }
    if (job->staged.weighing)
        params.weigh = describe_weighing(job->staged.weighing);
    return launch_with(job, launch, stream, &params);
}

/* If a head is a whole box narrower than the kernel's, a group with no rows takes part, or a bias
 * ends in a block's first box. */
static bool may_load_empty_boxes(const Launch *launch, const Problem *p) {
    const Variant *variant = &launch->choice.kernel->variant;
    return ROUND_UP(p->dim, BOX_COLUMNS) < variant->dim ||
           ROUND_UP(value_dim_of(launch), BOX_COLUMNS) < variant->value_dim ||
           variant->part == BACKWARD_DQKV || variant->features & HAS_TMA_BIAS;
}

static cattn_status map_tensors(const Problem *p, const Launch *launch, Sm90Params *params) {
    const Variant *variant = &launch->choice.kernel->variant;
    const Packing *packing = &launch->choice.schedule.packing;
    if (may_load_empty_boxes(launch, p))
        TRY(cattn_map_blank(&p->q, tile_columns(variant), &params->blank));
    for (int which = 0; which < RESIDENTS_OF(variant->part); which++)
        TRY(cattn_map_packed(launch->resident[which], packing->tokens, packing->heads,
                             &params->resident[which]));
    int32_t streamed_rows =
        is_paged(variant) ? cattn_page_box_rows(p, variant->features) : tile_columns(variant);
    for (int which = 0; which < 2; which++)
        TRY(cattn_map_tensor(launch->streamed[which], streamed_rows, &params->streamed[which]));
    for (int which = 0; which < OUTPUTS_OF(variant->part); which++)
        if (launch->outputs[which].dtype != CATTN_F32)
            TRY(cattn_map_packed(&launch->outputs[which], packing->tokens, packing->heads,
                                 &params->outputs[which]));
    return CATTN_OK;
}

static cattn_status describe_paged_loader(const Problem *p, const Launch *launch,
                                          PagedLoader *paged) {
    paged->pages = cattn_describe_cache(p).pages;
    paged->box_rows = cattn_page_box_rows(p, launch->choice.kernel->variant.features);
    for (int which = 0; which < 2; which++) {
        paged->loose[which] = cattn_view(launch->streamed[which]);
        TRY(cattn_map_late_rows(launch->streamed[which], paged->box_rows, &paged->late[which]));
    }
    return CATTN_OK;
}

static cattn_status describe_extras(const Problem *p, const Launch *launch, Sm90Extras *extras) {
    const Variant *variant = &launch->choice.kernel->variant;
    const Packing *packing = &launch->choice.schedule.packing;
    if (variant->features & MODIFIED)
        extras->modifiers = cattn_describe_modifiers(p);
    if (variant->features & HAS_TMA_BIAS)
        TRY(cattn_map_bias(p,
                           ROWS_ARE_KEYS(variant->part) ? variant->tile_queries : packing->tokens,
                           packing->heads, &extras->bias));
    if (variant->features & (HAS_FP8_QK | HAS_FP8_CACHE))
        extras->scales = cattn_describe_scales(p);
    if (p->tangents) {
        TRY(cattn_map_tensor(&p->tangents->k, variant->tile_keys, &extras->streamed_tangents[0]));
        TRY(cattn_map_tensor(&p->tangents->v, variant->tile_keys, &extras->streamed_tangents[1]));
        extras->jvp = cattn_describe_jvp(p);
    }
    extras->fixed = launch->fixed;
    extras->fixed.out = cattn_view(&launch->outputs[0]);
    return is_paged(variant) ? describe_paged_loader(p, launch, &extras->paged) : CATTN_OK;
}

static cattn_status launch_sm90(const Job *job, const Launch *launch, CUstream stream) {
    Sm90Params params;
    memset(&params, 0, offsetof(Sm90Params, extras));
    describe_launch(job, launch, &params.attention);
    TRY(map_tensors(&job->staged, launch, &params));
    TRY(describe_extras(&job->staged, launch, params.extras));
    return launch_with(job, launch, stream, &params);
}

cattn_status cattn_launch_attention(const Job *job, const Launch *launch, CUstream stream) {
    return job->family == SM90 ? launch_sm90(job, launch, stream)
                               : launch_sm80(job, launch, stream);
}

cattn_status cattn_launch_short_sequences(const Job *job, CUstream stream) {
    AttentionParams params;
    describe_pass(job, &params);
    cattn_tensor dbias = cattn_dbias_or_sums(job);
    return cattn_launch_short(&job->staged, &job->of_short, &params, &dbias, job->gpu, stream);
}

cattn_status cattn_combine_splits(const Job *job, const Launch *launch, CUstream stream) {
    enum { WARPS = 64 }; /* of a ragged batch's slots, most are unused */
    const Variant *variant = &launch->choice.kernel->variant;
    const cattn_tensor *out = &launch->outputs[0];
    CombineParams params = {.out = cattn_elements(out),
                            .epilogue = epilogue_of(&job->staged, launch),
                            .partials = launch->partials,
                            .padded_dim = (int32_t)ROUND_UP(out->shape[DIM], PIECE_COLUMNS),
                            .slots = launch->choice.slots,
                            .partials_in_slot = 1,
                            .team = units_of_tile(variant)};
    return cattn_launch_combine(variant, params, launch->partials.rows_in_tile, WARPS, job->gpu,
                                stream);
}
