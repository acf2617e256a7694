#include "cuda/host/choose.h"

#include "base/error.h"
#include "cuda/abi/layout.h"

#include <inttypes.h>
#include <math.h>

enum { SAMPLES = 4 };

/* What the cost of a problem depends on. A ragged batch is judged by its mean sequence. */
typedef struct Load {
    int64_t lines;              /* sequences * heads */
    int32_t groups;             /* of 64 queries, in a sequence */
    int32_t keys_seen[SAMPLES]; /* by groups spread evenly over the sequence */
    bool uneven;                /* tiles differ in length */
} Load;

static int32_t typical_length(const Sequences *side, int32_t sequences) {
    return side->offsets ? CEIL_DIV(side->tokens, max32(sequences, 1)) : side->tokens;
}

static Load load_of(const Problem *p) {
    int32_t queries = max32(typical_length(&p->queries, p->sequences), 1);
    int32_t keys = typical_length(&p->keys, p->sequences);
    Load load = {.lines = (int64_t)p->sequences * p->heads,
                 .groups = CEIL_DIV(queries, GROUP_QUERIES)};
    for (int i = 0; i < SAMPLES; i++) {
        int32_t first = (2 * i + 1) * load.groups / (2 * SAMPLES) * GROUP_QUERIES;
        int32_t position = first_position(&p->rules, queries, keys) + first;
        Range seen =
            keys_of_tile(&p->rules, position, min32(queries - first, GROUP_QUERIES), keys).some;
        load.keys_seen[i] = seen.end - seen.begin;
    }
    bool masked = p->rules.left != UNBOUNDED || p->rules.right != UNBOUNDED || p->rules.chunk;
    load.uneven = masked || has_ragged_side(p);
    return load;
}

/* In nanoseconds. Large tiles are cheaper by the score, but waste more at the edges and fill the
 * chip less evenly. */
static double estimate_time(const Variant *variant, const Load *load, int multiprocessors) {
    int32_t groups_in_tile = variant->tile_queries / GROUP_QUERIES;
    int32_t tiles = CEIL_DIV(load->groups, groups_in_tile);
    double mean_blocks = 0, most_blocks = 0;
    for (int i = 0; i < SAMPLES; i++) {
        int32_t blocks = CEIL_DIV(load->keys_seen[i], variant->tile_keys);
        mean_blocks += (double)blocks / SAMPLES;
        most_blocks = fmax(most_blocks, blocks);
    }
    /* An idle group saves only about a third of its share: the others still wait for themselves. */
    double busy = (2 + (double)load->groups / (tiles * groups_in_tile)) / 3;
    double waves = (double)load->lines * tiles / multiprocessors;
    waves = load->uneven ? fmax(waves, 1) : ceil(waves);
    return waves * variant->tile_cost +
           fmax(waves * mean_blocks, most_blocks) * busy * variant->block_cost;
}

static bool holds(const Variant *variant, const Problem *p) {
    return (int32_t)variant->dtype == p->q.dtype && variant->dim >= p->dim &&
           variant->value_dim >= p->value_dim;
}

static cattn_status pick_cheapest(const Problem *p, const Load *load, const Gpu *gpu,
                                  Kernel **best) {
    double least = INFINITY;
    for (int i = 0; i < cattn_forward_kernel_count; i++) {
        const Variant *variant = &cattn_forward_kernels[i].variant;
        if (!holds(variant, p))
            continue;
        if (*best && (variant->dim != (*best)->variant.dim ||
                      variant->value_dim != (*best)->variant.value_dim))
            break;
        double time = estimate_time(variant, load, gpu->multiprocessors);
        if (time < least) {
            least = time;
            *best = &cattn_forward_kernels[i];
        }
    }
    if (*best)
        return CATTN_OK;
    if (p->q.dtype == CATTN_F32)
        return FAIL(CATTN_UNSUPPORTED, "q is fp32; on a GPU it must be bf16 or fp16");
    return FAIL(CATTN_UNSUPPORTED,
                "q has a head dimension of %d and v of %d; on a GPU both must be at most %d",
                p->dim, p->value_dim,
                cattn_forward_kernels[cattn_forward_kernel_count - 1].variant.dim);
}

static cattn_status pick_named(const Problem *p, const char *name, Kernel **named) {
    for (int i = 0; i < cattn_forward_kernel_count; i++)
        if (strcmp(cattn_forward_kernels[i].name, name) == 0)
            *named = &cattn_forward_kernels[i];
    if (!*named)
        return FAIL(CATTN_INVALID,
                    "CATTN_CUDA_KERNEL is \"%s\"; it must name a kernel that "
                    "`cattn info` lists",
                    name);
    if (!holds(&(*named)->variant, p))
        return FAIL(CATTN_UNSUPPORTED,
                    "CATTN_CUDA_KERNEL is %s, which cannot take %s with head dimensions %d and %d",
                    name, cattn_dtype_name(p->q.dtype), p->dim, p->value_dim);
    return CATTN_OK;
}

cattn_status cattn_choose(const Problem *p, const Gpu *gpu, const char *forced, Choice *choice) {
    *choice = (Choice){0};
    Load load = load_of(p);
    TRY(forced ? pick_named(p, forced, &choice->kernel)
               : pick_cheapest(p, &load, gpu, &choice->kernel));

    int64_t tile = choice->kernel->variant.tile_queries;
    choice->most_tiles = p->queries.offsets ? p->queries.tokens / tile + p->sequences
                                            : p->sequences * CEIL_DIV(p->queries.tokens, tile);
    if (p->heads && choice->most_tiles > INT32_MAX / p->heads)
        return FAIL(CATTN_UNSUPPORTED,
                    "q has %d heads of up to %" PRId64
                    " tiles; a GPU call takes 2^31 - 1 tiles in all",
                    p->heads, choice->most_tiles);

    /* Tiles of one length need no balancing, so they go head by head and share K and V best. For
     * the others a section is a third of the cache, whose two halves each keep their own copy. */
    if (load.uneven)
        choice->section_keys = gpu->cache_bytes / 3 / (2 * (p->dim + p->value_dim));
    choice->needs_agenda =
        has_ragged_side(p) || (load.uneven && choice->most_tiles * p->heads > gpu->multiprocessors);
    return CATTN_OK;
}
