/* The rules of visibility, for tiles whose rows are queries or, in some parts, keys. */
#ifndef CATTN_CUDA_ABI_GRID_H
#define CATTN_CUDA_ABI_GRID_H

#include "cuda/abi/params.h"

/* A sequence's scores: how many columns they have, and where query 0 stands among the keys. */
typedef struct Grid {
    int32_t columns, origin;
} Grid;

INLINE Grid grid_of(int32_t part, const Visibility *rules, int32_t rows, int32_t columns) {
    int32_t queries = ROWS_ARE_KEYS(part) ? columns : rows,
            keys = ROWS_ARE_KEYS(part) ? rows : columns;
    Grid grid = {columns, first_position(rules, queries, keys)};
    return grid;
}

/* Neither end falls as the row rises. */
INLINE Range visible_columns(int32_t part, const Visibility *rules, Grid grid, int32_t row) {
    return ROWS_ARE_KEYS(part) ? seeing_queries(rules, grid.origin, row, grid.columns)
                               : visible_keys(rules, grid.origin + row, grid.columns);
}

#endif
