/* Rows of a tensor on their way from global memory, to shared memory or to registers. */
#ifndef CATTN_CUDA_KERNELS_LOAD_ASYNC_ROWS_CUH
#define CATTN_CUDA_KERNELS_LOAD_ASYNC_ROWS_CUH

#include "cuda/kernels/swizzle.cuh"
#include "cuda/kernels/variant.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"

/* A warp has STRIPS strips of 16 rows. */
#define WARP_ROWS (16 * STRIPS)
#define WARPS (TILE_ROWS / WARP_ROWS * PARTNERS)
#define THREADS (32 * WARPS)

/* The threads that copy tiles: a power of two, which partners in threes or nines are not. */
#define LOADERS (WARPS >= 8 ? 256 : WARPS >= 4 ? 128 : THREADS)

INLINE bool is_loader(void) {
    return LOADERS == THREADS || threadIdx.x < LOADERS;
}

/* A tile's columns are counted in units of 16 bits, so a float is two. */
#define UNITS(elements) ((elements)*ELEMENT_BYTES / 2)
#define PIECE_UNITS 8

/* The rows from `first` on. Those outside `exist`, and their bytes past `width`, read as zeros. */
typedef struct Rows {
    const char *first;
    int64_t stride;
    Range exist;
    int width;
} Rows;

/* Of one head of a sequence, from `row` on, of which only those before `end` are used. The host has
 * filled a last piece up with zeros. */
INLINE Rows rows_of(const View *view, Span sequence, int head, int row, int end, int dim) {
    return Rows{view_row(view, sequence.batch, sequence.start + row, head), view->token_stride,
                Range{-row, end - row}, dim * ELEMENT_BYTES};
}

/* The loaders copy a tile, and eight neighbours take a row of a box. This is the first
 * piece of this thread's. */
typedef struct Piece {
    uint32_t row, box, unit;
} Piece;

INLINE uint32_t rows_at_once(int tile_rows) {
    return min32(LOADERS / 8, tile_rows);
}

INLINE Piece own_piece(int tile_rows) {
    uint32_t eight = threadIdx.x / 8;
    return Piece{eight % rows_at_once(tile_rows),
                 LOADERS / 8 > tile_rows ? eight / rows_at_once(tile_rows) : 0,
                 threadIdx.x % 8 * PIECE_UNITS};
}

INLINE int own_byte(int tile_rows) {
    Piece own = own_piece(tile_rows);
    return 2 * (own.box * BOX_COLUMNS + own.unit);
}

/* The same rows, seen from there. */
INLINE Rows own_part(Rows rows, int tile_rows) {
    Piece own = own_piece(tile_rows);
    int byte = own_byte(tile_rows);
    return Rows{rows.first + own.row * rows.stride + byte, rows.stride,
                Range{rows.exist.begin - (int)own.row, rows.exist.end - (int)own.row},
                rows.width - byte};
}

/* Starts this thread's copies of the row that is `row` below its first. `from` and `width` are
 * those of its own part. With `all_exist` it does not look. */
INLINE void load_row(uint32_t tile, int tile_rows, int units, int row, const char *from, int width,
                     bool exists, bool all_exist) {
    Piece own = own_piece(tile_rows);
    const int units_at_once = LOADERS / 8 / rows_at_once(tile_rows) * BOX_COLUMNS;
    tile += own.box * tile_rows * BOX_ROW_BYTES;
    UNROLLED_FOR (int unit = 0; unit < units; unit += units_at_once)
        if (unit + units_at_once <= units || unit + own.box * BOX_COLUMNS < units)
            copy_piece_async(tile + element_offset(tile_rows, row, unit, own.row, own.unit),
                             from + 2 * unit, all_exist || (exists && 2 * unit < width));
}

/* Likewise for all of its own part of the rows. */
INLINE void load_rows(uint32_t tile, int tile_rows, int units, Rows rows, bool all_exist) {
    if (!is_loader())
        return;
    UNROLLED_FOR (int row = 0; row < tile_rows; row += rows_at_once(tile_rows)) {
        load_row(tile, tile_rows, units, row, rows.first, rows.width,
                 row >= rows.exist.begin && row < rows.exist.end, all_exist);
        rows.first += rows_at_once(tile_rows) * rows.stride;
    }
}

/* After this, all that the block has started to copy is there, and no warp still reads what it read
 * before. */
INLINE void await_loads(void) {
    await_own_copies();
    __syncthreads();
}

/* Gives one of a lane's rows of a strip the words that load_matrix would, for so many `units` from
 * `unit` on. The row has `width` bytes, which may be 0. */
INLINE void hold_row(uint32_t *held, int side, int units, const char *row, int width, int unit) {
    int byte = 2 * (unit + lane_column());
    UNROLLED_FOR (int piece = 0; piece < units / PIECE_UNITS; piece++)
        held[2 * piece + side] =
            16 * piece < width - byte ? __ldg((const uint32_t *)(row + byte + 16 * piece)) : 0;
}

#endif
