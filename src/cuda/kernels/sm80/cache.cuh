/* A block of a KV cache: its way from the pages to shared memory, and its scales. */
#ifndef CATTN_CUDA_KERNELS_SM80_CACHE_CUH
#define CATTN_CUDA_KERNELS_SM80_CACHE_CUH

#include "cuda/kernels/numbers.cuh"
#include "cuda/kernels/sm80/rows.cuh"
#include "cuda/ptx/convert.cuh"

enum { KEYS, VALUES };

#define PASSES (TILE_COLUMNS / rows_at_once(TILE_COLUMNS)) /* in each, a warp takes four rows */

/* Each lane finds one of the rows that its warp loads, of the block at `column`. The page is not
 * looked at yet, so this need not wait for the table. Keys that are not `wanted` get a page of -1.
 */
INLINE Slot look_up_rows(const Cache *cache, int sequence, Span keys, int column, Range wanted) {
    uint32_t pass = lane_index() / 4, row = threadIdx.x / 32 * 4 + lane_index() % 4;
    int key = column + pass * rows_at_once(TILE_COLUMNS) + row % rows_at_once(TILE_COLUMNS);
    if (pass >= PASSES || key < wanted.begin || key >= wanted.end)
        return Slot{-1};
    return find_slot(&cache->pages, cache->pages.table ? sequence : keys.batch, keys.start + key);
}

INLINE bool is_fp8(const Cache *cache) {
    return !DTYPE_IS_FP32 && cache->is_fp8;
}

/* Of this thread's row in a pass, which may have only half of the swizzle's eight rows. */
INLINE uint32_t offset_in_pass(int pass, int column, uint32_t own_column) {
    uint32_t row = pass * rows_at_once(TILE_COLUMNS);
    return element_offset(TILE_COLUMNS, row - row % 8, column,
                          row % 8 + own_piece(TILE_COLUMNS).row, own_column);
}

/* A piece of FP8 is widened in place, by the thread that loaded it. So it lands in one of the two
 * pieces that it becomes: whichever spreads eight neighbours over all banks. */
INLINE uint32_t narrow_offset(int pass, int column) {
    uint32_t piece = threadIdx.x % 8;
    return piece / 4 * TILE_BYTES(TILE_COLUMNS, BOX_COLUMNS) +
           offset_in_pass(pass, column, piece % 4 * 16 + piece / 4 * 8);
}

INLINE bool has_narrow_piece(int column) {
    return column + 2 * BOX_COLUMNS <= QK_DIM || threadIdx.x % 8 < 4;
}

/* Starts to load one head of the rows that were looked up. A page that does not exist gives zeros.
 */
INLINE void load_cached(uint32_t tile, const Cache *cache, const View *view, int head, int dim,
                        Slot slot) {
    uint64_t found = page_exists(&cache->pages, slot.page)
                         ? (uint64_t)view_row(view, slot.page, slot.row, head)
                         : 0;
    Piece own = own_piece(TILE_COLUMNS);
    const int units_at_once = THREADS / 8 / rows_at_once(TILE_COLUMNS) * BOX_COLUMNS;
    int own_byte = 2 * (own.box * BOX_COLUMNS + own.unit),
        left = dim * (is_fp8(cache) ? 1 : ELEMENT_BYTES) - own_byte;
    const char *rows[8];
    UNROLLED_FOR (int pass = 0; pass < PASSES; pass++)
        rows[pass] = (const char *)__shfl_sync(ALL_LANES, found, 4 * pass + lane_index() / 8);
    if (is_fp8(cache)) {
        UNROLLED_FOR (int pass = 0; pass < PASSES; pass++)
            UNROLLED_FOR (int column = 0; column < QK_DIM; column += 2 * BOX_COLUMNS)
                if (has_narrow_piece(column))
                    copy_piece_async(tile + narrow_offset(pass, column),
                                     rows[pass] + own_byte + column, rows[pass] && column < left);
        return;
    }
    tile += own.box * TILE_BYTES(TILE_COLUMNS, BOX_COLUMNS);
    UNROLLED_FOR (int pass = 0; pass < PASSES; pass++)
        UNROLLED_FOR (int unit = 0; unit < UNITS(QK_DIM); unit += units_at_once)
            copy_piece_async(tile + offset_in_pass(pass, unit, own.unit),
                             rows[pass] + own_byte + 2 * unit, rows[pass] && 2 * unit < left);
}

INLINE uint32_t widen_pair(uint32_t four, int which) {
    uint32_t pair = e4m3_as_f16_pair(four, which);
    if (DTYPE_IS_FP16)
        return pair;
    return __byte_perm(__float_as_uint(f16_as_float(pair)),
                       __float_as_uint(f16_as_float(pair >> 16)), 0x7632);
}

INLINE uint4 widen_eight(uint32_t low, uint32_t high) {
    return make_uint4(widen_pair(low, 0), widen_pair(low, 1), widen_pair(high, 0),
                      widen_pair(high, 1));
}

/* Once this thread's own copies of FP8 have landed, and before the barrier that shares them. */
INLINE void widen_block(uint32_t tile) {
    bool is_second = threadIdx.x % 8 >= 4;
    UNROLLED_FOR (int column = 0; column < QK_DIM; column += 2 * BOX_COLUMNS) {
        if (!has_narrow_piece(column))
            break;
        uint4 narrow[8];
        UNROLLED_FOR (int pass = 0; pass < PASSES; pass++)
            narrow[pass] = load_piece(tile + narrow_offset(pass, column));
        UNROLLED_FOR (int pass = 0; pass < PASSES; pass++) {
            uint32_t offset = narrow_offset(pass, column);
            uint4 own = narrow[pass];
            own = is_second ? make_uint4(own.z, own.w, own.x, own.y) : own;
            store_piece(tile + offset, widen_eight(own.x, own.y));
            store_piece(tile + (offset ^ 16), widen_eight(own.z, own.w));
        }
    }
}

INLINE float scale_of(const Cache *cache, int which, int sequence, int kv_head) {
    const View *scales = &cache->scales[which].view;
    return scales->data ? *(const float *)view_row(scales, sequence, 0, kv_head) : 1;
}

#endif
