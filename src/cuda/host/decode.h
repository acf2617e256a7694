/* The host's side of the decode kernels, which take the sequences that have few queries. */
#ifndef CATTN_CUDA_HOST_DECODE_H
#define CATTN_CUDA_HOST_DECODE_H

#include "cuda/host/arena.h"
#include "cuda/host/choose.h"

typedef struct Decoding {
    Kernel *kernel;       /* or NULL */
    int32_t most_queries; /* of a sequence that it takes */
    int32_t tokens_in_tile, tiles_of_group;
    CombineParams outputs; /* but for the tensors */
    float *aside;
} Decoding;

bool cattn_can_decode(const Kernel *kernel, const Problem *problem);

/* `decoding` arrives cleared, and stays so if a forward kernel is to take all. */
cattn_status cattn_arrange_decoding(const Problem *problem, const Resources *resources,
                                    Arena *arena, Decoding *decoding);

/* The most that it takes from the arena, whatever the lengths. */
int64_t cattn_decoding_bound(const Problem *problem, const Gpu *gpu);

cattn_status cattn_launch_decoding(const Problem *problem, const Decoding *decoding,
                                   const bool *lost_token, const Gpu *gpu, CUstream stream);

#endif
