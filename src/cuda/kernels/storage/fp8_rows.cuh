/* An FP8 cache in the portable kernels: its scales, and dequantising a block where it has landed.
 */
#ifndef CATTN_CUDA_KERNELS_STORAGE_FP8_ROWS_CUH
#define CATTN_CUDA_KERNELS_STORAGE_FP8_ROWS_CUH

#include "cuda/kernels/load/paged_rows.cuh"
#include "cuda/kernels/storage/e4m3.cuh"

/* Scales that go by sequence are applied to the scores and to the output. Those that go by blocks
 * are loaded with their rows. Then the keys' go to the scores, and the values' to the values. */
INLINE bool has_block_scales(const Cache *cache, Storage storage, int which) {
    return storage == FP8_BLOCK_SCALED && cache->scales[which].data;
}

INLINE float scale_of_sequence(const Cache *cache, Storage storage, int which, int sequence,
                               int kv_head) {
    const View *scales = &cache->scales[which];
    return storage == FP8_SCALED && scales->data
               ? *(const float *)view_row(scales, sequence, 0, kv_head)
               : 1;
}

static_assert(!PROVIDES(HAS_FP8_CACHE) || DTYPE_IS_FP32 || THREADS / 8 <= TILE_COLUMNS,
              "no two warps find the same row");

INLINE void load_block_scales(float *scales, const Cache *cache, Storage storage, int which,
                              int head, Slot slot) {
    if (!has_block_scales(cache, storage, which) || row_to_find() >= TILE_COLUMNS)
        return;
    Slot own = slot_of_scale(&cache->pages, 0, slot);
    copy_float_async(shared_address(scales + row_to_find()),
                     view_row(&cache->scales[which], own.page, own.row, head),
                     page_exists(&cache->pages, slot.page));
}

INLINE void scale_scores(float *scores, const Cache *cache, Storage storage, float of_sequence,
                         const float *of_blocks) {
    if (has_block_scales(cache, storage, KEYS)) {
        scale_columns(scores, TILE_COLUMNS, of_blocks);
    } else if (storage == FP8_SCALED) {
        UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i++)
            scores[i] *= of_sequence;
    }
}

INLINE void dequantize_rows(uint32_t tile, bool are_scaled, const float *scales) {
    uint32_t unit = own_piece(TILE_COLUMNS).unit;
    const uint32_t from[] = {as_it_is(tile + own_fp8_offset(unit)),
                             as_it_is(tile + own_fp8_offset(BOX_COLUMNS + unit))};
    __syncwarp();
    UNROLLED_FOR (int column = 0; column < QK_DIM; column += 2 * BOX_COLUMNS) {
        const int boxes = column + BOX_COLUMNS < QK_DIM ? 2 : 1;
        uint2 fp8[8][2];
        UNROLLED_FOR (int pass = 0; pass < PASSES; pass++)
            UNROLLED_FOR (int box = 0; box < boxes; box++)
                fp8[pass][box] = load_two_words(from[box] + corner_of_pass(pass, column));
        __syncwarp();
        UNROLLED_FOR (int pass = 0; pass < PASSES; pass++)
            UNROLLED_FOR (int box = 0; box < boxes; box++)
                store_piece(tile + offset_in_pass(pass, column + box * BOX_COLUMNS, unit),
                            are_scaled
                                ? dequantize_and_scale_eight(
                                      fp8[pass][box], scales[pass * rows_at_once(TILE_COLUMNS)])
                                : dequantize_eight(fp8[pass][box]));
    }
}

/* In place, once this warp's copies have landed, and before the barrier that shares them. */
INLINE void dequantize_block(uint32_t tile, const Cache *cache, Storage storage, int which,
                             const float *scales) {
    if (which == VALUES && has_block_scales(cache, storage, VALUES))
        dequantize_rows(tile, true, scales + own_piece(TILE_COLUMNS).row);
    else
        dequantize_rows(tile, false, NULL);
}

#endif
