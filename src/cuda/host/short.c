#include "cuda/host/short.h"

#include "cuda/host/launch.h"
#include "cuda/host/modifiers.h"
#include "cuda/host/tensor_map.h"

/* These kernels read whole pieces, and count their tasks in 31 bits. */
bool cattn_can_take_short(const Kernel *kernel, const Problem *p) {
    return !p->has_cache && (p->dim | p->value_dim) % PIECE_COLUMNS == 0 &&
           (int64_t)p->sequences * p->heads <= INT32_MAX && cattn_kernel_holds(kernel, p);
}

static Kernel *find_kernel(const Problem *p, const Gpu *gpu) {
    if (p->tangents || p->weighing)
        return NULL;
    int32_t part = is_backward(p) ? SHORT_BACKWARD : SHORT_FORWARD;
    for (int i = 0; i < cattn_attention_kernel_count; i++) {
        Kernel *kernel = &cattn_attention_kernels[i];
        if (kernel->variant.part == part && can_run(gpu, kernel) && cattn_can_take_short(kernel, p))
            return kernel;
    }
    return NULL;
}

/* The mean sequence decides. The backward kernel takes a GQA group's heads one after another, so it
 * needs enough of them to fill the chip. Neither spares a multiprocessor. */
static bool pays(const Problem *p, const Resources *resources) {
    int32_t sequences = cattn_likely_sequences(&p->queries, &p->keys, p->sequences);
    return mean_length(&p->queries, sequences) <= LONGEST_SHORT &&
           mean_length(&p->keys, sequences) <= LONGEST_SHORT && p->sequences && p->heads &&
           resources->multiprocessors == resources->gpu->multiprocessors &&
           (!is_backward(p) || p->heads <= 4 * (int64_t)p->kv_heads ||
            (int64_t)p->sequences * p->kv_heads >= resources->multiprocessors);
}

/* A warp keeps sums for its own scores in one head, and a soft cap's derivative would be in them.
 */
static bool can_find_dbias(const Problem *p) {
    const int64_t *shape = p->dbias.shape;
    return !is_empty(&p->dbias) && !p->queries.offsets && !p->keys.offsets &&
           !(cattn_modifier_features(p) & HAS_SOFTCAP) && shape[TOKEN] == p->queries.tokens &&
           shape[DIM] == p->keys.tokens && shape[HEAD] == p->heads && p->heads == p->kv_heads;
}

ShortLaunch cattn_arrange_short(const Problem *p, const Resources *resources) {
    Kernel *forced = resources->forced;
    ShortLaunch s = {.kernel = forced ? (IS_FOR_SHORT(forced->variant.part) ? forced : NULL)
                               : pays(p, resources) ? find_kernel(p, resources->gpu)
                                                    : NULL};
    if (!s.kernel)
        return s;
    s.takes_all = max32(p->queries.tokens, p->keys.tokens) <= LONGEST_SHORT;
    s.team = s.takes_all ? team_for(p->queries.tokens, p->keys.tokens) : 0;
    s.heads = is_backward(p) ? p->kv_heads : p->heads;
    s.heads_in_task = SHORT_WARPS / max32(s.team, 1);
    int32_t tasks = CEIL_DIV(s.heads, s.heads_in_task);
    int32_t places = resources->multiprocessors * resident_blocks(resources->gpu, s.kernel);
    s.blocks = min32(p->sequences * tasks, places);
    if (s.takes_all && can_find_dbias(p)) {
        bool is_summed = p->dbias.shape[BATCH] < p->sequences;
        s.dbias_splits = is_summed ? max32(s.blocks / tasks, 1) : 1;
        s.blocks = is_summed ? s.dbias_splits * tasks : s.blocks;
    }
    return s;
}

cattn_status cattn_launch_short(const Problem *p, const ShortLaunch *launch,
                                const AttentionParams *attention, const cattn_tensor *dbias,
                                const Gpu *gpu, CUstream stream) {
    ShortParams params = {
        .inputs = {cattn_view(&p->q), cattn_view(&p->k), cattn_view(&p->v), cattn_view(&p->dout)},
        .outputs = {cattn_elements(is_backward(p) ? &p->dq : &p->out), cattn_elements(&p->dk),
                    cattn_elements(&p->dv)},
        .modifiers = cattn_describe_modifiers(p),
        .block_kind = cattn_unknown_block_kind(p),
        .team = launch->team,
        .heads_in_task = launch->heads_in_task,
        .tasks_of_sequence = CEIL_DIV(launch->heads, launch->heads_in_task),
        .is_ragged = has_ragged_side(p),
        .sums_dbias = p->dbias.shape[BATCH] < p->sequences};
    if (launch->dbias_splits)
        params.dbias = cattn_elements(dbias);
    params.attention = *attention;
    params.attention.schedule = (Schedule){.rows = p->queries,
                                           .columns = p->keys,
                                           .rules = p->rules,
                                           .sequences = p->sequences,
                                           .heads = launch->heads,
                                           .sharers = p->heads / max32(p->kv_heads, 1)};
    return launch->blocks ? cattn_launch(launch->kernel, gpu, stream, launch->blocks, &params)
                          : CATTN_OK;
}
