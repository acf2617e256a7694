/* A server's decode loop on a GPU. One CUDA graph appends the sequences' new tokens to a paged
 * cache and attends. It is captured once, and replayed as the lengths and the page table grow. The
 * reference back end takes the same steps on the host, and every output is held against it.
 *
 *     nvcc paged_decode.c $(pkg-config --cflags --libs cattn) -lm
 */
#include <cattn.h>
#include <cuda_runtime_api.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { SEQUENCES = 4, HEADS = 8, KV_HEADS = 2, DIM = 128, STEPS = 40 };
enum {
    PAGE_SIZE = 16,
    PAGES = 128,
    PAGES_PER_SEQUENCE = 80,
    POSITIONS = PAGES_PER_SEQUENCE * PAGE_SIZE
};

static const int32_t prompt_lengths[SEQUENCES] = {1, 15, 300, 1000};

/* What the model and the scheduler hand to each step. uint16_t holds bf16. */
typedef struct Inputs {
    uint16_t q[SEQUENCES][HEADS][DIM], k[SEQUENCES][KV_HEADS][DIM], v[SEQUENCES][KV_HEADS][DIM];
    int32_t page_table[SEQUENCES][PAGES_PER_SEQUENCE], lengths[SEQUENCES];
} Inputs;

/* The host has one of these, and the GPU another. */
typedef struct Memory {
    uint16_t k_cache[PAGES][PAGE_SIZE][KV_HEADS][DIM], v_cache[PAGES][PAGE_SIZE][KV_HEADS][DIM];
    float cos[POSITIONS][DIM / 2], sin[POSITIONS][DIM / 2], out[SEQUENCES * HEADS * DIM];
    Inputs inputs;
} Memory;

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

/* ---- One step, on either side ---------------------------------------------------------------- */

static cattn_attention describe(Memory *memory) {
    return (cattn_attention){
        .size = sizeof(cattn_attention),
        .q = cattn_dense(memory->inputs.q, CATTN_BF16, SEQUENCES, 1, HEADS, DIM),
        .k = cattn_dense(memory->k_cache, CATTN_BF16, PAGES, PAGE_SIZE, KV_HEADS, DIM),
        .v = cattn_dense(memory->v_cache, CATTN_BF16, PAGES, PAGE_SIZE, KV_HEADS, DIM),
        .out = cattn_dense(memory->out, CATTN_F32, SEQUENCES, 1, HEADS, DIM),
        .k_lengths = memory->inputs.lengths,
        .causal = true,
        .has_cache = true,
        .page_table = memory->inputs.page_table[0],
        .pages_per_sequence = PAGES_PER_SEQUENCE,
    };
}

/* The lengths count the new tokens already. The append turns k on its way, and q in place. */
static void append_and_attend(Memory *memory, const cattn_where *where) {
    cattn_attention problem = describe(memory);
    cattn_new_tokens tokens = {
        .size = sizeof tokens,
        .k = cattn_dense(memory->inputs.k, CATTN_BF16, SEQUENCES, 1, KV_HEADS, DIM),
        .v = cattn_dense(memory->inputs.v, CATTN_BF16, SEQUENCES, 1, KV_HEADS, DIM),
        .cos = cattn_dense(memory->cos, CATTN_F32, 1, POSITIONS, 1, DIM / 2),
        .sin = cattn_dense(memory->sin, CATTN_F32, 1, POSITIONS, 1, DIM / 2),
        .rotated_q = problem.q,
    };
    check(cattn_append(&problem, &tokens, where));
    check(cattn_forward(&problem, where));
}

/* ---- The host: a stand-in for a model and a scheduler ---------------------------------------- */

static Memory host;

static void randomize(void *halves, size_t bytes) {
    static uint32_t state;
    for (size_t i = 0; i < bytes / sizeof(uint16_t); i++) {
        state = state * 1664525 + 1013904223;
        float value = (float)state * 0x1p-30F - 2;
        check(cattn_convert((uint16_t *)halves + i, CATTN_BF16, &value, CATTN_F32, 1));
    }
}

/* A sequence gets a page when it needs one. Until then, the table's entry may hold anything. */
static void grow(int sequence) {
    static int32_t pages_in_use;
    int32_t row = host.inputs.lengths[sequence]++;
    if (row % PAGE_SIZE == 0) {
        require(pages_in_use < PAGES, "the cache is full");
        host.inputs.page_table[sequence][row / PAGE_SIZE] = pages_in_use++;
    }
}

/* As if the prompts had been read. */
static void start_host(void) {
    randomize(host.k_cache, sizeof host.k_cache);
    randomize(host.v_cache, sizeof host.v_cache);
    for (int sequence = 0; sequence < SEQUENCES; sequence++)
        while (host.inputs.lengths[sequence] < prompt_lengths[sequence])
            grow(sequence);
    for (int position = 0; position < POSITIONS; position++) {
        for (int pair = 0; pair < DIM / 2; pair++) {
            double angle = position * pow(10000, -2.0 * pair / DIM);
            host.cos[position][pair] = (float)cos(angle);
            host.sin[position][pair] = (float)sin(angle);
        }
    }
}

static void choose_next_tokens(void) {
    randomize(host.inputs.q, sizeof host.inputs.q);
    randomize(host.inputs.k, sizeof host.inputs.k);
    randomize(host.inputs.v, sizeof host.inputs.v);
    for (int sequence = 0; sequence < SEQUENCES; sequence++)
        grow(sequence);
}

/* Each row's L2 error may be 1% of its size, for the GPU rounds the weights to bf16. */
static void compare_with_reference(const float *out) {
    append_and_attend(&host,
                      &(cattn_where){.size = sizeof(cattn_where), .backend = CATTN_REFERENCE});
    for (int row = 0; row < SEQUENCES * HEADS; row++) {
        double error = 0, size = 0;
        for (int i = row * DIM; i < (row + 1) * DIM; i++) {
            error += pow(out[i] - host.out[i], 2);
            size += pow(host.out[i], 2);
        }
        require(sqrt(error / size) <= 0.01, "the GPU's output differs from the reference's");
    }
}

/* ---- The GPU --------------------------------------------------------------------------------- */

static cudaGraphExec_t capture_step(Memory *gpu, const cattn_where *where) {
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    check_cuda(cudaStreamBeginCapture(where->stream, cudaStreamCaptureModeGlobal));
    append_and_attend(gpu, where);
    check_cuda(cudaStreamEndCapture(where->stream, &graph));
    check_cuda(cudaGraphInstantiate(&replay, graph, 0));
    check_cuda(cudaGraphDestroy(graph));
    return replay;
}

int main(void) {
    cudaStream_t stream;
    Memory *gpu;
    check_cuda(cudaStreamCreate(&stream));
    check_cuda(cudaMalloc((void **)&gpu, sizeof *gpu));
    start_host();
    check_cuda(cudaMemcpyAsync(gpu, &host, sizeof host, cudaMemcpyHostToDevice, stream));

    /* A plan never reads the lengths, so this workspace serves every step. */
    cattn_where where = {.size = sizeof where, .backend = CATTN_CUDA, .stream = stream};
    cattn_attention problem = describe(gpu);
    cattn_plan plan = {.size = sizeof plan};
    check(cattn_plan_forward(&problem, &where, &plan));
    where.workspace_bytes = plan.workspace_bytes;
    if (plan.workspace_bytes)
        check_cuda(cudaMalloc(&where.workspace, plan.workspace_bytes));

    cudaGraphExec_t replay = NULL;
    for (int step = 0; step < STEPS; step++) {
        choose_next_tokens();
        check_cuda(cudaMemcpyAsync(&gpu->inputs, &host.inputs, sizeof host.inputs,
                                   cudaMemcpyHostToDevice, stream));
        if (replay) {
            check_cuda(cudaGraphLaunch(replay, stream));
        } else { /* the first step loads the kernels, which a capture should not do */
            append_and_attend(gpu, &where);
            replay = capture_step(gpu, &where);
        }
        float out[SEQUENCES * HEADS * DIM];
        check_cuda(cudaMemcpyAsync(out, gpu->out, sizeof out, cudaMemcpyDeviceToHost, stream));
        check_cuda(cudaStreamSynchronize(stream));
        compare_with_reference(out);
    }

    printf("kernel: %s\n%d steps agree with the reference; lengths:", plan.kernel, STEPS);
    for (int sequence = 0; sequence < SEQUENCES; sequence++)
        printf(" %d", host.inputs.lengths[sequence]);
    printf("\n");

    check_cuda(cudaGraphExecDestroy(replay));
    check_cuda(cudaFree(where.workspace));
    check_cuda(cudaFree(gpu));
    check_cuda(cudaStreamDestroy(stream));
    return 0;
}
