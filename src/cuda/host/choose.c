#include "cuda/host/choose.h"

#include "base/error.h"
#include "cuda/abi/grid.h"
#include "cuda/host/features.h"
#include "cuda/host/modifiers.h"

#include <inttypes.h>
#include <math.h>

/* What a kernel must provide. */
typedef struct Needs {
    int32_t dtype, dim, value_dim;
    uint32_t features;
} Needs;

/* A bias gets the same kernel whether or not its rows are aligned, so strides change no bit. */
static Needs needs_of(const Problem *p) {
    return (Needs){working_dtype(p), p->dim, p->weighing ? 0 : p->value_dim,
                   cattn_features_of(p) | cattn_tma_bias_feature(p)};
}

/* All that a choice depends on. Its padding is zeroed, so that two compare by their bytes. */
typedef struct Question {
    Schedule schedule;
    Resources resources;
    Needs needs;
    int32_t part;
    bool has_cells_by_head;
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
    schedule->group_splits = schedule->column_splits = 1;
    schedule->repeats = keys ? group : 1;
    schedule->sharers = keys ? 1 : group;
    schedule->head_by_head = !has_ragged_side(p) && !p->bias.stride[BATCH] && p->bias.stride[HEAD];
    question->resources.gpu = resources->gpu;
    question->resources.multiprocessors = resources->multiprocessors;
    question->resources.family = resources->family;
    question->resources.forced = resources->forced;
    question->resources.shares_batch = resources->shares_batch;
    question->needs = needs_of(p);
    question->part = part;
    question->has_cells_by_head = p->mask.shape[HEAD] > 1 || p->bias.shape[HEAD] > 1 ||
                                  p->block_mask.shape[HEAD] > 1 ||
                                  (p->mask_mod && dependence_of(p->mask_mod) & ON_HEAD);
}

/* How many thread blocks run at once. The GPU deals them out evenly, so only by having no more
 * blocks than that can a call leave multiprocessors free. */
static int32_t places_for(const Kernel *kernel, const Resources *resources) {
    bool has_all = resources->multiprocessors == resources->gpu->multiprocessors;
    return resources->multiprocessors * (has_all ? resident_blocks(resources->gpu, kernel) : 1);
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
    for (Kernel *end = end_of_kernels(needs.features & PROGRAMMED); from < end; from++)
        if (from->variant.part == part && from->family == resources->family && fits(from, needs) &&
            can_run(resources->gpu, from))
            return from;
    return NULL;
}

static Kernel *first_kernel(int32_t part, Needs needs, const Resources *resources) {
    Kernel *all = first_of_kernels(needs.features & PROGRAMMED);
    Kernel *kernel = next_kernel(all, part, needs, resources);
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
    if (resources->forced && !IS_FOR_SHORT(resources->forced->variant.part))
        return resources->forced->family == SM90 ? SM90 : SM80;
    Resources hopper = *resources;
    hopper.family = SM90;
    return cattn_has_kernel(pass_of(p), p, &hopper) ? SM90 : SM80;
}

/* One way to run a part. */
typedef struct Way {
    Kernel *kernel;
    Schedule schedule;
    Load load;
    Estimate cost;
} Way;

static int64_t rows_of_all_lines(const Schedule *schedule) {
    int64_t tokens =
        (int64_t)(schedule->rows.offsets ? 1 : schedule->sequences) * schedule->rows.tokens;
    return max64(tokens * schedule->heads, 1);
}

/* Nothing combines tangents. The invariant mode splits a row only at fixed keys. */
static int32_t most_column_splits(const Question *q, const Way *way) {
    if (q->part == JVP)
        return 1;
    if (q->part != FORWARD)
        return (int32_t)(MOST_COLUMN_SPLIT_ROWS / rows_of_all_lines(&way->schedule));
    bool may_split =
        !(q->needs.features & HAS_INVARIANCE) || has_fixed_splits(&way->kernel->variant);
    return may_split ? INT32_MAX : 1;
}

static void weigh(const Question *q, int32_t most_splits, Way *way) {
    way->load = cattn_load_of(q->part, &way->schedule, q->needs.features & HAS_CELLS);
    way->cost = cattn_estimate(&way->kernel->variant, &way->load,
                               places_for(way->kernel, &q->resources), most_splits);
}

/* Packed heads must gain a little, since the costs were fitted without them; and much, if each has
 * cells of its own, since they then skip no blocks. A score function loses its diagonals. */
static double rank_of(const Question *q, const Way *way) {
    double margin = q->has_cells_by_head ? 2 : q->needs.features & HAS_SCORE_MOD ? 1.2 : 1.02;
    return way->cost.time * (way->schedule.packing.heads > 1 ? margin : 1);
}

/* Tries each number of heads that can be packed into the kernel's rows. */
static void try_kernel(const Question *q, Kernel *kernel, Way *best) {
    int32_t unit = unit_rows(&kernel->variant);
    int32_t group = kernel->variant.features & HAS_PACKED_HEADS ? q->schedule.sharers : 1;
    for (int32_t heads = 1; heads <= clamp32(group, 1, unit); heads++) {
        if (!cattn_may_pack(heads, group, q->needs.features))
            continue;
        Way way = {.kernel = kernel, .schedule = q->schedule};
        way.schedule.heads /= heads;
        way.schedule.packing = (Packing){heads, unit / heads, CEIL_DIV(1 << 16, unit / heads)};
        weigh(q, most_column_splits(q, &way), &way);
        if (!best->kernel || rank_of(q, &way) < rank_of(q, best))
            *best = way;
    }
}

static bool are_rivals(const Variant *a, const Variant *b) {
    return a->dim == b->dim && a->value_dim == b->value_dim &&
           !((a->features ^ b->features) & ~(HAS_PACKED_HEADS | MODIFIED | HAS_ROW_MAX));
}

/* Among the first kernel that holds the problem, and its rivals. */
static Way fastest_way(const Question *q) {
    Kernel *forced = q->resources.forced;
    Way best = {0};
    if (forced && forced->variant.part == q->part) {
        try_kernel(q, forced, &best);
        return best;
    }
    for (Kernel *first = first_kernel(q->part, q->needs, &q->resources), *kernel = first;
         kernel && are_rivals(&kernel->variant, &first->variant);
         kernel = next_kernel(kernel + 1, q->part, without_tma_bias(q->needs), &q->resources))
        try_kernel(q, kernel, &best);
    return best;
}

/* Of those for dK and dV, if they are split and added up. */
static double time_of_sums(const Question *q) {
    return SUM_COST * (double)rows_of_all_lines(&q->schedule) * (q->needs.dim + q->needs.value_dim);
}

/* A tile of keys that goes through a whole group of query heads may outlast all the rest of the
 * backward pass, dQ included. Then the group is split among tiles. Splits that lie side by side
 * each cost memory and time. Those that are added up cost that once, so they can be made fine: the
 * chip idles for about half of the longest tile. */
static void split_groups(const Question *q, Way *way) {
    Schedule *schedule = &way->schedule;
    weigh(q, 1, way);
    double room = (q->part == BACKWARD_DQKV ? 0.7 : 1.4) * way->cost.shared_out;
    int64_t most = min64(schedule->repeats, MOST_SPLIT_ROWS / rows_of_all_lines(schedule));
    if (adds_up_splits(way->kernel) && rows_of_all_lines(schedule) <= MOST_SPLIT_ROWS) {
        room = fmax(way->cost.shared_out / 5, 2 * time_of_sums(q));
        most = schedule->repeats;
    }
    int32_t splits = 1;
    for (int32_t more = 2; more <= most && way->cost.longest > splits * room; more++)
        splits = schedule->repeats % more ? splits : more;
    schedule->group_splits = splits;
    schedule->heads *= splits;
    schedule->repeats /= splits;
    weigh(q, most_column_splits(q, way), way);
}

/* The lengths of a ragged batch are known only to the scheduler. It gets room for partials if the
 * mean sequence would be split, or has far more keys than queries. Returns for how many tiles. */
static int32_t room_for_pieces(const Question *q, const Way *way, int64_t all_tiles) {
    const Schedule *schedule = &way->schedule;
    Range seen =
        visible_keys(&schedule->rules, schedule->columns.tokens / 2, schedule->columns.tokens);
    int32_t blocks =
        CEIL_DIV(2 * (int64_t)(seen.end - seen.begin), tile_columns(&way->kernel->variant));
    bool has_long_keys = mean_length(&schedule->columns, schedule->sequences) / 2 >=
                             mean_length(&schedule->rows, schedule->sequences) &&
                         blocks >= 8 * FEWEST_BLOCKS;
    bool may_split =
        way->cost.column_splits > 1 || (has_long_keys && most_column_splits(q, way) > 1);
    return may_split && all_tiles ? MOST_WAVES * places_for(way->kernel, &q->resources) : 0;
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
#define BRIEF_TILE 6e3 /* which has little to share, and no time to wait for the queue */

#define SPARSE_SECTION(part) ((part) == BACKWARD_DQKV ? 4 : 16) /* heads */
#define FEW_COLUMNS 256

/* See place_tile in kernels/schedule.cuh. A section is a third of the cache, whose two halves each
 * keep their own copy. */
static void form_sections(const Question *q, bool is_uneven, int32_t places, Schedule *schedule) {
    const Needs *needs = &q->needs;
    int32_t column_bytes = (int32_t)element_bytes(needs->dtype) * (needs->dim + needs->value_dim) *
                               (q->part == JVP ? 2 : 1) +
                           (q->part == BACKWARD_DQKV ? 4 * needs->dim : 0);

    /* Tiles of one length need no balancing, so they go head by head and share their columns best.
     * With few columns it matters more that heads whose rows share sectors are read together. */
    bool share_sectors = element_bytes(needs->dtype) * needs->dim % 64 != 0;
    if (is_uneven || (share_sectors && schedule->columns.tokens <= FEW_COLUMNS))
        schedule->section_columns =
            q->resources.gpu->cache_bytes / 3 / column_bytes / schedule->repeats;

    /* A wave and a half of causal tiles lasts as long as the longest. Half of that must do beside
     * dQ's sums, which are slow once they leave the cache. */
    if (is_uneven && !schedule_is_ragged(schedule))
        schedule->last_section = 3 * places / (q->part == BACKWARD_DQKV ? 4 : 2);

    /* A mask may put long tiles anywhere. With enough heads in a section, few come last. */
    if (needs->features & HAS_CELLS)
        schedule->section_columns =
            (int32_t)min64(max64(schedule->section_columns,
                                 SPARSE_SECTION(q->part) * (int64_t)schedule->columns.tokens),
                           INT32_MAX);
}

#define BRIEF_BATCH 20e3 /* nanoseconds, beside which the scheduler's launch shows */

/* A ragged batch that is brief even if each sequence has all the tokens is laid out as that dense
 * one. The scheduler would take longer than its balancing saves. */
static bool find_unsorted_way(const Question *q, Way *way) {
    if (q->part != FORWARD || !schedule_is_ragged(&q->schedule) || q->resources.shares_batch ||
        q->needs.features & HAS_INVARIANCE)
        return false;
    Question dense = *q;
    dense.schedule.rows = (Sequences){.tokens = q->schedule.rows.tokens};
    dense.schedule.columns = (Sequences){.tokens = q->schedule.columns.tokens};
    *way = fastest_way(&dense);
    way->schedule.rows = q->schedule.rows;
    way->schedule.columns = q->schedule.columns;
    return way->kernel && way->cost.time <= BRIEF_BATCH;
}

static cattn_status choose(const Question *q, Choice *choice) {
    const Resources *resources = &q->resources;
    int32_t part = q->part;
    Way way;
    const bool is_unsorted = find_unsorted_way(q, &way);
    const bool will_sort = schedule_is_ragged(&q->schedule) && !is_unsorted;
    if (!is_unsorted)
        way = fastest_way(q);
    if (!way.kernel)
        return FAIL(CATTN_UNSUPPORTED,
                    "GPU %d gives a thread block %d bytes of shared memory; cattn needs 99 KiB",
                    resources->gpu->ordinal, resources->gpu->shared_bytes);
    if (way.schedule.repeats > 1)
        split_groups(q, &way);
    *choice = (Choice){way.kernel, way.schedule,
                       .time = part == BACKWARD_DQKV ? way.cost.time : way.cost.shared_out};

    Schedule *schedule = &choice->schedule;
    int32_t units = units_of_tile(&way.kernel->variant), tokens = schedule->rows.tokens;
    int32_t tile_tokens = units * schedule->packing.tokens;
    int64_t tiles = schedule->rows.offsets && will_sort
                        ? (int64_t)tokens / tile_tokens + schedule->sequences
                        : (int64_t)schedule->sequences * CEIL_DIV(tokens, tile_tokens);
    if (part == FORWARD && will_sort) {
        int32_t pieces = room_for_pieces(q, &way, tiles * schedule->heads);
        tiles += pieces ? pieces / schedule->heads : 0;
        choice->slots = pieces * units;
    } else if (way.cost.column_splits > 1) {
        schedule->column_splits = way.cost.column_splits;
        tiles *= schedule->column_splits;
        choice->slots = part == FORWARD ? (int32_t)tiles * schedule->heads * units : 0;
    }
    if (adds_up_splits(way.kernel) && output_splits(choice) > 1)
        choice->time += time_of_sums(q);
    if (tiles > INT32_MAX / max32(schedule->heads, 1))
        return FAIL(CATTN_UNSUPPORTED,
                    "there are %d heads of up to %" PRId64
                    " tiles; a GPU takes 2^31 - 1 tiles in all",
                    schedule->heads, tiles);
    schedule->most_tiles = (int32_t)tiles;
    tiles *= schedule->heads;

    choice->places = places_for(choice->kernel, resources);
    form_sections(q, way.load.uneven, choice->places, schedule);
    choice->blocks = (int32_t)max64(min64(tiles, choice->places), 1);
    choice->needs_queue =
        part != FORWARD || will_sort ||
        (choice->slots && has_fixed_splits(&way.kernel->variant)) || /* to clear the arrivals */
        (tiles > choice->blocks && !is_unsorted &&
         (way.load.uneven || (way.cost.time > LONG_RUN && way.cost.longest > BRIEF_TILE)));
    if (!choice->needs_queue && way.load.units % units)
        choice->blocks = fair_blocks(choice->blocks, tiles, CEIL_DIV(tokens, tile_tokens));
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
