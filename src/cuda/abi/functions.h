/* How kernels are told of a user's score and mask functions. The host splices their instructions
 * into a `programmed` kernel's PTX, and gives it a second parameter for all that may vary. */
#ifndef CATTN_CUDA_ABI_FUNCTIONS_H
#define CATTN_CUDA_ABI_FUNCTIONS_H

#include "base/cells.h"
#include "base/sequences.h"

#define MOST_CAPTURED 8 /* as in cattn.h */
#define MOST_AXES 8

#define SMALL_FOR_TANH 0.625F /* up to which a polynomial serves: see score/tanh.cuh */

typedef struct CapturedView {
    const void *data;
    int32_t shape[MOST_AXES], stride[MOST_AXES]; /* in elements */
} CapturedView;

/* A deterministic sum of floats is exact. Each term goes whole into the one of these 64-bit limbs
 * that its exponent picks, and integers add up alike in any order. The last is for terms of 2^113
 * or more, and makes the sum NaN. */
#define LIMBS 16
#define LIMB_BITS 16 /* from one to the next */

/* Where a captured tensor's gradient is added up: [copies][elements], of floats or of LIMBS. Thread
 * blocks spread over the copies, or they would queue at the few elements of a small tensor. */
typedef struct CapturedSums {
    void *data;
    int32_t elements, copies; /* the second is a power of two */
} CapturedSums;

/* Which of a block's scores read the same element of a captured tensor. */
enum { SHARED_BY_ROW, SHARED_BY_COLUMN, SHARED_BY_DIAGONAL, SHARED_BY_NONE };

/* The kinds of a mask function's cells, as [head][line][column]. Sequences that do not differ share
 * their lines, and packed ones have only as many as their queries need. */
typedef struct FunctionSummary {
    Cells cells;
    Sequences queries;
} FunctionSummary;

/* Beyond what the stride between sequences accounts for. */
INLINE int64_t lines_before(const Sequences *queries, int32_t sequence) {
    if (!queries->offsets)
        return 0;
    return clamp32(first_token_of(queries, sequence), 0, queries->tokens) / SUMMARY_CELL +
           (int64_t)sequence;
}

enum { OF_SCORE_MOD, OF_MASK_MOD, FUNCTIONS };

typedef struct FunctionParams {
    FunctionSummary summary;
    CapturedSums sums[MOST_CAPTURED];
    CapturedView captured[FUNCTIONS][MOST_CAPTURED];
    int64_t takes_positions; /* a function's query is its position among the keys, not its index */
} FunctionParams;

#define CLASSIFY_THREADS 256

typedef struct ClassifyParams {
    Sequences keys;
    Visibility rules; /* what these two hide is not looked at */
    Cells block_mask;
    int64_t lines;     /* of one head */
    int32_t sequences; /* or 0 if they share their lines */
    int32_t heads;
    int32_t shares; /* the thread blocks that take turns along a line */
} ClassifyParams;

#define ADD_COPIES_THREADS 256

typedef struct AddCopiesParams {
    float *to;
    CapturedSums from;
    bool has_limbs;
} AddCopiesParams;

#endif
