/* compute-sanitizer's racecheck loses the thread of three sound ways to synchronize, and would
 * report them in most kernels (see docs/testing.md). So in a build for it, CATTN_RACECHECK:
 *
 *   - every lane arrives at an mbarrier, not one for its warp;
 *   - a thread awaits its cp.async and then arrives, where the copy would arrive by itself;
 *   - no warp that has partners is idle.
 */
#ifndef CATTN_CUDA_KERNELS_RACECHECK_CUH
#define CATTN_CUDA_KERNELS_RACECHECK_CUH

#ifndef FOR_RACECHECK
#define FOR_RACECHECK 0
#endif

#endif
