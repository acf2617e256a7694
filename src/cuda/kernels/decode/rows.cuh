/* The rows of the decode kernel's tiles, and their places in the outputs. */
#ifndef CATTN_CUDA_KERNELS_DECODE_ROWS_CUH
#define CATTN_CUDA_KERNELS_DECODE_ROWS_CUH

#include "cuda/abi/cache.h"

typedef struct Query {
    int32_t token, head; /* counted within the tile */
    bool exists;
} Query;

INLINE Query query_of_row(const DecodeOutputs *outputs, const DecodeTile *tile, uint32_t row) {
    int32_t token = row / outputs->heads_in_tile, head = row - token * outputs->heads_in_tile;
    return Query{token, head, token < tile->tokens && head < tile->heads};
}

INLINE Place place_of_query(const DecodeTile *tile, Query query) {
    return Place{tile->batch, tile->token + query.token, tile->head + query.head};
}

INLINE char *row_of_query(const View *view, const DecodeTile *tile, Query query) {
    return view_place(view, place_of_query(tile, query));
}

INLINE uint32_t offset_of_partial(const DecodeOutputs *outputs, uint32_t partial, uint32_t row) {
    return (partial * outputs->rows_in_tile + row) * (PREFACE + outputs->partial_dim);
}

#endif
