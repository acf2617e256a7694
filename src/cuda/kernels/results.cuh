/* The end of a forward kernel's softmax, but for the output itself, whose way differs by kernel. */
#ifndef CATTN_CUDA_KERNELS_RESULTS_CUH
#define CATTN_CUDA_KERNELS_RESULTS_CUH

#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/packing.cuh"
#include "cuda/kernels/softmax.cuh"

/* The sums of a lane's two rows, which are the output's columns from `first` on. */
typedef struct Finished {
    RowPlace rows[2];
    const float *sums;
    int first, dim;    /* dim: of the whole output */
    float value_scale; /* a further factor of the output */
} Finished;

INLINE void write_row_maxima(const Epilogue *epilogue, const Softmax *softmax, float scale,
                             const Finished *own) {
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        float row_max = softmax->row_max[side] * natural_scale_of_side(softmax, side, scale);
        float row_sum = quad_sum(softmax->row_sum[side]);
        if (own->rows[side].exists && lane_column() == 0 && own->first == 0)
            write_row_max(epilogue, own->rows[side].place, row_max, row_sum);
    }
}

/* Writes the rows' maxima, LSEs and remainders, and gives what their sums must be multiplied by. A
 * caller that knows of no sink and no remainder says `is_usual`, which leaves out their code. */
INLINE void finish_rows(const Epilogue *epilogue, const Softmax *softmax, float scale,
                        const Finished *own, bool is_usual, float normalizer[2]) {
    const bool may_train = MAY_TRAIN && !is_usual;
    float sinks[2];
    Lse lse[2];
    UNROLLED_FOR (int side = 0; side < 2; side++)
        sinks[side] = is_usual ? -INFINITY : sink_of(epilogue, own->rows[side].place.head);
    softmax_finish(softmax, scale, sinks, normalizer, lse);
    normalizer[0] *= own->value_scale, normalizer[1] *= own->value_scale;
    if (PROVIDES(HAS_ROW_MAX) && epilogue->row_max.data)
        write_row_maxima(epilogue, softmax, scale, own);
    if (!epilogue->lse.data)
        return;
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        RowPlace row = own->rows[side];
        if (row.exists && lane_column() == 0 && own->first == 0)
            write_lse(epilogue, row.place, lse[side], !is_usual);
        if (may_train)
            write_out_remainder(epilogue, row.place, own->first,
                                row.exists ? own->dim - own->first : 0, own->sums, 2 * SUMS_OF(0),
                                side, normalizer[side]);
    }
}

#endif
