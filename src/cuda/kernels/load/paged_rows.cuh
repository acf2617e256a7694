/* The portable kernels' paged loader, which brings a block of a KV cache row by row. */
#ifndef CATTN_CUDA_KERNELS_LOAD_PAGED_ROWS_CUH
#define CATTN_CUDA_KERNELS_LOAD_PAGED_ROWS_CUH

#include "cuda/kernels/load/async_rows.cuh"

#define PASSES (TILE_COLUMNS / rows_at_once(TILE_COLUMNS)) /* in each, a warp takes four rows */

/* Each lane finds one of the rows that its warp loads. Those from TILE_COLUMNS on are none. */
INLINE int row_to_find(void) {
    uint32_t pass = lane_index() / 4, row = threadIdx.x / 32 * 4 + lane_index() % 4;
    return pass * rows_at_once(TILE_COLUMNS) + row % rows_at_once(TILE_COLUMNS);
}

/* Of the block at `column`. The page is not looked at yet, so this need not wait for the table.
 * Keys that are not `wanted` get a page of -1. */
INLINE Slot look_up_rows(const Cache *cache, int sequence, Span keys, int column, Range wanted) {
    int key = column + row_to_find();
    if (row_to_find() >= TILE_COLUMNS || key < wanted.begin || key >= wanted.end)
        return Slot{-1};
    return find_slot(&cache->pages, cache->pages.table ? sequence : keys.batch, keys.start + key);
}

/* The functions below get this as an argument of its own, which a caller can make a constant. */
INLINE Storage storage_of(const Cache *cache) {
    return DTYPE_IS_FP32 ? UNQUANTIZED : cache->storage;
}

INLINE uint32_t corner_of_pass(int pass, int column) {
    return column_offset(TILE_COLUMNS, column) + pass * rows_at_once(TILE_COLUMNS) * BOX_ROW_BYTES;
}

/* Of this thread's row in a pass, which may have only half of the swizzle's eight rows. */
INLINE uint32_t offset_in_pass(int pass, int column, uint32_t own_column) {
    uint32_t row = pass * rows_at_once(TILE_COLUMNS);
    return element_offset(TILE_COLUMNS, row - row % 8, column,
                          row % 8 + own_piece(TILE_COLUMNS).row, own_column);
}

/* Each 128 elements of FP8 land in the first of the two boxes that they become. Odd rows have their
 * halves exchanged, which spares the dequantising bank conflicts. */
INLINE uint32_t own_fp8_offset(uint32_t byte) {
    uint32_t row = own_piece(TILE_COLUMNS).row;
    return row * BOX_ROW_BYTES + (byte ^ row % 2 * (BOX_ROW_BYTES / 2));
}

INLINE void copy_piece(uint32_t to, const void *from, uint32_t exists, bool once) {
    if (once)
        copy_piece_once_async(to, from, exists);
    else
        copy_piece_async(to, from, exists);
}

/* Starts to load the rows that the lanes have `found`, each of so many bytes. Zeros fill the rest.
 */
INLINE void load_found_rows(uint32_t tile, const char *found, bool exists, int bytes, bool are_fp8,
                            bool once) {
    if (!is_loader())
        return;
    Piece own = own_piece(TILE_COLUMNS);
    const int units_at_once = LOADERS / 8 / rows_at_once(TILE_COLUMNS) * BOX_COLUMNS;
    int byte = own_byte(TILE_COLUMNS), finder = lane_index() / 8;
    uint32_t existing = __ballot_sync(ALL_LANES, exists) >> finder;
    const char *rows[8];
    UNROLLED_FOR (int pass = 0; pass < PASSES; pass++)
        rows[pass] =
            (const char *)__shfl_sync(ALL_LANES, (uint64_t)found, 4 * pass + finder) + byte;
    if (are_fp8) {
        tile += own_fp8_offset(byte);
        tile = once ? in_one_register(tile) : as_it_is(tile);
        UNROLLED_FOR (int column = 0; column < QK_DIM; column += 2 * BOX_COLUMNS) {
            uint32_t wanted = column < bytes - byte ? existing : 0;
            UNROLLED_FOR (int pass = 0; pass < PASSES; pass++)
                copy_piece(tile + corner_of_pass(pass, column), rows[pass] + column,
                           wanted & 1 << 4 * pass, once);
        }
        return;
    }
    uint32_t to[2]; /* in even passes and in odd ones, which the swizzle may tell apart */
    UNROLLED_FOR (int odd = 0; odd < min32(PASSES, 2); odd++) {
        to[odd] = tile + own.box * TILE_BYTES(TILE_COLUMNS, BOX_COLUMNS) +
                  offset_in_pass(odd, 0, own.unit);
        to[odd] = once ? in_one_register(to[odd]) : to[odd];
    }
    UNROLLED_FOR (int unit = 0; unit < UNITS(QK_DIM); unit += units_at_once) {
        uint32_t wanted = 2 * unit < bytes - byte ? existing : 0;
        UNROLLED_FOR (int pass = 0; pass < PASSES; pass++)
            copy_piece(to[pass % 2] + corner_of_pass(pass - pass % 2, unit), rows[pass] + 2 * unit,
                       wanted & 1 << 4 * pass, once);
    }
}

/* Starts to load one head of the rows that were looked up. A page that does not exist gives zeros.
 */
INLINE void load_cached(uint32_t tile, const Cache *cache, Storage storage, const View *view,
                        int head, int dim, Slot slot, bool once) {
    load_found_rows(tile, view_row(view, (uint32_t)slot.page, (uint32_t)slot.row, head),
                    page_exists(&cache->pages, slot.page),
                    storage == UNQUANTIZED ? dim * ELEMENT_BYTES : dim, storage != UNQUANTIZED,
                    once);
}

#endif
