/* Arithmetic on tiles that the host and the kernels must agree on. */
#ifndef CATTN_CUDA_ABI_LAYOUT_H
#define CATTN_CUDA_ABI_LAYOUT_H

#include "base/freestanding.h"

/* A warpgroup, four warps, works on 64 rows. */
#define GROUP_THREADS 128
#define GROUP_ROWS 64

/* Along either side. The larger is the most rows of a box. */
#define SMALLEST_TILE 16
#define LARGEST_TILE 256

/* A tile lies in shared memory as boxes whose rows have 128 bytes, one after another. Columns are
 * counted here in units of 16 bits. */
#define BOX_COLUMNS 64
#define BOX_ROW_BYTES 128
#define TILE_BYTES(rows, columns) (CEIL_DIV(columns, BOX_COLUMNS) * (rows)*BOX_ROW_BYTES)

#define PIECE_COLUMNS 8 /* elements that a thread moves as one */

/* A Hopper kernel has its multiprocessor to itself, so it is simply given all the shared memory. */
#define SM90_SHARED_BYTES (227 * 1024)

/* The driver's CUtensorMap. */
typedef struct __attribute__((aligned(128))) TensorMap {
    uint64_t opaque[16];
} TensorMap;

/* In a box of the map that gives only zeros, for a kernel that streams blocks of so many rows. TMA
 * is slow to start such a box, so it is as large as still divides both those and a group's rows. */
#define BLANK_ROWS(columns) ((columns) % GROUP_ROWS ? (columns) & -(columns) : GROUP_ROWS)

/* A cattn_tensor without its shape, and with strides in bytes. */
typedef struct View {
    char *data;
    int64_t batch_stride, token_stride, head_stride, dim_stride;
} View;

INLINE char *view_row(const View *view, int64_t batch, int64_t token, int64_t head) {
    return view->data + batch * view->batch_stride + token * view->token_stride +
           head * view->head_stride;
}

/* A tensor whose dtype is known only when the kernel runs. */
enum { IS_F32 = 1, IS_BF16 = 2, IS_F16 = 3, IS_E4M3 = 5 }; /* as in cattn.h */

typedef struct Elements {
    View view; /* its data is NULL if there is no such tensor */
    int32_t dtype;
    bool has_whole_pieces; /* each PIECE_COLUMNS elements of a row are contiguous and aligned */
} Elements;

/* A tensor's shape, for the kernels that walk it row by row. */
typedef struct Extent {
    int64_t rows; /* batch * tokens * heads */
    int32_t tokens, heads, dim;
} Extent;

typedef struct Place {
    int64_t batch, token, head;
} Place;

INLINE Place place_of_row(const Extent *extent, uint64_t row) {
    uint64_t token = row / (uint32_t)extent->heads, batch = token / (uint32_t)extent->tokens;
    Place place = {(int64_t)batch, (int64_t)(token - batch * extent->tokens),
                   (int64_t)(row - token * extent->heads)};
    return place;
}

INLINE char *view_place(const View *view, Place place) {
    return view_row(view, place.batch, place.token, place.head);
}

#endif
