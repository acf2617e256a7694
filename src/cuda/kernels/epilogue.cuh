/* What the forward kernels read of an Epilogue. */
#ifndef CATTN_CUDA_KERNELS_EPILOGUE_CUH
#define CATTN_CUDA_KERNELS_EPILOGUE_CUH

#include "cuda/abi/modifiers.h"
#include "cuda/kernels/elements.cuh"

#include <math.h>

INLINE bool has_sink(const Epilogue *epilogue) {
    return epilogue->sinks.view.data;
}

/* A score of -infinity is no sink. */
INLINE float sink_of(const Epilogue *epilogue, int head) {
    return has_sink(epilogue) ? number_of_head(&epilogue->sinks, 0, head) : -INFINITY;
}

#endif
