/* Causal, grouped-query attention in bf16 on a GPU, with memory and a stream from the CUDA runtime.
 *
 *     nvcc attention_gpu.c $(pkg-config --cflags --libs cattn)
 */
#include <cattn.h>
#include <cuda_runtime_api.h>

#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 4096, HEADS = 8, KV_HEADS = 2, DIM = 128 };

static void require(bool ok, const char *reason) {
    if (!ok) {
        fprintf(stderr, "%s\n", reason);
        exit(1);
    }
}

static void check_cuda(cudaError_t error) {
    require(error == cudaSuccess, cudaGetErrorString(error));
}

static void check(cattn_status status) {
    require(status == CATTN_OK, cattn_last_error());
}

/* A tensor [1, TOKENS, heads, DIM] on the GPU, in which every element of token t is t * slope. */
static cattn_tensor ramp(int heads, float slope) {
    static float floats[TOKENS * HEADS * DIM];
    static uint16_t halves[TOKENS * HEADS * DIM];
    size_t count = 0;
    for (int token = 0; token < TOKENS; token++)
        for (int i = 0; i < heads * DIM; i++)
            floats[count++] = (float)token * slope;
    check(cattn_convert(halves, CATTN_BF16, floats, CATTN_F32, count));

    void *data;
    check_cuda(cudaMalloc(&data, count * sizeof *halves));
    check_cuda(cudaMemcpy(data, halves, count * sizeof *halves, cudaMemcpyHostToDevice));
    return cattn_dense(data, CATTN_BF16, 1, TOKENS, heads, DIM);
}

int main(void) {
    cudaStream_t stream;
    check_cuda(cudaStreamCreate(&stream));
    cattn_where where = {.size = sizeof where, .backend = CATTN_CUDA, .stream = stream};

    /* All keys are alike, so each token gets the mean of the values up to its own: t / 2. */
    cattn_attention problem = {
        .size = sizeof problem,
        .q = ramp(HEADS, 1),
        .k = ramp(KV_HEADS, 0),
        .v = ramp(KV_HEADS, 1),
        .out = ramp(HEADS, 0),
        .causal = true,
    };

    /* A GPU call never allocates: ask what workspace it needs. */
    cattn_plan plan = {.size = sizeof plan};
    check(cattn_plan_forward(&problem, &where, &plan));
    where.workspace_bytes = plan.workspace_bytes;
    if (plan.workspace_bytes)
        check_cuda(cudaMalloc(&where.workspace, plan.workspace_bytes));

    check(cattn_forward(&problem, &where)); /* returns once the work is on the stream */
    check_cuda(cudaStreamSynchronize(stream));

    printf("kernel: %s\n", plan.kernel);
    for (int token = 2; token < TOKENS; token *= 8) {
        uint16_t half;
        float value;
        const uint16_t *row = (uint16_t *)problem.out.data + token * problem.out.stride[1];
        check_cuda(cudaMemcpy(&half, row, sizeof half, cudaMemcpyDeviceToHost));
        check(cattn_convert(&value, CATTN_F32, &half, CATTN_BF16, 1));
        printf("token %d: %g\n", token, value);
    }

    void *memory[] = {problem.q.data, problem.k.data, problem.v.data, problem.out.data,
                      where.workspace};
    for (size_t i = 0; i < sizeof memory / sizeof *memory; i++)
        check_cuda(cudaFree(memory[i]));
    check_cuda(cudaStreamDestroy(stream));
    return 0;
}
