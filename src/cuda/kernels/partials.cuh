/* The rows of split-KV's partial results, and their places in the outputs. */
#ifndef CATTN_CUDA_KERNELS_PARTIALS_CUH
#define CATTN_CUDA_KERNELS_PARTIALS_CUH

#include "cuda/abi/split_kv.h"

typedef struct Query {
    int32_t token, head; /* counted within the tile */
    bool exists;
} Query;

INLINE Query query_of_row(const Partials *partials, const PackedTile *tile, uint32_t row) {
    int32_t token = row / partials->heads_in_tile, head = row - token * partials->heads_in_tile;
    return Query{token, head, token < tile->tokens && head < tile->heads};
}

INLINE Place place_of_query(const PackedTile *tile, Query query) {
    return Place{tile->batch, tile->token + query.token, tile->head + query.head};
}

INLINE char *row_of_query(const View *view, const PackedTile *tile, Query query) {
    return view_place(view, place_of_query(tile, query));
}

INLINE uint32_t offset_of_partial(const Partials *partials, uint32_t partial, uint32_t row) {
    return (partial * partials->rows_in_tile + row) * (PREFACE + partials->dim);
}

#endif
