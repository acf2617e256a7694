#include "cuda/host/estimate.h"

#include "cuda/abi/grid.h"

#include <math.h>

enum { LIKELY_LENGTH = 2048 };

#define LAUNCH_COST 3000 /* nanoseconds, of the kernel that puts split tiles together */

int32_t cattn_likely_sequences(const Sequences *rows, const Sequences *columns, int32_t sequences) {
    int32_t tokens = max32(rows->tokens, columns->tokens);
    bool is_room = rows->offsets && columns->offsets && sequences >= tokens;
    return is_room ? CEIL_DIV(tokens, LIKELY_LENGTH) : sequences;
}

Load cattn_load_of(int32_t part, const Schedule *schedule, bool is_sparse) {
    const Visibility *rules = &schedule->rules;
    int32_t sequences =
        cattn_likely_sequences(&schedule->rows, &schedule->columns, schedule->sequences);
    int32_t rows = mean_length(&schedule->rows, sequences);
    int32_t tokens = schedule->packing.tokens;
    Grid grid = grid_of(part, rules, rows, mean_length(&schedule->columns, sequences));
    /* A short window leaves all tiles alike, but for a few at the ends. */
    bool is_band = (int64_t)rules->left + rules->right < min32(rows, grid.columns) / 8 &&
                   rows <= grid.columns && !rules->has_position;
    bool masked =
        ((rules->left != UNBOUNDED || rules->right != UNBOUNDED) && !is_band) || rules->chunk;
    bool is_unknown = is_sparse || schedule_is_ragged(schedule);
    Load load = {.lines = (int64_t)sequences * schedule->heads,
                 .units = CEIL_DIV(rows, tokens),
                 .repeats = schedule->repeats,
                 .uneven = masked || is_unknown,
                 .is_unknown = is_unknown,
                 .is_sparse = is_sparse};
    for (int i = 0; i < SAMPLES; i++) {
        int32_t first =
            (int32_t)((2 * i + 1) * (int64_t)load.units / (2 * (int64_t)SAMPLES)) * tokens;
        int32_t last = min32(first + tokens, rows) - 1;
        int32_t begin = visible_columns(part, rules, grid, first).begin;
        load.columns_seen[i] = visible_columns(part, rules, grid, last).end - begin;
        load.drift[i] = visible_columns(part, rules, grid, min32(last + 1, rows - 1)).begin - begin;
    }
    return load;
}

/* A tile's blocks begin with its first unit's columns, so a later unit may need one more. */
static int32_t blocks_of_sample(const Variant *variant, const Load *load, int i) {
    int32_t columns = tile_columns(variant), units = units_of_tile(variant), all = 0;
    for (int32_t unit = 0; unit < units; unit++)
        all += CEIL_DIV(load->columns_seen[i] + (int32_t)((int64_t)unit * load->drift[i] % columns),
                        columns);
    return CEIL_DIV(all, units);
}

/* Large tiles are cheaper by the score, but waste more at the edges and fill the chip worse. */
static Estimate estimate(const Variant *variant, const Load *load, int32_t places, int32_t splits) {
    int32_t tiles = CEIL_DIV(load->units, units_of_tile(variant));
    int32_t all_blocks = 0, fewest_blocks = INT32_MAX, most_blocks = 0;
    for (int i = 0; i < SAMPLES; i++) {
        int32_t blocks = CEIL_DIV(blocks_of_sample(variant, load, i), splits);
        all_blocks += blocks;
        fewest_blocks = min32(fewest_blocks, blocks);
        most_blocks = max32(most_blocks, blocks);
    }
    /* An idle group saves only about a third of its share: the others still wait for themselves. */
    double busy = (2 + (double)load->units / tiles / units_of_tile(variant)) / 3;
    double block = busy * variant->block_cost * load->repeats;
    double tile = variant->tile_cost * (splits > 1 ? (double)SPLIT_TILE_COST : 1);
    double all_tiles = (double)load->lines * tiles * splits, launch = splits > 1 ? LAUNCH_COST : 0;
    double shared_out = (tile + block * all_blocks / SAMPLES) * all_tiles / places;
    double longest = tile + block * most_blocks;
    double in_waves =
        load->is_unknown ? 0 : (tile + block * fewest_blocks) * ceil(all_tiles / places);
    /* A mask may leave little but the longest tile, so a forward's pieces should be small. */
    double likely =
        load->is_sparse && variant->part == FORWARD ? shared_out / MOST_WAVES : shared_out;
    return (Estimate){shared_out + launch, longest + launch,
                      fmax(fmax(likely, longest), in_waves) + launch, splits};
}

/* The backward's two kernels fill each other's gaps, so one wave is enough for those. */
Estimate cattn_estimate(const Variant *variant, const Load *load, int32_t places,
                        int32_t most_splits) {
    Estimate best = estimate(variant, load, places, 1);
    int32_t blocks = CEIL_DIV(load->columns_seen[SAMPLES / 2], tile_columns(variant));
    int64_t tiles = max64(load->lines * CEIL_DIV(load->units, units_of_tile(variant)), 1);
    bool runs_alone = !is_of_backward(variant) || variant->part == BACKWARD_DQKV;
    const SplitLimits limits = split_limits(variant);
    for (int waves = limits.fewest_waves; waves <= (runs_alone ? MOST_WAVES : 1); waves++) {
        int32_t splits = count_splits(limits, blocks, (double)tiles * blocks, waves * places);
        splits = min32(splits, most_splits);
        Estimate split =
            splits > best.column_splits ? estimate(variant, load, places, splits) : best;
        best = split.time < best.time ? split : best;
    }
    return best;
}
