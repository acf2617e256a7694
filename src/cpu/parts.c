#include "cpu/parts.h"

#include "cpu/schedule.h"

#include <math.h>

/* The steps of one head. */
typedef struct Grid {
    int64_t tiles, blocks;
    double work;
} Grid;

static Grid measure_grid(const Partition *partition, int32_t queries, int32_t keys) {
    int32_t tile_rows = partition->kernels->tile_rows;
    Grid grid = {.tiles = tiles_per_head(partition->problem, tile_rows, queries),
                 .blocks = CEIL_DIV(keys, partition->kernels->backward_block_keys)};
    grid.work = 2.5 * (double)max64(grid.tiles, 1) * tile_work(partition->problem, tile_rows, keys);
    return grid;
}

static int64_t most_parts(Grid grid) {
    return max64(grid.tiles, grid.blocks);
}

static int64_t family_size(const Partition *partition) {
    return (int64_t)partition->family_sequences * partition->family_kv_heads;
}

static int32_t families_per_sequence(const Partition *partition) {
    return partition->problem->kv_heads / partition->family_kv_heads;
}

static bool sums_dbias_over(const Problem *problem, int axis) {
    return !is_empty(&problem->dbias) && problem->dbias.shape[axis] == 1;
}

/* The keys that a thread may hold sums for, if all threads together hold those of at most twice as
 * many keys as there are. */
static int32_t share_of_keys(const Partition *partition, int64_t keys, double heads) {
    int32_t block_keys = partition->kernels->backward_block_keys;
    int64_t blocks = CEIL_DIV(keys, block_keys);
    double share = fmin(2 * heads / partition->threads, 1);
    return max32((int32_t)ceil((double)blocks * share), 1) * block_keys;
}

void cattn_plan_partition(Partition *partition, const Problem *problem, const Kernels *kernels,
                          int32_t threads) {
    *partition = (Partition){
        .problem = problem,
        .kernels = kernels,
        .family_sequences = sums_dbias_over(problem, BATCH) ? max32(problem->sequences, 1) : 1,
        .family_kv_heads = sums_dbias_over(problem, HEAD) ? max32(problem->kv_heads, 1) : 1};
    int32_t keys = problem->keys.tokens;
    Grid grid = measure_grid(partition, problem->queries.tokens, keys);
    double heads = (double)problem->sequences * problem->kv_heads;
    double families = heads / (double)family_size(partition);
    double stored_heads = (double)problem->k.shape[BATCH] * problem->kv_heads;
    double pieces = families * (double)most_parts(grid);
    if (sums_dbias_over(problem, DIM)) /* one column has one owner, so no head is cut */
        pieces = fmin(families, 2 * stored_heads);
    partition->threads = useful_threads(threads, pieces, heads * grid.work);

    partition->most_keys = share_of_keys(partition, keys, stored_heads);
    if (!is_empty(&problem->dbias) && !sums_dbias_over(problem, DIM))
        partition->most_keys =
            min32(partition->most_keys,
                  share_of_keys(partition, min64(keys, problem->dbias.shape[DIM]), families));
}

void cattn_start_partition(Partition *partition) {
    const Problem *problem = partition->problem;
    double parts = 0;
    for (int32_t sequence = 0; sequence < problem->sequences; sequence++) {
        Grid grid = measure_grid(partition, sequence_span(&problem->queries, sequence).length,
                                 sequence_span(&problem->keys, sequence).length);
        parts += (double)most_parts(grid) * problem->kv_heads;
        partition->work += grid.work * problem->kv_heads;
    }
    parts /= (double)family_size(partition);
    partition->threads = useful_threads(partition->threads, parts, partition->work);
}

/* The number of parts that would finish soonest if all the work were families like this one. */
static int64_t count_parts(const Partition *partition, Grid grid) {
    int64_t blocks_that_fit = partition->most_keys / partition->kernels->backward_block_keys;
    int64_t best = max64(CEIL_DIV(grid.blocks, blocks_that_fit), 1);
    int64_t most = min64(most_parts(grid), 2 * (int64_t)partition->threads);
    double heads = fmax(partition->work / grid.work / (double)family_size(partition), 1),
           soonest = INFINITY;
    /* After three rounds, a last one with idle threads costs less than any cut. */
    if (partition->threads == 1 || heads >= 3.0 * partition->threads ||
        sums_dbias_over(partition->problem, DIM))
        return best;
    for (int64_t parts = best; parts <= most; parts++) {
        double rounds = ceil(round(heads * (double)parts) / partition->threads);
        double products = 7 - 2 / (double)parts, time = rounds * products / (double)parts;
        if (time < soonest) {
            soonest = time;
            best = parts;
        }
    }
    return best;
}

/* Where the index-th of `parts` nearly equal runs of `count` things begins. */
static int64_t cut(int64_t count, int64_t parts, int64_t index) {
    return count / parts * index + count % parts * index / parts;
}

/* Moves the search on to the next sequences whose heads are cut alike. */
static void pass_sequences(const Partition *partition, Part *part) {
    const Problem *problem = partition->problem;
    int32_t queries = 0, keys = 0;
    for (int32_t i = 0; i < partition->family_sequences; i++, part->next_sequence++) {
        queries = max32(queries, sequence_span(&problem->queries, part->next_sequence).length);
        keys = max32(keys, sequence_span(&problem->keys, part->next_sequence).length);
    }
    part->longest_keys = keys;
    part->parts_per_head = count_parts(partition, measure_grid(partition, queries, keys));
    part->parts_before_next += part->parts_per_head * families_per_sequence(partition);
}

static bool claim_family(Partition *partition, Part *part) {
    int64_t claim = partition->claimed++;
    while (claim >= part->parts_before_next) {
        if (part->next_sequence == partition->problem->sequences)
            return false;
        pass_sequences(partition, part);
    }
    int64_t parts = part->parts_per_head;
    int64_t in_sequence =
        claim - (part->parts_before_next - parts * families_per_sequence(partition));
    part->index = in_sequence % parts;
    part->head = (Head){.problem = partition->problem,
                        .sequence = part->next_sequence - partition->family_sequences,
                        .kv_head = (int32_t)(in_sequence / parts)};
    part->members_left = family_size(partition);
    part->is_first_member = true;

    int32_t block_keys = partition->kernels->backward_block_keys;
    int64_t blocks = CEIL_DIV(part->longest_keys, block_keys);
    part->family_keys = (Range){
        (int32_t)cut(blocks, parts, part->index) * block_keys,
        min32((int32_t)cut(blocks, parts, part->index + 1) * block_keys, part->longest_keys)};
    return true;
}

static void take_next_member(const Partition *partition, Part *part) {
    Head *head = &part->head;
    if (partition->family_kv_heads > 1)
        head->kv_head = (head->kv_head + 1) % partition->family_kv_heads;
    head->sequence += part->members_left % partition->family_kv_heads == 0;
    part->is_first_member = false;
}

bool cattn_claim_part(Partition *partition, Part *part) {
    if (part->members_left > 0)
        take_next_member(partition, part);
    else if (!claim_family(partition, part))
        return false;
    part->members_left--;

    Head *head = &part->head;
    head->queries = sequence_span(&head->problem->queries, head->sequence);
    head->keys = sequence_span(&head->problem->keys, head->sequence);
    int64_t tiles = measure_grid(partition, head->queries.length, head->keys.length).tiles;
    part->tiles_in_head = tiles;
    part->first_tile = cut(tiles, part->parts_per_head, part->index);
    part->end_tile = cut(tiles, part->parts_per_head, part->index + 1);
    Range keys = intersect(part->family_keys, (Range){0, head->keys.length});
    part->keys = whole_steps(partition->kernels, keys.begin, max32(keys.begin, keys.end));
    return true;
}
