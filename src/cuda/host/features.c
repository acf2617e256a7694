#include "cuda/host/features.h"

#include "cuda/host/modifiers.h"

/* With cells or fixed splits, blocks begin on multiples of their size. Each page box must then
 * still lie within a page, and no window or chunk may cut both its ends. */
static bool boxes_fit_aligned_blocks(const Problem *p, int32_t rows) {
    const Visibility *rules = &p->rules;
    bool has_long_window =
        rules->left == UNBOUNDED || (rules->left >= rows && !rules->has_position);
    return !(p->pages.table && p->keys.starts) && has_long_window && rules->chunk % rows == 0;
}

/* `size & -size` is the largest power of two that divides the size. */
int32_t cattn_page_box_rows(const Problem *p, uint32_t provided) {
    bool has_one_page = !p->pages.table || p->keys.tokens <= p->pages.size;
    int32_t rows =
        has_one_page ? LARGEST_PAGE_BOX : min32(p->pages.size & -p->pages.size, LARGEST_PAGE_BOX);
    bool is_aligned = skips_blocks(p) || provided & HAS_FIXED_SPLITS;
    bool fits = rows >= SMALLEST_PAGE_BOX && (!is_aligned || boxes_fit_aligned_blocks(p, rows));
    return fits ? rows : LOOSE_ROWS;
}

/* The dense loader would read a block's rows before the first that is seen, which in a cache may
 * hold NaN. Only the paged loaders take FP8 caches. */
static uint32_t cache_features(const Problem *p) {
    bool is_fp8 = p->k.dtype == CATTN_F8_E4M3;
    bool starts_early = skips_blocks(p) && (p->rules.left != UNBOUNDED || p->rules.chunk);
    return HAS_PAGES * (p->pages.table || is_fp8 || starts_early) | HAS_FP8_CACHE * is_fp8;
}

uint32_t cattn_features_of(const Problem *p) {
    return cattn_modifier_features(p) | (p->has_cache ? cache_features(p) : 0) |
           HAS_FP8_QK * has_fp8_queries(p) | HAS_INVARIANCE * p->invariant |
           HAS_ROW_MAX * is_given(&p->row_max);
}

/* Dropout draws its bits head by head. With cells, a unit's tokens must lie within one. */
bool cattn_may_pack(int32_t heads, int32_t group, uint32_t features) {
    bool is_power_of_two = (heads & (heads - 1)) == 0;
    return heads == 1 || (group % heads == 0 && !(features & HAS_DROPOUT) &&
                          (is_power_of_two || !(features & HAS_CELLS)));
}
