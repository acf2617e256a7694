/* What the warps that modify a block of scores must know of it. On Hopper, the warp that loads the
 * block works that out ahead. */
#ifndef CATTN_CUDA_KERNELS_SCORE_BLOCK_INFO_CUH
#define CATTN_CUDA_KERNELS_SCORE_BLOCK_INFO_CUH

#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/packing.cuh"
#include "cuda/ptx/markers.cuh"

/* Only a cache has a tree mask, and it has neither dropout nor a backward pass. */
#define NEVER_MET                                                                                  \
    ((PART != FORWARD || IS_SHORT || IS_JVP) * HAS_TREE | TAKES_ONLY_CACHES(FEATURES) * HAS_DROPOUT)

/* Whether the problem has any of these, which is known to be false if the kernel has not. */
INLINE bool has(const Modifiers *modifiers, uint32_t features) {
    uint32_t present = modifiers->has;
    if (IS_PROGRAMMED)
        GET_CONSTANT(features, present);
    return present & (features & (FEATURES) & ~NEVER_MET);
}

INLINE float dropout_factor(const Modifiers *modifiers) {
    return PROVIDES(HAS_DROPOUT & ~NEVER_MET) ? modifiers->dropout.factor : 1;
}

/* Where a tile lies. Rows and columns count from the start of the sequence. */
typedef struct Site {
    int32_t sequence, head; /* a query head */
    int32_t row, rows;      /* the tile's first, and the sequence's length */
    Grid grid;
} Site;

typedef struct BlockInfo {
    Site site;
    int32_t column;       /* the block's first */
    uint32_t block_kinds; /* see score/block_kinds.cuh */
    float slope;          /* of ALiBi */
    uint64_t dropout_sources[2];
#if IS_DECODE
    /* Each lane has a block info of its own, and its second row may be of another token or head. */
    int32_t second_row, second_head;
    float second_slope;
#endif
} BlockInfo;

/* Fills in what follows from a block info's site, and so holds for all the blocks of a tile. */
INLINE void complete_block_info(const Modifiers *modifiers, BlockInfo *info) {
    const Site *site = &info->site;
    if (has(modifiers, HAS_ALIBI))
        info->slope = number_of_head(&modifiers->alibi, site->sequence, site->head);
    if (!has(modifiers, HAS_DROPOUT))
        return;
    uint64_t state = dropout_state(&modifiers->dropout);
    UNROLLED_FOR (int side = OF_QUERIES; side <= OF_KEYS; side++)
        info->dropout_sources[side] = dropout_source(state, site->sequence, site->head, side);
}

/* A warp's 16 rows of a block, as the score and mask functions are told of them. */
typedef struct WarpBlock {
    const Modifiers *modifiers;
    const BlockInfo *info;
    uint32_t block_kind;
    int row;                /* the warp's first, in the tile */
    uint32_t loaded_bias;   /* its address in shared memory, with HAS_TMA_BIAS */
    const Packing *packing; /* if MAY_PACK */
} WarpBlock;

/* One of a lane's two rows. `index` counts in the sequence, and may be past its end. */
typedef struct OwnRow {
    int index, head;
    float slope;
} OwnRow;

INLINE OwnRow own_row_of(WarpBlock block, int side) {
    const BlockInfo *info = block.info;
#if IS_DECODE
    return side ? OwnRow{info->second_row, info->second_head, info->second_slope}
                : OwnRow{info->site.row, info->site.head, info->slope};
#else
    Offset offset = offset_of_row(block.packing, block.row + row_of_side(side));
    int heads = packed_heads(block.packing), head = info->site.head + min32(offset.head, heads - 1);
    bool has_own_slope = heads > 1 && has(block.modifiers, HAS_ALIBI);
    return OwnRow{info->site.row + offset.token, head,
                  has_own_slope ? number_of_head(&block.modifiers->alibi, info->site.sequence, head)
                                : info->slope};
#endif
}

/* For reading a tensor, a row past the end stands for the last. */
INLINE int row_to_read(WarpBlock block, int side) {
    return min32(own_row_of(block, side).index, block.info->site.rows - 1);
}

#endif
