/* Puts a user's functions into the PTX of a programmed kernel. */
#ifndef CATTN_CUDA_HOST_SPLICE_H
#define CATTN_CUDA_HOST_SPLICE_H

#include "cuda/host/kernels.h"
#include "cuda/host/markers.h"

/* The caller frees the text, even if it has failed. */
Text cattn_splice(const Kernel *kernel, const Splice *splice);

#endif
