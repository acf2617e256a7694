#include "cpu/split_kv.h"

#include "cpu/schedule.h"

int32_t cattn_most_bundle_heads(const Problem *problem) {
    int64_t dim = max32(problem->dim, problem->value_dim);
    int64_t k_stride = problem->k.stride[HEAD], v_stride = problem->v.stride[HEAD];
    if (min64(k_stride, v_stride) < 0 || max64(k_stride, v_stride) > 2 * dim)
        return 1;
    int64_t whole =
        ROUND_UP(dim, max64(unit_elements(problem->k.dtype), unit_elements(problem->v.dtype)));
    int64_t heads = BUNDLE_BYTES / max64(storage_bytes(problem->k.dtype, whole),
                                         storage_bytes(problem->v.dtype, whole));
    return clamp32((int32_t)heads, 1, min32(problem->kv_heads, MOST_BUNDLE_HEADS));
}

static int64_t most_splits_in_sequence(const Problem *problem) {
    return max32(CEIL_DIV(problem->keys.tokens, LEAST_SPLIT_BLOCKS * SHORT_BLOCK_KEYS), 1);
}

int32_t cattn_most_partials(const Problem *problem) {
    int64_t splits = most_splits_in_sequence(problem);
    int64_t heads = min64((int64_t)problem->sequences * problem->kv_heads, MOST_PARTIALS);
    return splits > 1 ? (int32_t)min64(heads * splits, MOST_PARTIALS) : 0;
}

/* Waiting for a key takes about as long as 8 more rows would. */
static double cost_of(const Problem *problem, int32_t queries, int32_t keys) {
    return tile_cost(problem, queries * group_size(problem) + 8, keys) * problem->kv_heads;
}

int32_t cattn_most_decoding_threads(const Problem *problem, int32_t queries, int32_t threads) {
    double heads = (double)problem->sequences * problem->kv_heads;
    return useful_threads(threads, heads * (double)most_splits_in_sequence(problem),
                          problem->sequences * cost_of(problem, queries, problem->keys.tokens));
}

/* The blocks that hold the keys which the sequence's queries see. */
static Range blocks_of(const Head *head) {
    return (Range){head->seen.begin / SHORT_BLOCK_KEYS, CEIL_DIV(head->seen.end, SHORT_BLOCK_KEYS)};
}

/* Enters the sequence, and gives 0 if it is not decoded. */
static int32_t count_splits(const SplitKv *split_kv, int32_t sequence, Head *head) {
    int32_t queries = sequence_span(&split_kv->problem->queries, sequence).length;
    if (queries == 0 || queries > split_kv->most_queries)
        return 0;
    cattn_enter_sequence(head, split_kv->problem, sequence);
    Range blocks = blocks_of(head);
    return max32((int32_t)CEIL_DIV(blocks.end - blocks.begin, split_kv->most_blocks), 1);
}

/* `blocks` are those of one head in all sequences. */
static int64_t choose_split_blocks(int64_t blocks, int32_t kv_heads) {
    int64_t for_enough = min64(blocks * kv_heads / ENOUGH_SPLITS, AMPLE_SPLIT_BLOCKS);
    int64_t for_target = CEIL_DIV(blocks, max32(TARGET_SPLITS / kv_heads, 1));
    return max64(max64(for_enough, for_target), LEAST_SPLIT_BLOCKS);
}

void cattn_plan_splits(SplitKv *split_kv) {
    const Problem *problem = split_kv->problem;
    Head head;
    int64_t blocks = 0, count = 0;
    double cost = 0;
    split_kv->most_blocks = LEAST_SPLIT_BLOCKS;
    for (int32_t sequence = 0; sequence < problem->sequences; sequence++) {
        if (count_splits(split_kv, sequence, &head)) {
            blocks += blocks_of(&head).end - blocks_of(&head).begin;
            cost += cost_of(problem, head.queries.length, head.seen.end - head.seen.begin);
        }
    }
    split_kv->most_blocks = choose_split_blocks(blocks, problem->kv_heads);
    for (int32_t sequence = 0; sequence < problem->sequences; sequence++)
        count += count_splits(split_kv, sequence, &head);
    split_kv->threads = useful_threads(split_kv->threads, (double)count * problem->kv_heads, cost);

    /* Threads finish together only if each has several claims. */
    int64_t heads = cattn_most_bundle_heads(problem);
    if (split_kv->threads > 1)
        heads =
            min64(heads, max64(count * problem->kv_heads / (2 * (int64_t)split_kv->threads), 1));
    int64_t bundles = CEIL_DIV(problem->kv_heads, heads);
    split_kv->bundle_heads = (int32_t)CEIL_DIV(problem->kv_heads, bundles);
    split_kv->claims = count * bundles;
}

bool cattn_claim_split(SplitKv *split_kv, Split *split) {
    int64_t claim = split_kv->claimed++;
    if (claim >= split_kv->claims)
        return false;
    int32_t kv_heads = split_kv->problem->kv_heads;
    int64_t bundles = CEIL_DIV(kv_heads, split_kv->bundle_heads);
    for (;; split->sequence++) {
        split->count = count_splits(split_kv, split->sequence, &split->head);
        if (split->count > 0 && claim < split->claims_before_sequence + split->count * bundles)
            break;
        split->claims_before_sequence += split->count * bundles;
        split->partials_before_sequence += split->count > 1 ? split->count * kv_heads : 0;
    }
    claim -= split->claims_before_sequence;
    split->index = (int32_t)(claim / bundles);
    split->head.kv_head = (int32_t)(claim % bundles) * split_kv->bundle_heads;
    split->heads = min32(split_kv->bundle_heads, kv_heads - split->head.kv_head);

    Range all = blocks_of(&split->head);
    int64_t blocks = all.end - all.begin;
    int32_t begin = all.begin + (int32_t)(blocks * split->index / split->count);
    int32_t end = all.begin + (int32_t)(blocks * (split->index + 1) / split->count);
    split->keys =
        intersect((Range){begin * SHORT_BLOCK_KEYS, end * SHORT_BLOCK_KEYS}, split->head.seen);
    return true;
}
