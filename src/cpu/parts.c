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

void cattn_plan_partition(Partition *partition, const Problem *problem, const Kernels *kernels,
                          int32_t threads) {
    *partition = (Partition){.problem = problem, .kernels = kernels};
    Grid grid = measure_grid(partition, problem->queries.tokens, problem->keys.tokens);
    double heads = (double)problem->sequences * problem->kv_heads;
    partition->threads =
        useful_threads(threads, heads * (double)most_parts(grid), heads * grid.work);

    /* All threads together hold the sums of at most twice as many keys as there are. */
    double share = 2.0 * (double)problem->k.shape[BATCH] * problem->kv_heads / partition->threads;
    int32_t blocks = (int32_t)ceil((double)grid.blocks * fmin(share, 1));
    partition->most_keys = max32(blocks, 1) * kernels->backward_block_keys;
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
    partition->threads = useful_threads(partition->threads, parts, partition->work);
}

/* The number of parts that would finish soonest if all the work were heads like this one. */
static int64_t count_parts(const Partition *partition, Grid grid) {
    int64_t blocks_that_fit = partition->most_keys / partition->kernels->backward_block_keys;
    int64_t best = max64(CEIL_DIV(grid.blocks, blocks_that_fit), 1);
    int64_t most = min64(most_parts(grid), 2 * (int64_t)partition->threads);
    double heads = partition->work / grid.work, soonest = INFINITY;
    /* After three rounds, a last one with idle threads costs less than any cut. */
    if (partition->threads == 1 || heads >= 3.0 * partition->threads)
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

bool cattn_claim_part(Partition *partition, Part *part) {
    const Problem *problem = partition->problem;
    Head *head = &part->head;
    int64_t claim = partition->claimed++;
    for (; claim >= part->parts_before_next; part->next_sequence++) {
        if (part->next_sequence == problem->sequences)
            return false;
        *head = (Head){.problem = problem,
                       .queries = sequence_span(&problem->queries, part->next_sequence),
                       .keys = sequence_span(&problem->keys, part->next_sequence)};
        part->parts_per_head = count_parts(
            partition, measure_grid(partition, head->queries.length, head->keys.length));
        part->parts_before_next += part->parts_per_head * problem->kv_heads;
    }

    int64_t parts = part->parts_per_head;
    int64_t in_sequence = claim - (part->parts_before_next - parts * problem->kv_heads);
    int64_t index = in_sequence % parts;
    head->kv_head = (int32_t)(in_sequence / parts);

    Grid grid = measure_grid(partition, head->queries.length, head->keys.length);
    int32_t block_keys = partition->kernels->backward_block_keys;
    part->tiles_in_head = grid.tiles;
    part->first_tile = cut(grid.tiles, parts, index);
    part->end_tile = cut(grid.tiles, parts, index + 1);
    part->keys = whole_steps(
        (int32_t)cut(grid.blocks, parts, index) * block_keys,
        min32((int32_t)cut(grid.blocks, parts, index + 1) * block_keys, head->keys.length));
    return true;
}
