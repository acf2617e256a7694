/* One thread's region of the workspace. It is laid out in `memory`, which is aligned to a cache
 * line. With NULL it is only measured. */
#ifndef CATTN_CPU_SCRATCH_H
#define CATTN_CPU_SCRATCH_H

#include "cpu/evaluator.h"
#include "cpu/key_sums.h"

/* The arrays of Changes, each NULL unless the problem needs it. */
typedef struct ModifierScratch {
    Flags *flags;
    uint32_t *key_words; /* of a whole block */
    float *dcaps, *dbias;
    void *score_mod, *mask_mod; /* the memory of their evaluators, for this shape */
    TileShape shape;
} ModifierScratch;

/* Of forward mode. What an absent tangent would need is NULL. */
typedef struct TangentScratch {
    TangentTile *tiles; /* a twin for each of the forward's */
    Panel keys, values; /* like the forward's */
    float *dots[2];
} TangentScratch;

/* Its size stops growing with length once a strip is full. */
typedef struct ForwardScratch {
    QueryTile *tiles; /* [strip_tiles] */
    int32_t strip_tiles;
    Panel keys, values; /* one block: keys along, values across */
    float *scores;
    ModifierScratch modifiers;
    TangentScratch tangents;
    size_t bytes;
} ForwardScratch;

ForwardScratch cattn_lay_out_forward(const Problem *problem, const Kernels *kernels, void *memory);

typedef struct WeightScratch {
    WeightTile *tiles; /* [strip_tiles] */
    int32_t strip_tiles;
    Panel keys;
    float *scores;
    ModifierScratch modifiers;
    size_t bytes;
} WeightScratch;

WeightScratch cattn_lay_out_weights(const Problem *problem, const Kernels *kernels, void *memory);

/* Whether decoding has to copy the rows of k or v. */
static inline bool must_stage(const cattn_tensor *tensor, const Kernels *kernels) {
    return tensor->stride[DIM] != 1 || tensor->shape[DIM] % kernels->lanes;
}

typedef struct DecodeScratch {
    QueryTile *tiles;               /* one for each head of a bundle */
    float *queries, *scores, *sums; /* of one band after another */
    float *staged;                  /* one head's sweep of keys or values */
    float *step_scores;             /* one tile's, as the modifiers need them */
    ModifierScratch modifiers;
    size_t bytes;
} DecodeScratch;

/* For so many tiles of so many rows. */
DecodeScratch cattn_lay_out_decode(const Problem *problem, const Kernels *kernels, int32_t tiles,
                                   int32_t rows, void *memory);

typedef struct BackwardScratch {
    GradientTile *tiles; /* [strip_tiles] */
    int32_t strip_tiles;
    Panel keys, values, keys_across; /* one block; the first two along */
    KeySums dk, dv;                  /* with room for `owned_keys` */
    GradientStep step;               /* only its buffers are set */
    ModifierScratch modifiers;
    float *bias_sums; /* likewise with room for `owned_keys`; or NULL */
    size_t bytes;
} BackwardScratch;

BackwardScratch cattn_lay_out_backward(const Problem *problem, const Kernels *kernels,
                                       int32_t owned_keys, void *memory);

#endif
