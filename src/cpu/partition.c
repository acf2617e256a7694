#include "cpu/partition.h"

#include "cpu/schedule.h"

#include <math.h>

#define COST_PER_CLAIM (16 * COST_PER_THREAD)

/* The steps of one head. */
typedef struct Grid {
    int64_t tiles, blocks;
    double cost;
} Grid;

static Grid measure_grid(const Partition *partition, int32_t queries, int32_t keys) {
    int32_t tile_rows = partition->kernels->tile_rows;
    Grid grid = {.tiles = tiles_per_head(partition->problem, tile_rows, queries),
                 .blocks = CEIL_DIV(keys, partition->kernels->backward_block_keys)};
    grid.cost = 2.5 * (double)max64(grid.tiles, 1) * tile_cost(partition->problem, tile_rows, keys);
    return grid;
}

static int64_t most_slices(Grid grid) {
    return max64(grid.tiles, grid.blocks);
}

static int64_t bias_group_size(const Partition *partition) {
    return (int64_t)partition->bias_group_sequences * partition->bias_group_kv_heads;
}

static int32_t bias_groups_per_sequence(const Partition *partition) {
    return partition->problem->kv_heads / partition->bias_group_kv_heads;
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
        .bias_group_sequences = sums_dbias_over(problem, BATCH) ? max32(problem->sequences, 1) : 1,
        .bias_group_kv_heads = sums_dbias_over(problem, HEAD) ? max32(problem->kv_heads, 1) : 1};
    int32_t keys = problem->keys.tokens;
    Grid grid = measure_grid(partition, problem->queries.tokens, keys);
    double heads = (double)problem->sequences * problem->kv_heads;
    double bias_groups = heads / (double)bias_group_size(partition);
    double stored_heads = (double)problem->k.shape[BATCH] * problem->kv_heads;
    double claims = bias_groups * (double)most_slices(grid);
    if (sums_dbias_over(problem, DIM)) /* one column has one owner, so no head is cut */
        claims = fmin(bias_groups, 2 * stored_heads);
    partition->threads = useful_threads(threads, claims, heads * grid.cost);

    partition->most_keys = share_of_keys(partition, keys, stored_heads);
    if (sums_dbias_over(problem, DIM))
        return;
    if (problem->longest_keys)
        partition->most_keys = min32(partition->most_keys,
                                     ROUND_UP(problem->longest_keys, kernels->backward_block_keys));
    if (!is_empty(&problem->dbias))
        partition->most_keys =
            min32(partition->most_keys,
                  share_of_keys(partition, min64(keys, problem->dbias.shape[DIM]), bias_groups));
}

void cattn_start_partition(Partition *partition) {
    const Problem *problem = partition->problem;
    double slices = 0, costliest = 1;
    for (int32_t sequence = 0; sequence < problem->sequences; sequence++) {
        Grid grid = measure_grid(partition, sequence_span(&problem->queries, sequence).length,
                                 sequence_span(&problem->keys, sequence).length);
        slices += (double)most_slices(grid) * problem->kv_heads;
        partition->cost += grid.cost * problem->kv_heads;
        costliest = fmax(costliest, grid.cost * (double)bias_group_size(partition));
    }
    slices /= (double)bias_group_size(partition);
    partition->threads = useful_threads(partition->threads, slices, partition->cost);

    /* Threads that took tiny heads in turn would pass the counter and the heads' cache lines back
     * and forth. */
    double share = partition->cost / (8.0 * partition->threads);
    partition->slices_per_claim = max64((int64_t)(fmin(share, COST_PER_CLAIM) / costliest), 1);
}

/* The number of slices that would finish soonest if all bias groups were like this one. */
static int64_t count_slices(const Partition *partition, Grid grid) {
    int64_t blocks_that_fit = partition->most_keys / partition->kernels->backward_block_keys;
    int64_t best = max64(CEIL_DIV(grid.blocks, blocks_that_fit), 1);
    int64_t most = min64(most_slices(grid), 2 * (int64_t)partition->threads);
    double heads = fmax(partition->cost / grid.cost / (double)bias_group_size(partition), 1),
           soonest = INFINITY;
    /* After three rounds, a last one with idle threads costs less than any cut. */
    if (partition->threads == 1 || heads >= 3.0 * partition->threads ||
        sums_dbias_over(partition->problem, DIM))
        return best;
    for (int64_t slices = best; slices <= most; slices++) {
        double rounds = ceil(round(heads * (double)slices) / partition->threads);
        double products = 7 - 2 / (double)slices, time = rounds * products / (double)slices;
        if (time < soonest) {
            soonest = time;
            best = slices;
        }
    }
    return best;
}

/* Where the index-th of `slices` nearly equal runs of `count` things begins. */
static int64_t cut(int64_t count, int64_t slices, int64_t index) {
    return count / slices * index + count % slices * index / slices;
}

/* Moves the search on to the next sequences whose heads are cut alike. */
static void pass_sequences(const Partition *partition, Slice *slice) {
    const Problem *problem = partition->problem;
    int32_t queries = 0, keys = 0;
    for (int32_t i = 0; i < partition->bias_group_sequences; i++, slice->next_sequence++) {
        queries = max32(queries, sequence_span(&problem->queries, slice->next_sequence).length);
        keys = max32(keys, sequence_span(&problem->keys, slice->next_sequence).length);
    }
    slice->longest_keys = keys;
    slice->slices_per_head = count_slices(partition, measure_grid(partition, queries, keys));
    slice->slices_before_next += slice->slices_per_head * bias_groups_per_sequence(partition);
}

static bool claim_bias_group(Partition *partition, Slice *slice) {
    if (slice->next_slice == slice->end_slice) {
        slice->next_slice = atomic_fetch_add(&partition->claimed, partition->slices_per_claim);
        slice->end_slice = slice->next_slice + partition->slices_per_claim;
    }
    int64_t claim = slice->next_slice++;
    while (claim >= slice->slices_before_next) {
        if (slice->next_sequence == partition->problem->sequences)
            return false;
        pass_sequences(partition, slice);
    }
    int64_t slices = slice->slices_per_head;
    int64_t in_sequence =
        claim - (slice->slices_before_next - slices * bias_groups_per_sequence(partition));
    slice->index = in_sequence % slices;
    slice->head = (Head){.problem = partition->problem,
                         .sequence = slice->next_sequence - partition->bias_group_sequences,
                         .kv_head = (int32_t)(in_sequence / slices)};
    slice->members_left = bias_group_size(partition);
    slice->is_first_member = true;

    int32_t block_keys = partition->kernels->backward_block_keys;
    int64_t blocks = CEIL_DIV(slice->longest_keys, block_keys);
    slice->bias_group_keys = (Range){
        (int32_t)cut(blocks, slices, slice->index) * block_keys,
        min32((int32_t)cut(blocks, slices, slice->index + 1) * block_keys, slice->longest_keys)};
    return true;
}

static void take_next_member(const Partition *partition, Slice *slice) {
    Head *head = &slice->head;
    if (partition->bias_group_kv_heads > 1)
        head->kv_head = (head->kv_head + 1) % partition->bias_group_kv_heads;
    head->sequence += slice->members_left % partition->bias_group_kv_heads == 0;
    slice->is_first_member = false;
}

bool cattn_claim_slice(Partition *partition, Slice *slice) {
    if (slice->members_left > 0)
        take_next_member(partition, slice);
    else if (!claim_bias_group(partition, slice))
        return false;
    slice->members_left--;

    Head *head = &slice->head;
    head->queries = sequence_span(&head->problem->queries, head->sequence);
    head->keys = sequence_span(&head->problem->keys, head->sequence);
    int64_t tiles = measure_grid(partition, head->queries.length, head->keys.length).tiles;
    slice->tiles_in_head = tiles;
    slice->first_tile = cut(tiles, slice->slices_per_head, slice->index);
    slice->end_tile = cut(tiles, slice->slices_per_head, slice->index + 1);
    Range keys = intersect(slice->bias_group_keys, (Range){0, head->keys.length});
    slice->keys = whole_steps(partition->kernels, keys.begin, max32(keys.begin, keys.end));
    return true;
}
