#include "cuda/host/choose.h"

#include "base/error.h"
#include "cuda/abi/grid.h"
#include "cuda/host/features.h"

#include <inttypes.h>
#include <math.h>

enum { SAMPLES = 5 }; /* odd, so that they do not all fall alike against the blocks */
enum { LIKELY_LENGTH = 2048 };

/* What the cost of a part depends on. A ragged batch is classified by its mean sequence. */
typedef struct Load {
    int64_t lines;                 /* sequences * heads */
    int32_t groups;                /* of 64 rows, in a sequence */
    int32_t columns_seen[SAMPLES]; /* by groups spread evenly over the sequence */
    int32_t repeats;
    bool uneven; /* tiles differ in length */
} Load;

/* What a kernel must provide. */
typedef struct Needs {
    int32_t dtype, dim, value_dim;
    uint32_t features;
} Needs;

static Needs needs_of(const Problem *p) {
    return (Needs){working_dtype(p), p->dim, p->value_dim, cattn_features_of(p)};
}

/* All that a choice depends on. Its padding is zeroed, so that two compare by their bytes. */
typedef struct Question {
    Schedule schedule;
    Resources resources;
    Needs needs;
    int32_t part;
} Question;

static void ask(int32_t part, const Problem *p, const Resources *resources, Question *question) {
    int32_t group = p->kv_heads ? p->heads / p->kv_heads : 1;
    bool keys = ROWS_ARE_KEYS(part);
    memset(question, 0, sizeof *question);
    Schedule *schedule = &question->schedule;
    schedule->rows = keys ? p->keys : p->queries;
    schedule->columns = keys ? p->queries : p->keys;
    schedule->rules = p->rules;
    schedule->sequences = p->sequences;
    schedule->heads = keys ? p->kv_heads : p->heads;
    schedule->splits = 1;
    schedule->repeats = keys ? group : 1;
    schedule->sharers = keys ? 1 : group;
    schedule->head_by_head = !has_ragged_side(p) && !p->bias.stride[BATCH] && p->bias.stride[HEAD];
    question->resources = *resources;
    question->needs = needs_of(p);
    question->part = part;
}

/* As many packed sequences as tokens on both sides are room for a count that only the device knows,
 * and most of them are empty. */
static int32_t likely_sequences(const Schedule *schedule) {
    int32_t tokens = max32(schedule->rows.tokens, schedule->columns.tokens);
    bool is_room =
        schedule->rows.offsets && schedule->columns.offsets && schedule->sequences >= tokens;
    return is_room ? CEIL_DIV(tokens, LIKELY_LENGTH) : schedule->sequences;
}

static Load load_of(int32_t part, const Schedule *schedule, bool sparse) {
    const Visibility *rules = &schedule->rules;
    int32_t sequences = likely_sequences(schedule), rows = mean_length(&schedule->rows, sequences);
    Grid grid = grid_of(part, rules, rows, mean_length(&schedule->columns, sequences));
    bool masked = rules->left != UNBOUNDED || rules->right != UNBOUNDED || rules->chunk;
    Load load = {.lines = (int64_t)sequences * schedule->heads,
                 .groups = CEIL_DIV(rows, GROUP_ROWS),
                 .repeats = schedule->repeats,
                 .uneven = masked || sparse || schedule_is_ragged(schedule)};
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
static int32_t places_for(const Kernel *kernel, const Resources *resources) {
    bool has_all = resources->multiprocessors == resources->gpu->multiprocessors;
    return resources->multiprocessors * (has_all ? resident_blocks(resources->gpu, kernel) : 1);
}

/* In nanoseconds: all tiles shared out perfectly, the longest tile, and the likely time. */
typedef struct Estimate {
    double shared_out, longest, time;
} Estimate;

/* Large tiles are cheaper by the score, but waste more at the edges and fill the chip worse. */
static Estimate estimate(const Kernel *kernel, const Load *load, const Resources *resources) {
    const Variant *variant = &kernel->variant;
    int32_t places = places_for(kernel, resources), rows = load->groups * GROUP_ROWS;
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

/* A forward whose sums are too narrow for the widest heads takes V in two halves. Hopper's kernels
 * are compiled for one storage, where the portable ones find it when they run. */
static bool fits(const Kernel *kernel, Needs needs) {
    const Variant *variant = &kernel->variant;
    int32_t widest_value = variant->dim >= CATTN_MAX_DIM ? CATTN_MAX_DIM : variant->value_dim;
    uint32_t exact = kernel->family == SM90 ? HAS_FP8_QK | HAS_FP8_CACHE : 0;
    return (int32_t)variant->dtype == needs.dtype && variant->dim >= needs.dim &&
           widest_value >= needs.value_dim && !(needs.features & ~variant->features) &&
           !(variant->features & ~needs.features & exact);
}

/* Every kernel that takes a bias can also read it without TMA. */
static Needs without_tma_bias(Needs needs) {
    needs.features &= ~HAS_TMA_BIAS;
    return needs;
}

bool cattn_kernel_holds(const Kernel *kernel, const Problem *p) {
    return fits(kernel, without_tma_bias(needs_of(p)));
}

static Kernel *next_kernel(Kernel *from, int32_t part, Needs needs, const Resources *resources) {
    for (; from < cattn_attention_kernels + cattn_attention_kernel_count; from++)
        if (from->variant.part == part && from->family == resources->family && fits(from, needs) &&
            can_run(resources->gpu, from))
            return from;
    return NULL;
}

static Kernel *first_kernel(int32_t part, Needs needs, const Resources *resources) {
    Kernel *all = cattn_attention_kernels, *kernel = next_kernel(all, part, needs, resources);
    return kernel ? kernel : next_kernel(all, part, without_tma_bias(needs), resources);
}

bool cattn_has_kernel(int32_t part, const Problem *p, const Resources *resources) {
    return first_kernel(part, needs_of(p), resources) != NULL;
}

double cattn_cost_of_score(int32_t part, const Problem *p, const Resources *resources) {
    const Kernel *kernel = first_kernel(part, needs_of(p), resources);
    if (!kernel)
        return INFINITY;
    const Variant *variant = &kernel->variant;
    return (double)variant->block_cost / (variant->tile_queries * variant->tile_keys);
}

Family cattn_choose_family(const Problem *p, const Resources *resources) {
    if (resources->forced)
        return resources->forced->family == SM90 ? SM90 : SM80;
    Resources hopper = *resources;
    hopper.family = SM90;
    return cattn_has_kernel(is_backward(p) ? BACKWARD_DQ : FORWARD, p, &hopper) ? SM90 : SM80;
}

/* Of the kernels with the fewest features and smallest dimensions that hold the problem. */
static Kernel *cheapest_kernel(const Question *q, const Load *load) {
    Kernel *best = first_kernel(q->part, q->needs, &q->resources);
    double least = INFINITY;
    for (Kernel *kernel = best; kernel;
         kernel = next_kernel(kernel + 1, q->part, without_tma_bias(q->needs), &q->resources)) {
        if (kernel->variant.dim != best->variant.dim ||
            kernel->variant.value_dim != best->variant.value_dim ||
            kernel->variant.features != best->variant.features)
            break;
        double time = estimate(kernel, load, &q->resources).time;
        if (time < least) {
            least = time;
            best = kernel;
        }
    }
    return best;
}

/* A tile of keys that goes through a whole group of query heads may outlast all the rest of the
 * backward pass, dQ included. Then the group is split among tiles, whose sums are added later. */
static void split_groups(int32_t part, const Estimate *cost, Schedule *schedule) {
    double room = (part == BACKWARD_DQKV ? 0.7 : 1.4) * cost->shared_out;
    int64_t rows = (int64_t)(schedule->rows.offsets ? 1 : schedule->sequences) *
                   schedule->rows.tokens * schedule->heads;
    int64_t most = min64(schedule->repeats, MOST_SPLIT_ROWS / max64(rows, 1));
    int32_t splits = 1;
    for (int32_t more = 2; more <= most && cost->longest > splits * room; more++)
        splits = schedule->repeats % more ? splits : more;
    schedule->splits = splits;
    schedule->heads *= splits;
    schedule->repeats /= splits;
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
 * and V in the cache, and the launch that a tile queue costs no longer shows. */
#define LONG_RUN 300e3

#define SPARSE_SECTION 16 /* heads */

static cattn_status choose(const Question *q, Choice *choice) {
    const Resources *resources = &q->resources;
    int32_t part = q->part;
    bool is_sparse = q->needs.features & HAS_CELLS;
    Schedule *schedule = &choice->schedule;
    *schedule = q->schedule;
    Load load = load_of(part, schedule, is_sparse);
    bool forced = resources->forced && resources->forced->variant.part == part;
    choice->kernel = forced ? resources->forced : cheapest_kernel(q, &load);
    if (!choice->kernel)
        return FAIL(CATTN_UNSUPPORTED,
                    "GPU %d gives a thread block %d bytes of shared memory; cattn needs 99 KiB",
                    resources->gpu->ordinal, resources->gpu->shared_bytes);
    Estimate cost = estimate(choice->kernel, &load, resources);
    if (schedule->repeats > 1) {
        split_groups(part, &cost, schedule);
        load = load_of(part, schedule, is_sparse);
        cost = estimate(choice->kernel, &load, resources);
    }
    choice->time = part == BACKWARD_DQKV ? cost.time : cost.shared_out;

    int32_t rows = tile_rows(&choice->kernel->variant), tokens = schedule->rows.tokens;
    int64_t tiles = schedule->rows.offsets ? (int64_t)tokens / rows + schedule->sequences
                                           : (int64_t)schedule->sequences * CEIL_DIV(tokens, rows);
    if (tiles > INT32_MAX / max32(schedule->heads, 1))
        return FAIL(CATTN_UNSUPPORTED,
                    "there are %d heads of up to %" PRId64
                    " tiles; a GPU takes 2^31 - 1 tiles in all",
                    schedule->heads, tiles);
    schedule->most_tiles = (int32_t)tiles;
    tiles *= schedule->heads;

    /* Tiles of one length need no balancing, so they go head by head and share their columns best.
     * For the others a section is a third of the cache, whose two halves each keep their own copy.
     */
    int32_t column_bytes =
        (int32_t)element_bytes(q->needs.dtype) * (q->needs.dim + q->needs.value_dim) +
        (part == BACKWARD_DQKV ? 4 * q->needs.dim : 0);
    if (load.uneven)
        schedule->section_columns =
            resources->gpu->cache_bytes / 3 / column_bytes / schedule->repeats;
    /* A mask may put long tiles anywhere. With enough heads in a section, few come last. */
    if (is_sparse)
        schedule->section_columns = (int32_t)min64(
            max64(schedule->section_columns, SPARSE_SECTION * (int64_t)schedule->columns.tokens),
            INT32_MAX);
    choice->blocks = (int32_t)max64(min64(tiles, places_for(choice->kernel, resources)), 1);
    choice->needs_queue = part != FORWARD || schedule_is_ragged(schedule) ||
                          (tiles > choice->blocks && (load.uneven || cost.time > LONG_RUN));
    if (!choice->needs_queue && load.groups * GROUP_ROWS % rows)
        choice->blocks = fair_blocks(choice->blocks, tiles, CEIL_DIV(tokens, rows));
    return CATTN_OK;
}

/* A model's layers ask the same question in a row, so each thread keeps its last answer. */
cattn_status cattn_choose(int32_t part, const Problem *p, const Resources *resources,
                          Choice *choice) {
    static _Thread_local struct {
        char question[sizeof(Question)];
        Choice answer;
    } last;
    Question question;
    ask(part, p, resources, &question);
    if (memcmp(last.question, (const char *)&question, sizeof question) != 0) {
        TRY(choose(&question, choice));
        memcpy(last.question, &question, sizeof question);
        last.answer = *choice;
    }
    *choice = last.answer;
    return CATTN_OK;
}
