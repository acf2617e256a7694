#include "cuda/host/choose.h"

#include "base/error.h"
#include "cuda/abi/grid.h"
#include "cuda/host/modifiers.h"

#include <inttypes.h>
#include <math.h>

enum { SAMPLES = 5 }; /* odd, so that they do not all fall alike against the blocks */

/* What the cost of a part depends on. A ragged batch is judged by its mean sequence. */
typedef struct Load {
    int64_t lines;                 /* sequences * heads */
    int32_t groups;                /* of 64 rows, in a sequence */
    int32_t columns_seen[SAMPLES]; /* by groups spread evenly over the sequence */
    int32_t repeats;
    bool uneven; /* tiles differ in length */
} Load;

static bool shares_bias_of_head(const Problem *p) {
    return !has_ragged_side(p) && !p->bias.stride[BATCH] && p->bias.stride[HEAD];
}

static Work work_of(int32_t part, const Problem *p) {
    int32_t group = p->kv_heads ? p->heads / p->kv_heads : 1;
    bool keys = ROWS_ARE_KEYS(part);
    return (Work){.rows = keys ? p->keys : p->queries,
                  .columns = keys ? p->queries : p->keys,
                  .rules = p->rules,
                  .sequences = p->sequences,
                  .heads = keys ? p->kv_heads : p->heads,
                  .splits = 1,
                  .repeats = keys ? group : 1,
                  .sharers = keys ? 1 : group,
                  .head_by_head = shares_bias_of_head(p)};
}

static int32_t typical_length(const Sequences *side, int32_t sequences) {
    return max32(side->offsets ? CEIL_DIV(side->tokens, max32(sequences, 1)) : side->tokens, 1);
}

static Load load_of(int32_t part, const Work *work, bool sparse) {
    const Visibility *rules = &work->rules;
    int32_t rows = typical_length(&work->rows, work->sequences);
    Grid grid = grid_of(part, rules, rows, typical_length(&work->columns, work->sequences));
    bool masked = rules->left != UNBOUNDED || rules->right != UNBOUNDED || rules->chunk;
    Load load = {.lines = (int64_t)work->sequences * work->heads,
                 .groups = CEIL_DIV(rows, GROUP_ROWS),
                 .repeats = work->repeats,
                 .uneven = masked || sparse || work_is_ragged(work)};
    for (int i = 0; i < SAMPLES; i++) {
        int32_t first = (2 * i + 1) * load.groups / (2 * SAMPLES) * GROUP_ROWS;
        int32_t last = min32(first + GROUP_ROWS, rows) - 1;
        load.columns_seen[i] = visible_columns(part, rules, grid, last).end -
                               visible_columns(part, rules, grid, first).begin;
    }
    return load;
}

/* How many thread blocks run at once. The GPU deals them out evenly, so only by having no more
 * blocks than that can a call leave multiprocessors free. */
static int32_t places_for(const Kernel *kernel, const Means *means) {
    bool has_all = means->multiprocessors == means->gpu->multiprocessors;
    return means->multiprocessors * (has_all ? resident_blocks(means->gpu, kernel) : 1);
}

/* In nanoseconds: all tiles shared out perfectly, the longest tile, and the likely time. */
typedef struct Estimate {
    double shared_out, longest, time;
} Estimate;

/* Large tiles are cheaper by the score, but waste more at the edges and fill the chip worse. */
static Estimate estimate(const Kernel *kernel, const Load *load, const Means *means) {
    const Variant *variant = &kernel->variant;
    int32_t places = places_for(kernel, means), rows = load->groups * GROUP_ROWS;
    int32_t tiles = CEIL_DIV(rows, tile_rows(variant)), all_blocks = 0, most_blocks = 0;
    for (int i = 0; i < SAMPLES; i++) {
        int32_t blocks = CEIL_DIV(load->columns_seen[i], tile_columns(variant));
        all_blocks += blocks;
        most_blocks = max32(most_blocks, blocks);
    }
    /* An idle group saves only about a third of its share: the others still wait for themselves. */
    double busy = (2 + (double)rows / tiles / tile_rows(variant)) / 3;
    double block = busy * variant->block_cost * load->repeats;
    double mean = variant->tile_cost + block * all_blocks / SAMPLES;
    int64_t all_tiles = load->lines * tiles, waves = CEIL_DIV(all_tiles, places);
    double shared_out = mean * (double)all_tiles / places;
    double longest = variant->tile_cost + block * most_blocks;
    double time = shared_out > longest ? shared_out : longest;
    return (Estimate){shared_out, longest, load->uneven ? time : mean * (double)waves};
}

/* A forward whose sums are too narrow for the widest heads takes V in two halves. */
static bool fits(const Variant *variant, const Problem *p, uint32_t features) {
    int32_t widest_value = variant->dim == CATTN_MAX_DIM ? CATTN_MAX_DIM : variant->value_dim;
    return (int32_t)variant->dtype == working_dtype(p) && variant->dim >= p->dim &&
           widest_value >= p->value_dim && !(features & ~variant->features) &&
           !(variant->features & ~features & HAS_FP8);
}

bool cattn_kernel_holds(const Kernel *kernel, const Problem *p) {
    return fits(&kernel->variant, p, cattn_features_of(p) & ~HAS_MAPPED_BIAS);
}

/* A kernel with features also serves a problem with none, where there is no plain one. */
static Kernel *next_kernel(Kernel *from, int32_t part, uint32_t features, const Problem *p,
                           const Means *means) {
    for (; from < cattn_attention_kernels + cattn_attention_kernel_count; from++) {
        const Variant *variant = &from->variant;
        if (variant->part == part && from->family == means->family && fits(variant, p, features) &&
            can_run(means->gpu, from))
            return from;
    }
    return NULL;
}

/* Every kernel that takes a bias can also read it without the copy engine. */
static Kernel *first_kernel(int32_t part, const Problem *p, const Means *means) {
    uint32_t features = cattn_features_of(p);
    Kernel *all = cattn_attention_kernels, *kernel = next_kernel(all, part, features, p, means);
    return kernel ? kernel : next_kernel(all, part, features & ~HAS_MAPPED_BIAS, p, means);
}

bool cattn_has_kernel(int32_t part, const Problem *p, const Means *means) {
    return first_kernel(part, p, means) != NULL;
}

double cattn_cost_of_score(int32_t part, const Problem *p, const Means *means) {
    const Kernel *kernel = first_kernel(part, p, means);
    if (!kernel)
        return INFINITY;
    const Variant *variant = &kernel->variant;
    return (double)variant->block_cost / (variant->tile_queries * variant->tile_keys);
}

Family cattn_choose_family(const Problem *p, const Means *means) {
    if (means->forced)
        return means->forced->family == SM90 ? SM90 : SM80;
    Means hopper = *means;
    hopper.family = SM90;
    return cattn_has_kernel(is_backward(p) ? BACKWARD_DQ : FORWARD, p, &hopper) ? SM90 : SM80;
}

/* Of the kernels with the fewest features and smallest dimensions that hold the problem. */
static Kernel *cheapest_kernel(int32_t part, const Problem *p, const Load *load,
                               const Means *means) {
    Kernel *best = first_kernel(part, p, means);
    double least = INFINITY;
    for (Kernel *kernel = best; kernel;
         kernel = next_kernel(kernel + 1, part, best->variant.features, p, means)) {
        if (kernel->variant.dim != best->variant.dim ||
            kernel->variant.value_dim != best->variant.value_dim ||
            kernel->variant.features != best->variant.features)
            break;
        double time = estimate(kernel, load, means).time;
        if (time < least) {
            least = time;
            best = kernel;
        }
    }
    return best;
}

/* A tile of keys that goes through a whole group of query heads may outlast all the rest of the
 * backward pass, dQ included. Then the group is split among tiles, whose sums are added later. */
static void split_groups(int32_t part, const Estimate *cost, Work *work) {
    double room = (part == BACKWARD_DQKV ? 0.7 : 1.4) * cost->shared_out;
    int64_t rows =
        (int64_t)(work->rows.offsets ? 1 : work->sequences) * work->rows.tokens * work->heads;
    int64_t most = min64(work->repeats, MOST_SPLIT_ROWS / max64(rows, 1));
    int32_t splits = 1;
    for (int32_t more = 2; more <= most && cost->longest > splits * room; more++)
        splits = work->repeats % more ? splits : more;
    work->splits = splits;
    work->heads *= splits;
    work->repeats /= splits;
}

static bool are_coprime(int32_t a, int32_t b) {
    while (b) {
        int32_t rest = a % b;
        a = b;
        b = rest;
    }
    return a == 1;
}

/* In a fixed order, block b takes tiles b, b + blocks, and so on. If a head's first tile is the
 * lighter one, a count of blocks that is coprime to its tiles gives each block a fair share of
 * those. */
static int32_t fair_blocks(int32_t blocks, int64_t all_tiles, int32_t tiles_of_head) {
    int32_t fair = blocks;
    while (fair > 1 && !are_coprime(fair, tiles_of_head))
        fair--;
    return CEIL_DIV(all_tiles, fair) == CEIL_DIV(all_tiles, blocks) ? fair : blocks;
}

/* Over this many nanoseconds, blocks in a fixed order drift so far apart that they stop sharing K
 * and V in the cache, and the launch that an agenda costs no longer shows. */
#define LONG_RUN 300e3

#define SPARSE_SECTION 16 /* heads */

static cattn_status choose(int32_t part, const Problem *p, const Means *means, Choice *choice) {
    Work *work = &choice->work;
    *work = work_of(part, p);
    Load load = load_of(part, work, has_cells(p));
    bool forced = means->forced && means->forced->variant.part == part;
    choice->kernel = forced ? means->forced : cheapest_kernel(part, p, &load, means);
    if (!choice->kernel)
        return FAIL(CATTN_UNSUPPORTED,
                    "GPU %d gives a thread block %d bytes of shared memory; cattn needs 99 KiB",
                    means->gpu->ordinal, means->gpu->shared_bytes);
    Estimate cost = estimate(choice->kernel, &load, means);
    if (work->repeats > 1) {
        split_groups(part, &cost, work);
        load = load_of(part, work, has_cells(p));
        cost = estimate(choice->kernel, &load, means);
    }
    choice->time = part == BACKWARD_DQKV ? cost.time : cost.shared_out;

    int32_t rows = tile_rows(&choice->kernel->variant), tokens = work->rows.tokens;
    int64_t tiles = work->rows.offsets ? (int64_t)tokens / rows + p->sequences
                                       : (int64_t)p->sequences * CEIL_DIV(tokens, rows);
    if (tiles > INT32_MAX / max32(work->heads, 1))
        return FAIL(CATTN_UNSUPPORTED,
                    "there are %d heads of up to %" PRId64
                    " tiles; a GPU takes 2^31 - 1 tiles in all",
                    work->heads, tiles);
    work->most_tiles = (int32_t)tiles;
    tiles *= work->heads;

    /* Tiles of one length need no balancing, so they go head by head and share their columns best.
     * For the others a section is a third of the cache, whose two halves each keep their own copy.
     */
    int32_t column_bytes = (int32_t)element_bytes(working_dtype(p)) * (p->dim + p->value_dim) +
                           (part == BACKWARD_DQKV ? 4 * p->dim : 0);
    if (load.uneven)
        work->section_columns = means->gpu->cache_bytes / 3 / column_bytes / work->repeats;
    /* A mask may put long tiles anywhere. With enough heads in a section, few come last. */
    if (has_cells(p))
        work->section_columns = (int32_t)min64(
            max64(work->section_columns, SPARSE_SECTION * (int64_t)work->columns.tokens),
            INT32_MAX);
    choice->blocks = (int32_t)max64(min64(tiles, places_for(choice->kernel, means)), 1);
    choice->needs_agenda = part != FORWARD || has_ragged_side(p) ||
                           (tiles > choice->blocks && (load.uneven || cost.time > LONG_RUN));
    if (!choice->needs_agenda && load.groups * GROUP_ROWS % rows)
        choice->blocks = fair_blocks(choice->blocks, tiles, CEIL_DIV(tokens, rows));
    return CATTN_OK;
}

/* A model's layers ask the same question in a row, so each thread keeps its last answer. */
cattn_status cattn_choose(int32_t part, const Problem *p, const Means *means, Choice *choice) {
    const Visibility *rules = &p->rules;
    const int64_t question[] = {part,
                                working_dtype(p),
                                p->dim,
                                p->value_dim,
                                p->sequences,
                                p->heads,
                                p->kv_heads,
                                p->queries.tokens,
                                (intptr_t)p->queries.offsets,
                                (intptr_t)p->queries.lengths,
                                p->keys.tokens,
                                (intptr_t)p->keys.offsets,
                                (intptr_t)p->keys.lengths,
                                p->queries.longest,
                                (intptr_t)p->queries.starts,
                                (intptr_t)p->keys.starts,
                                p->keys.longest,
                                cattn_features_of(p),
                                shares_bias_of_head(p),
                                rules->left,
                                rules->right,
                                rules->chunk,
                                rules->position,
                                rules->has_position,
                                means->multiprocessors,
                                (intptr_t)means->gpu,
                                means->family,
                                (intptr_t)means->forced};
    static _Thread_local struct {
        char question[sizeof question];
        Choice answer;
    } last;
    if (memcmp(last.question, question, sizeof question) != 0) {
        TRY(choose(part, p, means, choice));
        memcpy(last.question, question, sizeof question);
        last.answer = *choice;
    }
    *choice = last.answer;
    return CATTN_OK;
}
