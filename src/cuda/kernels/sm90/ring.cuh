/* A ring of buffers in shared memory, filled by some threads and read by others. Both sides count
 * their uses from 0; use u takes stage u % stages. */
#ifndef CATTN_CUDA_KERNELS_SM90_RING_CUH
#define CATTN_CUDA_KERNELS_SM90_RING_CUH

#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/racecheck.cuh"
#include "cuda/ptx/barrier.cuh"

/* A warp arrives through one lane, after its lanes have come together. */
#define WARP_ARRIVALS (FOR_RACECHECK ? 32 : 1)
#define GROUP_ARRIVALS (4 * WARP_ARRIVALS)

INLINE bool arrives_for_warp(void) {
    return FOR_RACECHECK || lane_index() == 0;
}

/* The two mbarriers of one stage. */
typedef struct Mbarriers {
    uint64_t full, free;
} Mbarriers;

typedef struct Ring {
    uint32_t mbarriers; /* the address of Mbarriers[stages] */
    uint32_t stages;
} Ring;

#define RING(mbarriers) (Ring{shared_address(mbarriers), sizeof(mbarriers) / sizeof(Mbarriers)})

INLINE uint32_t full_barrier(Ring ring, uint32_t use) {
    return ring.mbarriers + use % ring.stages * sizeof(Mbarriers);
}

INLINE uint32_t free_barrier(Ring ring, uint32_t use) {
    return full_barrier(ring, use) + sizeof(uint64_t);
}

INLINE void ring_init(Ring ring, int writers, int readers) {
    for (uint32_t stage = 0; stage < ring.stages; stage++) {
        barrier_init(full_barrier(ring, stage), writers);
        barrier_init(free_barrier(ring, stage), readers);
    }
}

/* A writer waits until use - stages has been released, and then arrives on full_barrier. */
INLINE void await_free(Ring ring, uint32_t use) {
    barrier_wait(free_barrier(ring, use), ~(use / ring.stages) & 1);
}

INLINE void await_full(Ring ring, uint32_t use) {
    barrier_wait(full_barrier(ring, use), use / ring.stages & 1);
}

INLINE void release(Ring ring, uint32_t use) {
    barrier_arrive(free_barrier(ring, use));
}

INLINE void release_as_warp(Ring ring, uint32_t use) {
    barrier_arrive_if(free_barrier(ring, use), arrives_for_warp());
}

#endif
