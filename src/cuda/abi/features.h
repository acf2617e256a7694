/* What a problem asks of an attention kernel, and what a variant of one provides: a set of these
 * bits. They lie along independent axes, and a variant takes any subset of its own, but each costs
 * time and registers even where it is not used. Macros, so that the preprocessor can test them. */
#ifndef CATTN_CUDA_ABI_FEATURES_H
#define CATTN_CUDA_ABI_FEATURES_H

/* Which keys a query sees, beyond the ranges that every kernel has. */
#define HAS_CELLS (1 << 0) /* a mask, a block mask or a bias, whose hidden blocks are skipped */
#define HAS_TREE (1 << 1)

/* What is done to a score, or to its weight. */
#define HAS_SOFTCAP (1 << 2)
#define HAS_ALIBI (1 << 3)
#define HAS_BIAS (1 << 4)
#define HAS_DROPOUT (1 << 5)

/* A bias with aligned rows, which TMA can bring. */
#define HAS_NARROW_BIAS (1 << 6) /* in q's 16 bits */
#define HAS_WIDE_BIAS (1 << 7)   /* in fp32 */
#define HAS_TMA_BIAS (HAS_NARROW_BIAS | HAS_WIDE_BIAS)

/* How keys and values are loaded. */
#define HAS_PAGES (1 << 8) /* through a table, and no row that is not seen */

/* How they are stored. */
#define HAS_FP8_CACHE (1 << 9)
#define HAS_FP8_QK (1 << 10) /* q k^T is multiplied in FP8 */

/* How a forward pass shares out its work. */
#define HAS_INVARIANCE (1 << 11)
#define HAS_FIXED_SPLITS (1 << 12) /* of fixed_splits.h, for nothing but the invariant mode */
#define HAS_PACKED_HEADS (1 << 13) /* which any problem can do without */

/* The softmax ends with each row's true maximum. Every forward with modifiers provides that. */
#define HAS_ROW_MAX (1 << 14)

/* A user's functions. A kernel for them is compiled when it is first used, and then keeps only the
 * features that its problem has. */
#define HAS_SCORE_MOD (1 << 15)
#define HAS_MASK_MOD (1 << 16)

/* The sets that variants.cmake builds variants from. */
#define PLAIN 0
#define DRAFTS HAS_TREE
#define MASKED (HAS_CELLS | DRAFTS)
#define CAPPED HAS_SOFTCAP
#define MODIFIED (MASKED | CAPPED | HAS_ALIBI | HAS_BIAS | HAS_DROPOUT)
#define BIASED (MODIFIED | HAS_NARROW_BIAS)
#define BIASED32 (MODIFIED | HAS_WIDE_BIAS)
#define PROGRAMMED (HAS_SCORE_MOD | HAS_MASK_MOD)
#define PAGED HAS_PAGES
#define DEQUANT HAS_FP8_CACHE
#define FP8 HAS_FP8_QK
#define PACKED HAS_PACKED_HEADS
#define MAXIMA HAS_ROW_MAX
#define INVARIANT (HAS_PAGES | HAS_INVARIANCE | HAS_FIXED_SPLITS)
#define SERVING (HAS_PAGES | HAS_FP8_CACHE | HAS_INVARIANCE)

/* Of a variant with pages. One for the invariant mode must serve training too, unless it does
 * nothing but dequantise. */
#define TAKES_ONLY_CACHES(features)                                                                \
    (((features) & (HAS_PAGES | HAS_INVARIANCE)) == HAS_PAGES ||                                   \
     ((features) & (INVARIANT | DEQUANT)) == (INVARIANT | DEQUANT))

#endif
