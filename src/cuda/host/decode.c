#include "cuda/host/decode.h"

#include "base/error.h"
#include "cuda/host/cache.h"
#include "cuda/host/features.h"
#include "cuda/host/functions.h"
#include "cuda/host/modifiers.h"
#include "cuda/host/split_kv.h"
#include "cuda/host/tensor_map.h"

#include <math.h>

#define MOST_QUERIES 32
#define SMALL_CACHE_BYTES 300e6 /* times the square of how often they are read */
#define SMALL_MASKED_CACHE_BYTES 48e6
#define FEW_MASKED_KEYS 2048
#define MOST_LEEWAY 4
#define LEAST_KEYS 512 /* outside a cache */

#define LARGEST_TEAM 16

#define NARROW_ROWS 16 /* of the portable kernels' tile */

static int32_t group_of(const Problem *p) {
    return max32(p->heads / max32(p->kv_heads, 1), 1);
}

static bool is_view_of(const cattn_tensor *v, const cattn_tensor *k) {
    return v->data == k->data && v->shape[DIM] <= k->shape[DIM] &&
           memcmp(v->stride, k->stride, sizeof v->stride) == 0;
}

/* Hopper's kernel loads nothing but the keys. Outside a cache it is not used, since a view of k and
 * a copy of that must give the same bits. */
bool cattn_can_decode(const Kernel *kernel, const Problem *p) {
    bool is_latent = p->has_cache && p->dim > CATTN_MAX_DIM && is_view_of(&p->v, &p->k);
    if (kernel->family == SM90 && !is_latent)
        return false;
    return !p->dropout.threshold && cattn_kernel_holds(kernel, p);
}

static Kernel *find_kernel(const Problem *p, const Gpu *gpu, bool may_be_wide) {
    const Kernel *end = end_of_kernels(has_functions(p));
    for (Kernel *kernel = first_of_kernels(has_functions(p)); kernel < end; kernel++) {
        if (kernel->variant.part == DECODE &&
            (may_be_wide || kernel->variant.tile_queries == NARROW_ROWS) && can_run(gpu, kernel) &&
            cattn_can_decode(kernel, p))
            return kernel;
    }
    return NULL;
}

static int32_t places_of(const Kernel *kernel, const Gpu *gpu) {
    return gpu->multiprocessors * resident_blocks(gpu, kernel);
}

static void take_room(const Problem *p, int32_t heads, int32_t rows, Arena *arena, Decoding *d) {
    const Variant *variant = &d->kernel->variant;
    CombineParams *outputs = &d->outputs;
    int64_t blocks = outputs->slots, float_bytes = sizeof(float);
    outputs->padded_dim = ROUND_UP(p->value_dim, PIECE_COLUMNS);
    outputs->partials_in_slot = 2;
    outputs->partials = cattn_take_partials(arena, variant, 2 * blocks, heads, rows);
    if (p->keys.tokens > LONGEST_SUM(element_bytes(p->q.dtype)))
        d->aside = take(arena, blocks * float_bytes *
                                   ASIDE_FLOATS(variant->tile_queries, variant->value_dim));
}

/* Half of the single warps keep Hopper's memory busy, unless they must dequantise FP8, look up
 * pages or start many tiles. They leave fewer partials to combine, and room for the next call to
 * start. */
static int32_t count_places(const Problem *p, const Gpu *gpu, const Kernel *kernel, double tiles) {
    int32_t all = places_of(kernel, gpu);
    bool only_reads = p->k.dtype == p->q.dtype && p->keys.tokens <= p->k.shape[TOKEN];
    return gpu->has_hopper_kernels && kernel->threads == 32 && only_reads && 2 * tiles <= all
               ? all / 2
               : all;
}

/* A team reads the same tokens at about the same time, so those of its members that have the same
 * KV head find it in the L2 cache. */
static void form_teams(const Problem *p, const Gpu *gpu, Decoding *d) {
    int64_t tiles_of_token = (int64_t)p->kv_heads * d->tiles_of_group;
    int32_t places = count_places(p, gpu, d->kernel, (double)tiles_of_token * p->sequences);
    int32_t team = min32(LARGEST_TEAM, places);
    while (tiles_of_token % team)
        team--;
    const Variant *variant = &d->kernel->variant;
    int32_t longest = COST_OF_TILE(variant->tile_queries, variant->tile_keys) +
                      CEIL_DIV(p->keys.tokens, variant->tile_keys);
    // NOLINTBEGIN(bugprone-integer-division): these count whole teams
    double most_shares =
        (double)p->q.shape[BATCH] * p->queries.tokens * (double)(tiles_of_token / team) * longest;
    d->outputs.team = team;
    d->outputs.slots =
        team * (most_shares < places / team ? max32((int32_t)most_shares, 1) : places / team);
    // NOLINTEND(bugprone-integer-division)
}

/* A sequence is decoded if that takes no more tiles than a forward kernel would, each of which
 * reads the keys again. The portable forward kernel is slower at that, so its tiles count twice.
 * And a forward kernel starts some microseconds later, in which a small cache is read a few times.
 * A decode kernel skips no blocks that a mask hides, which only a small cache or short rows can
 * afford.
 */
static int32_t most_decoded_queries(const Problem *p, const Resources *resources, int32_t rows) {
    int32_t group = group_of(p), packed = clamp32(group, 1, GROUP_ROWS);
    uint32_t features = cattn_features_of(p);
    while (packed > 1 && !cattn_may_pack(packed, group, features))
        packed--;
    double bytes = (double)p->sequences * mean_length(&p->keys, p->sequences) * p->kv_heads *
                   (p->dim + p->value_dim) * (double)element_bytes(p->k.dtype);
    if (skips_blocks(p) && resources->family == SM90 && bytes > SMALL_MASKED_CACHE_BYTES &&
        mean_length(&p->keys, p->sequences) > FEW_MASKED_KEYS)
        return 0;
    double leeway =
        fmax(resources->family == SM90 ? 1 : 2, sqrt(SMALL_CACHE_BYTES / fmax(bytes, 1)));
    int64_t tiles = (int64_t)fmin(leeway, MOST_LEEWAY) * (group / packed);
    return (int32_t)min64(tiles / CEIL_DIV(group, rows) * (rows / min32(group, rows)),
                          MOST_QUERIES);
}

/* Whether it pays to launch a decode kernel for the sequences with so few queries. Where there may
 * be longer ones, Hopper's forward kernel is launched anyway, and serves a mixed batch better
 * alone. Outside a cache there must be work enough to pay for the combine's launch. A decode kernel
 * reads whole pieces and spares no multiprocessor. */
static bool pays(const Problem *p, const Resources *resources, int32_t most_queries) {
    int32_t mean = mean_length(&p->queries, p->sequences);
    bool is_portable = resources->family != SM90;
    bool has_few = p->queries.tokens <= most_queries || mean <= (is_portable ? most_queries : 1);
    if (p->has_cache)
        return has_few || (is_portable && is_ragged(&p->queries));
    bool has_many_tiles = p->queries.tokens <= most_queries &&
                          (int64_t)p->sequences * p->kv_heads > resources->multiprocessors;
    return has_few && (has_many_tiles || mean_length(&p->keys, p->sequences) >= LEAST_KEYS) &&
           (p->dim | p->value_dim) % PIECE_COLUMNS == 0 &&
           resources->multiprocessors == resources->gpu->multiprocessors;
}

/* A row is invariant only if it always meets the same kernel. That is the forward one, but above
 * 512 columns the forward kernels for 16 bits take neither a cache nor the invariant mode. */
cattn_status cattn_arrange_decoding(const Problem *p, const Resources *resources, Arena *arena,
                                    Decoding *d) {
    bool is_forced = resources->forced && resources->forced->variant.part == DECODE;
    bool takes_all = is_forced || (!resources->forced && p->dim > CATTN_MAX_DIM &&
                                   (p->has_cache || p->invariant));
    if (!takes_all && (resources->forced || p->invariant || !pays(p, resources, MOST_QUERIES)))
        return CATTN_OK;
    int32_t group = group_of(p);
    bool has_many_rows = (int64_t)group * p->queries.tokens >
                         NARROW_ROWS * (int64_t)(p->queries.offsets ? p->sequences : 1);
    Kernel *kernel = is_forced ? resources->forced : find_kernel(p, resources->gpu, has_many_rows);
    if (!kernel)
        return CATTN_OK;
    int32_t rows = kernel->variant.tile_queries, heads = min32(group, rows), tokens = rows / heads;
    int32_t most_queries = takes_all ? INT32_MAX : most_decoded_queries(p, resources, rows);
    if (!takes_all && !(most_queries && pays(p, resources, most_queries)))
        return CATTN_OK;

    *d = (Decoding){.kernel = kernel,
                    .most_queries = most_queries,
                    .tokens_in_tile = tokens,
                    .tiles_of_group = CEIL_DIV(group, rows)};
    if ((double)p->kv_heads * d->tiles_of_group * min32(p->queries.tokens, most_queries) >
        INT32_MAX)
        return FAIL(CATTN_UNSUPPORTED,
                    "there are %d heads of %d queries; a GPU takes 2^31 - 1 tiles for a sequence",
                    p->heads, p->queries.tokens);
    form_teams(p, resources->gpu, d);
    take_room(p, heads, kernel->family == SM90 ? rows : heads * min32(tokens, p->queries.tokens),
              arena, d);
    return CATTN_OK;
}

int64_t cattn_decoding_bound(const Problem *p, const Gpu *gpu) {
    Decoding d = {.kernel = find_kernel(p, gpu, true)}; /* the widest takes the most */
    Arena arena = {0};
    if (d.kernel) {
        d.outputs.slots = places_of(d.kernel, gpu);
        take_room(p, 1, d.kernel->variant.tile_queries, &arena, &d);
    }
    return (int64_t)arena.used;
}

static cattn_status launch_sm90(const Problem *p, const Decoding *d, const DecodeParams *common,
                                const Gpu *gpu, CUstream stream) {
    Sm90DecodeParams params = {.common = *common};
    TRY(cattn_map_tensor(&p->k, common->box_rows, &params.maps.keys));
    TRY(cattn_map_late_rows(&p->k, common->box_rows, &params.maps.late_keys));
    return cattn_launch(d->kernel, gpu, stream, d->outputs.slots, &params);
}

/* Beside the portable kernel, a multiprocessor has registers for 8 warps that combine. More would
 * keep the next call from starting early. Hopper's kernel leaves none, and has more to combine. */
static cattn_status launch_combine(const Problem *p, const Decoding *d,
                                   const CombineParams *outputs, const Gpu *gpu, CUstream stream) {
    int32_t rows = outputs->partials.heads_in_tile * min32(d->tokens_in_tile, p->queries.tokens);
    return cattn_launch_combine(&d->kernel->variant, *outputs, rows,
                                d->kernel->family == SM90 ? 32 : 8, gpu, stream);
}

cattn_status cattn_launch_decoding(const Problem *p, const Decoding *d, const bool *lost_token,
                                   const Gpu *gpu, CUstream stream) {
    DecodeParams params = {.q = cattn_view(&p->q),
                           .streamed = {cattn_view(&p->k), cattn_view(&p->v)},
                           .outputs = d->outputs,
                           .queries = p->queries,
                           .keys = p->keys,
                           .rules = p->rules,
                           .cache = cattn_describe_cache(p),
                           .modifiers = cattn_describe_modifiers(p),
                           .aside = d->aside,
                           .sequences = p->sequences,
                           .input_dims = {p->dim, p->value_dim},
                           .most_queries = d->most_queries,
                           .group = group_of(p),
                           .tokens_in_tile = d->tokens_in_tile,
                           .tiles_of_group = d->tiles_of_group,
                           .teams_of_token = p->kv_heads * d->tiles_of_group / d->outputs.team,
                           .block_kind = cattn_unknown_block_kind(p),
                           .box_rows = cattn_page_box_rows(p, d->kernel->variant.features),
                           .v_is_k = is_view_of(&p->v, &p->k) && !p->pages.has_scale_blocks};
    params.cache.lost_token = lost_token;
    params.outputs.out = cattn_elements(&p->out);
    params.outputs.epilogue = cattn_describe_epilogue(p);
    cattn_split_last_factor(p, &params.sign, &params.scale, &params.scale_log2);
    TRY(d->kernel->family == SM90 ? launch_sm90(p, d, &params, gpu, stream)
                                  : launch_for(d->kernel, (Purpose){p, true, NULL}, gpu, stream,
                                               d->outputs.slots, &params));
    if (p->invariant) /* then nothing was split */
        return CATTN_OK;
    return launch_combine(p, d, &params.outputs, gpu, stream);
}
