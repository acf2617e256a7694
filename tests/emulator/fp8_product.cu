/* For test_fp8_instructions.py: sums [64, 16] = a [64, 128] b [16, 128]^T, all rounded to e4m3. */
#include "cuda/kernels/swizzle.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/wgmma.cuh"

#define COLUMNS 16

typedef struct Params {
    const float2 *rows; /* of a, and then of b */
    float *sums;
    int64_t from_registers;
} Params;

extern "C" __global__ void KERNEL(const __grid_constant__ Params params) {
    extern __shared__ __align__(1024) char memory[];
    uint32_t a = shared_address(memory), b = a + 64 * BOX_ROW_BYTES;
    for (int word = threadIdx.x; word < (64 + COLUMNS) * 32; word += blockDim.x) {
        float2 low = params.rows[2 * word], high = params.rows[2 * word + 1];
        store_word(a + element_offset(0, 0, 0, word / 32, word % 32 * 2),
                   round_to_e4m3_pair(low.x, low.y) | round_to_e4m3_pair(high.x, high.y) << 16);
    }
    fence_async_proxy();
    __syncthreads();

    int row = threadIdx.x / 32 * 16;
    float sums[COLUMNS / 2];
    uint32_t held[4][4];
    for (int step = 0; step < 4; step++)
        load_matrix(held[step], a + matrix_offset(64, row, 16 * step));
    wgmma_fence();
    for (int step = 0; step < 4; step++) {
        uint32_t left = wgmma_descriptor(a + 32 * step, 16);
        uint32_t right = wgmma_descriptor(b + 32 * step, 16);
        if (params.from_registers)
            WGMMA_FP8_FROM_REGISTERS(COLUMNS, sums, held[step], right, step > 0);
        else
            WGMMA_FP8_FROM_SHARED(COLUMNS, sums, left, right, step > 0);
    }
    wgmma_commit();
    await_products(0);
    for (int i = 0; i < COLUMNS / 2; i++)
        params.sums[(row + row_of_side(side_of(i))) * COLUMNS + lane_column() + column_of(i)] =
            sums[i];
}
