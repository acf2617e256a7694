#include "cpu/schedule.h"

int32_t cattn_most_useful_threads(const Problem *problem, int32_t tile_rows, int32_t threads) {
    double tiles = (double)tiles_per_head(problem, tile_rows, problem->queries.tokens) *
                   problem->kv_heads * problem->sequences;
    return useful_threads(threads, tiles,
                          tiles * tile_cost(problem, tile_rows, problem->keys.tokens));
}

static int64_t count_tiles_per_head(const Schedule *schedule, int32_t sequence) {
    int32_t queries = sequence_span(&schedule->problem->queries, sequence).length;
    return queries > schedule->decoded_queries
               ? tiles_per_head(schedule->problem, schedule->tile_rows, queries)
               : 0;
}

void cattn_start_schedule(Schedule *schedule) {
    const Problem *problem = schedule->problem;
    double cost = 0;
    for (int32_t sequence = 0; sequence < problem->sequences; sequence++) {
        int32_t keys = sequence_span(&problem->keys, sequence).length;
        int64_t tiles = count_tiles_per_head(schedule, sequence) * problem->kv_heads;
        schedule->tiles += tiles;
        cost += (double)tiles * tile_cost(problem, schedule->tile_rows, keys);
    }
    schedule->threads = useful_threads(schedule->threads, (double)schedule->tiles, cost);
}

/* Describes the strip that starts `claimed` tiles into the schedule. A head's tiles go from last to
 * first, which under a causal mask is longest first. */
static void locate_strip(const Schedule *schedule, int64_t claimed, Strip *strip) {
    const Problem *problem = schedule->problem;
    int64_t per_head;
    for (;; strip->sequence++) {
        per_head = count_tiles_per_head(schedule, strip->sequence);
        if (claimed < strip->tiles_before_sequence + per_head * problem->kv_heads)
            break;
        strip->tiles_before_sequence += per_head * problem->kv_heads;
    }
    int64_t index = claimed - strip->tiles_before_sequence;
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): the sequence that was found has tiles
    int64_t left_in_head = per_head - index % per_head;

    /* Long strips pack the keys less often. Short ones at the end let threads finish together. */
    int64_t share = schedule->tiles - claimed;
    if (schedule->threads > 1)
        share = CEIL_DIV(share, 2 * (int64_t)schedule->threads);
    strip->tiles = (int32_t)min64(min64(share, left_in_head), schedule->strip_tiles);
    strip->first_tile = left_in_head - strip->tiles;
    cattn_enter_sequence(&strip->head, problem, strip->sequence);
    strip->head.kv_head = (int32_t)(index / per_head);
}

bool cattn_claim_strip(Schedule *schedule, Strip *strip) {
    for (int64_t claimed = schedule->claimed; claimed < schedule->tiles;) {
        locate_strip(schedule, claimed, strip);
        if (atomic_compare_exchange_weak(&schedule->claimed, &claimed, claimed + strip->tiles))
            return true;
    }
    return false;
}
