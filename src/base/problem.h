/* A problem that has passed the checks, with its defaults filled in: what a back end is given. */
#ifndef CATTN_BASE_PROBLEM_H
#define CATTN_BASE_PROBLEM_H

#include "base/dropout.h"
#include "base/pages.h"
#include "base/program.h"
#include "base/tensor.h"
#include "base/visible.h"

/* Of a mask or a bias. With 0 bytes the caller gave none. */
typedef struct Summary {
    const void *data;
    size_t bytes;
} Summary;

/* A checked cattn_append. All tensors are [batch, token, head, dim], with Problem's strides. Any
 * but k_cache and k may be absent; v_cache is if v is, and q if rotated_q is. */
typedef struct Append {
    cattn_tensor k_cache, v_cache, k, v, q, rotated_q, cos, sin, k_scale, v_scale;
    Arrivals arrivals;
    int32_t sequences, rotary_column;
    bool interleaved, finds_k_scale, finds_v_scale;
} Append;

/* A checked cattn_tangents. Each is laid out like its tensor, and any but `out` may be absent. */
typedef struct Tangents {
    cattn_tensor q, k, v, bias, sinks, out, lse;
} Tangents;

/* A checked cattn_weights. Either tensor may be absent. */
typedef struct Weighing {
    cattn_tensor key_totals; /* [batch, key, KV head, 1] */
    cattn_tensor rows;       /* [batch, query, head, key] */
    int32_t first_query;
} Weighing;

/* What the caller gave, which src/api makes into programs once it knows the pass. */
typedef struct GivenFunctions {
    const cattn_function *score_mod, *mask_mod;
    const cattn_captured *dcaptured;
} GivenFunctions;

typedef struct Problem {
    /* All are [batch, token, head, dim], the LSE too (with a dim of 1; its dtype is CATTN_ABSENT
     * if it is not wanted). An axis of size 1 has a stride of 0, except that DIM has 1. */
    cattn_tensor q, k, v, out, lse;
    cattn_tensor out_remainder, lse_remainder; /* either may be absent; see remainders.h */
    cattn_tensor row_max;                      /* like the LSE; may be absent */
    Sequences queries, keys;
    int32_t sequences, heads, kv_heads, dim, value_dim;
    Visibility rules;
    double scale;

    /* The modifiers, each absent or zero unless it is given. The tensors are [sequence, query,
     * head, key], and here every axis of size 1 has a stride of 0. */
    cattn_tensor mask, bias, block_mask, alibi, sinks;
    Summary mask_summary, bias_summary;
    int32_t block_queries, block_keys;
    double softcap;
    Dropout dropout;
    const Program *score_mod, *mask_mod; /* or NULL */
    Summary mask_mod_summary;
    GivenFunctions given;

    /* A cache's k and v have contiguous rows, and may be narrower than q. The tree mask has the
     * axes of the modifiers, and may be absent. */
    bool has_cache, invariant;
    Pages pages;
    cattn_tensor tree_mask;
    const Append *append; /* that comes first, or NULL; q is its rotated_q if it has one */

    /* Of FP8 tensors: [sequence, block of tokens, head, 1], or absent. Blocks go along the tensor
     * as it lies, so with those a packed side counts as one sequence. For a cache's, see
     * slot_of_scale. */
    cattn_tensor q_scale, k_scale, v_scale;
    int32_t scale_block_log2;
    int32_t wide_dtype; /* if q is in FP8 */

    /* Of the backward pass, and otherwise zero. Each is laid out like what it is the gradient of.
     * dlse, dbias and dsinks may be absent. */
    cattn_tensor dout, dlse, dq, dk, dv, dbias, dsinks;
    bool deterministic;
    int32_t longest_keys; /* only a hint; or 0 */

    const Tangents *tangents; /* of cattn_jvp; otherwise NULL */
    const Weighing *weighing; /* of cattn_weigh, which only reads the LSE; otherwise NULL */
} Problem;

static inline bool has_ragged_side(const Problem *problem) {
    return is_ragged(&problem->queries) || is_ragged(&problem->keys);
}

static inline bool has_cells(const Problem *p) {
    return is_given(&p->mask) || is_given(&p->bias) || is_given(&p->block_mask) || p->mask_mod;
}

static inline bool has_functions(const Problem *p) {
    return p->score_mod || p->mask_mod;
}

static inline bool wants_dcaptured(const Problem *p) {
    return p->score_mod && p->score_mod->wanted;
}

/* Sinks do not count: they touch no score or weight, only a finished row. */
static inline bool has_modifiers(const Problem *p) {
    return has_cells(p) || p->softcap != 0 || is_given(&p->alibi) || p->dropout.threshold ||
           p->score_mod;
}

static inline bool has_fp8_queries(const Problem *problem) {
    return problem->q.dtype == CATTN_F8_E4M3;
}

/* That of the weights and the values, where they meet. */
static inline int32_t working_dtype(const Problem *problem) {
    return has_fp8_queries(problem) ? problem->wide_dtype : problem->q.dtype;
}

static inline bool is_backward(const Problem *problem) {
    return problem->dq.dtype != CATTN_ABSENT;
}

/* A checked cattn_merge, likewise. `lse` may be absent. */
typedef struct Merge {
    cattn_tensor outs[CATTN_MAX_PARTS], lses[CATTN_MAX_PARTS], out, lse;
    int32_t count;
} Merge;

/* A checked cattn_quantize, likewise. `scale` is [batch, block of tokens, head, 1]. */
typedef struct Quantization {
    cattn_tensor input, out, scale;
    int32_t scale_block;
    bool rotate;
} Quantization;

/* In host memory, fills a tensor's rows for the tokens that none of `count` sequences uses. */
void cattn_fill_unused(const cattn_tensor *tensor, const Sequences *side, int32_t count,
                       float value);

/* In host memory, sets all of an fp32 tensor to 0. */
void cattn_clear_floats(const cattn_tensor *tensor);

#endif
