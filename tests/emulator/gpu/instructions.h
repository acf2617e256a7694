/* What the emulated GPU does for a kernel's threads. The headers in ../include call this. */
#ifndef CATTN_TESTS_EMULATOR_INSTRUCTIONS_H
#define CATTN_TESTS_EMULATOR_INSTRUCTIONS_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Of the running thread. */
typedef struct GpuPosition {
    struct {
        uint32_t x;
    } thread, block, threads, blocks;
} GpuPosition;
extern GpuPosition gpu_position;

/* The operands' types, as PTX names them. An f32 operand of a product is read as tf32. */
typedef enum GpuType { GPU_bf16, GPU_f16, GPU_f32, GPU_e4m3 } GpuType;

/* numbers.c. A narrow number is in the low bits. Rounding to e4m3 always saturates. */
float gpu_widen(GpuType type, uint32_t bits);
uint32_t gpu_round(GpuType type, float value, bool saturates);

/* memory.c */
uint32_t gpu_shared_address(const void *pointer);
void *gpu_shared_pointer(uint32_t address);
void gpu_load_shared(void *to, uint32_t address, uint32_t bytes);
void gpu_store_shared(uint32_t address, const void *from, uint32_t bytes);
void gpu_fence_async_proxy(void);

/* warp.c. gpu_gather gives each lane's value, or garbage for one that does not take part. It
 * returns those that do. */
uint32_t gpu_gather(uint32_t lanes, const char *instruction, uint64_t own, uint64_t all[32]);
void gpu_load_matrix(uint32_t pairs[4], uint32_t address, bool transposed);
void gpu_store_matrix(uint32_t address, const uint32_t pairs[4]);
void gpu_set_registers(int count, bool takes);

/* barriers.c. With 0 threads, a numbered barrier waits for all that are left. It returns whether
 * any of them voted. */
bool gpu_numbered_barrier(int number, int threads, bool waits, bool vote);
void gpu_barrier_init(uint32_t barrier, int arrivals);
void gpu_barrier_arrive(uint32_t barrier, int bytes);
void gpu_barrier_wait(uint32_t barrier, uint32_t parity);

/* copies.c. A copy from NULL gives zeros. */
void gpu_copy(uint32_t to, const void *from, uint32_t bytes);
void gpu_commit_copies(void);
void gpu_await_copies(int pending);
void gpu_arrive_after_copies(uint32_t barrier);

/* tma.c */
void gpu_tma_load(uint32_t to, const void *map, const int32_t corner[5], uint32_t barrier);
void gpu_tma_store(uint32_t from, const void *map, const int32_t corner[5]);
void gpu_tma_add(void *to, uint32_t from, uint32_t bytes);
void gpu_await_stores(void);

/* products.c. A wgmma's `a` is in `registers`, unless that is NULL. */
void gpu_mma(GpuType type, float sums[4], const uint32_t a[4], const uint32_t b[2]);
void gpu_wgmma(GpuType type, int columns, float *sums, const uint32_t *registers, uint64_t a,
               uint64_t b, bool transposed, bool adds);
void gpu_commit_products(void);
void gpu_await_products(int pending);

/* driver.c. The registers of host/markers.c, for each thread, and the launch's second parameter. */
typedef struct GpuRegisters {
    uint32_t lane[1], batch[1], head[2], row[2], column[1], factor[1], hidden[1];
    uint32_t input[64], value[64], gradient[64], dp_minus_delta[64], element[64], early[64];
    uint32_t read[1], tensor[1], sharing[1], bits[8];
    uint32_t features[1], has_slope[1], has_limbs[1], terms[1];
} GpuRegisters;
extern GpuRegisters gpu_registers[];
extern const void *gpu_second_parameter;
typedef void GpuMarkers(const char *name, GpuRegisters *registers, const char *functions);
void gpu_run_marker(const char *name);

#ifdef __cplusplus
}
#endif

#endif
