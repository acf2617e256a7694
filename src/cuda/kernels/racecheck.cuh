/* compute-sanitizer's racecheck loses the thread of three sound ways to synchronize, and would
 * report them in most kernels. A build for it (CATTN_RACECHECK) has slower ways in their place:
 *
 *     one lane arrives at an mbarrier for its warp, after __syncwarp    every lane arrives
 *     cp.async arrives at an mbarrier when it has landed                its thread waits, and
 * arrives idle warps wait at __syncthreads while partners meet elsewhere    no warp is idle
 */
#ifndef CATTN_CUDA_KERNELS_RACECHECK_CUH
#define CATTN_CUDA_KERNELS_RACECHECK_CUH

#ifndef FOR_RACECHECK
#define FOR_RACECHECK 0
#endif

#endif
