#include "traffic_model.h"

#include <math.h>

Traffic standard_traffic(const Shape *shape) {
    return (Traffic){.once = tensor_bytes(shape),
                     .intermediate = SCORE_PASSES * score_bytes(shape),
                     .flop = flop_of_pairs(shape, (double)(shape->queries * shape->keys))};
}

TileCount count_tiles(const Shape *shape, int64_t tile_queries, int64_t tile_keys) {
    const cattn_attention *rules = &shape->options;
    TileCount count = {0};
    int64_t read_up_to = 0;
    for (int64_t first = 0; first < shape->queries; first += tile_queries) {
        int64_t rows = smaller(tile_queries, shape->queries - first);
        int64_t position = position_of(rules, first, shape->queries, shape->keys);
        int64_t begin = keys_seen(rules, position, shape->keys).begin;
        int64_t last_seen = keys_seen(rules, position + rows - 1, shape->keys).end;
        int64_t tiles = (last_seen - begin + tile_keys - 1) / tile_keys;
        int64_t end = smaller(begin + tiles * tile_keys, shape->keys);

        count.tiles += (double)tiles;
        count.scores += (double)(rows * (end - begin));
        count.keys_read += (double)(end - begin);
        count.keys_used += (double)larger(end - larger(begin, read_up_to), 0);
        read_up_to = larger(read_up_to, end);
    }
    return count;
}

Traffic tiled_traffic(const Shape *shape, const TileCount *count) {
    int64_t group = shape->heads / shape->kv_heads; /* each of these reads its KV head for itself */
    return (Traffic){
        .once = query_side_bytes(shape) + count->keys_used * bytes_per_key(shape),
        .intermediate = (double)(shape->batch * shape->heads) * (double)shape->queries * 4,
        .rereads = ((double)group * count->keys_read - count->keys_used) * bytes_per_key(shape),
        .flop = flop_of_pairs(shape, count->scores)};
}

double total_bytes(const Traffic *traffic) {
    return traffic->once + traffic->intermediate + traffic->rereads;
}

Bound bound_of(const Traffic *traffic, Machine machine) {
    double moving = total_bytes(traffic) / machine.bytes_per_second;
    double computing = traffic->flop / machine.flop_per_second;
    return (Bound){traffic->flop / total_bytes(traffic), fmax(moving, computing),
                   moving > computing};
}
