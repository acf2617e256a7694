/* Which token and head a row of a tile is: see Packing in abi/params.h. */
#ifndef CATTN_CUDA_KERNELS_PACKING_CUH
#define CATTN_CUDA_KERNELS_PACKING_CUH

#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/variant.cuh"

#define ROW_UNIT (TILE_ROWS / GROUPS)

/* In the other kernels, the functions below never look at their `packing`. */
#define MAY_PACK PROVIDES(HAS_PACKED_HEADS)

INLINE int packed_heads(const Packing *packing) {
    return MAY_PACK ? packing->heads : 1;
}

/* In so many rows, which are whole units. */
INLINE int tokens_in(const Packing *packing, int rows) {
    return MAY_PACK ? rows / ROW_UNIT * packing->tokens : rows;
}

/* From the tile's first token and head. An unused row has a head past the packed ones. */
typedef struct Offset {
    int token, head;
} Offset;

INLINE Offset offset_of_row(const Packing *packing, uint32_t row) {
    if (!MAY_PACK)
        return Offset{(int)row, 0};
    int in_unit = row % ROW_UNIT, head = in_unit * packing->reciprocal >> 16;
    return Offset{in_unit + ((int)(row / ROW_UNIT) - head) * packing->tokens, head};
}

/* A row's place in the tensors. If it does not exist, at least its head does. */
typedef struct RowPlace {
    Place place;
    bool exists;
} RowPlace;

/* In a tile that begins at `first`, and in which only the offsets in `tokens` exist. */
INLINE RowPlace place_of(const Packing *packing, Place first, Range tokens, Offset offset) {
    int heads = packed_heads(packing);
    return RowPlace{
        {first.batch, first.token + offset.token, first.head + min32(offset.head, heads - 1)},
        offset.token >= tokens.begin && offset.token < tokens.end && offset.head < heads};
}

/* NULL if the row does not exist. */
INLINE char *address_in(const View *view, RowPlace row) {
    char *address = view_place(view, row.place);
    return row.exists ? address : NULL;
}

#endif
