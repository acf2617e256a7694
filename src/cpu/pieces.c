#include "cpu/pieces.h"

#include "cpu/schedule.h"

int32_t cattn_most_bundle_heads(const Problem *problem) {
    int64_t dim = max32(problem->dim, problem->value_dim);
    int64_t k_stride = problem->k.stride[HEAD], v_stride = problem->v.stride[HEAD];
    if (min64(k_stride, v_stride) < 0 || max64(k_stride, v_stride) > 2 * dim)
        return 1;
    int64_t heads = BUNDLE_BYTES / (dim * element_bytes(problem->k.dtype));
    return clamp32((int32_t)heads, 1, min32(problem->kv_heads, MOST_BUNDLE_HEADS));
}

static int64_t most_pieces_in_sequence(const Problem *problem) {
    return max32(CEIL_DIV(problem->keys.tokens, LEAST_PIECE_BLOCKS * SHORT_BLOCK_KEYS), 1);
}

int32_t cattn_most_partials(const Problem *problem) {
    int64_t pieces = most_pieces_in_sequence(problem);
    int64_t heads = min64((int64_t)problem->sequences * problem->kv_heads, MOST_PARTIALS);
    return pieces > 1 ? (int32_t)min64(heads * pieces, MOST_PARTIALS) : 0;
}

/* In the units of tile_work. Waiting for a key takes about as long as 8 more rows would. */
static double work_of(const Problem *problem, int32_t queries, int32_t keys) {
    return tile_work(problem, queries * group_size(problem) + 8, keys) * problem->kv_heads;
}

int32_t cattn_most_decoding_threads(const Problem *problem, int32_t queries, int32_t threads) {
    double heads = (double)problem->sequences * problem->kv_heads;
    return useful_threads(threads, heads * (double)most_pieces_in_sequence(problem),
                          problem->sequences * work_of(problem, queries, problem->keys.tokens));
}

/* The blocks that hold the keys which the sequence's queries see. */
static Range blocks_of(const Head *head) {
    return (Range){head->seen.begin / SHORT_BLOCK_KEYS, CEIL_DIV(head->seen.end, SHORT_BLOCK_KEYS)};
}

/* Enters the sequence, and gives 0 if it is not decoded. */
static int32_t count_pieces(const Pieces *pieces, int32_t sequence, Head *head) {
    int32_t queries = sequence_span(&pieces->problem->queries, sequence).length;
    if (queries == 0 || queries > pieces->most_queries)
        return 0;
    cattn_enter_sequence(head, pieces->problem, sequence);
    Range blocks = blocks_of(head);
    return max32((int32_t)CEIL_DIV(blocks.end - blocks.begin, pieces->most_blocks), 1);
}

void cattn_cut_pieces(Pieces *pieces) {
    const Problem *problem = pieces->problem;
    Head head;
    int64_t blocks = 0, count = 0;
    double work = 0;
    pieces->most_blocks = LEAST_PIECE_BLOCKS;
    for (int32_t sequence = 0; sequence < problem->sequences; sequence++) {
        if (count_pieces(pieces, sequence, &head)) {
            blocks += blocks_of(&head).end - blocks_of(&head).begin;
            work += work_of(problem, head.queries.length, head.seen.end - head.seen.begin);
        }
    }
    int64_t shares = max32(SHARES / problem->kv_heads, 1);
    pieces->most_blocks = max64(CEIL_DIV(blocks, shares), LEAST_PIECE_BLOCKS);
    for (int32_t sequence = 0; sequence < problem->sequences; sequence++)
        count += count_pieces(pieces, sequence, &head);
    pieces->threads = useful_threads(pieces->threads, (double)count * problem->kv_heads, work);

    /* Threads finish together only if each has several claims. */
    int64_t heads = cattn_most_bundle_heads(problem);
    if (pieces->threads > 1)
        heads = min64(heads, max64(count * problem->kv_heads / (2 * (int64_t)pieces->threads), 1));
    int64_t bundles = CEIL_DIV(problem->kv_heads, heads);
    pieces->bundle_heads = (int32_t)CEIL_DIV(problem->kv_heads, bundles);
    pieces->claims = count * bundles;
}

bool cattn_claim_piece(Pieces *pieces, Piece *piece) {
    int64_t claim = pieces->claimed++;
    if (claim >= pieces->claims)
        return false;
    int32_t kv_heads = pieces->problem->kv_heads;
    int64_t bundles = CEIL_DIV(kv_heads, pieces->bundle_heads);
    for (;; piece->sequence++) {
        piece->count = count_pieces(pieces, piece->sequence, &piece->head);
        if (piece->count > 0 && claim < piece->claims_before_sequence + piece->count * bundles)
            break;
        piece->claims_before_sequence += piece->count * bundles;
        piece->partials_before_sequence += piece->count > 1 ? piece->count * kv_heads : 0;
    }
    claim -= piece->claims_before_sequence;
    piece->index = (int32_t)(claim / bundles);
    piece->head.kv_head = (int32_t)(claim % bundles) * pieces->bundle_heads;
    piece->heads = min32(pieces->bundle_heads, kv_heads - piece->head.kv_head);

    Range all = blocks_of(&piece->head);
    int64_t blocks = all.end - all.begin;
    int32_t begin = all.begin + (int32_t)(blocks * piece->index / piece->count);
    int32_t end = all.begin + (int32_t)(blocks * (piece->index + 1) / piece->count);
    piece->keys =
        intersect((Range){begin * SHORT_BLOCK_KEYS, end * SHORT_BLOCK_KEYS}, piece->head.seen);
    return true;
}
