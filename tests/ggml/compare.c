/* compare BACKEND THREADS: runs attention through ggml's scheduler with the back end loaded, and
 * compares it with ggml's own on the same numbers in f32. Prints a line for each case. */
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <ggml.h>
#include <glob.h>
#include <malloc.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Every allocation in the process passes through here, on its way to glibc. */
static atomic_int allocations;

void *__libc_malloc(size_t size);                     // NOLINT(bugprone-reserved-identifier)
void *__libc_memalign(size_t alignment, size_t size); // NOLINT(bugprone-reserved-identifier)

__attribute__((visibility("default"))) void *malloc(size_t size) {
    allocations++;
    return __libc_malloc(size);
}

/* libgomp takes its teams from here. */
__attribute__((visibility("default"))) void *memalign(size_t alignment, size_t size) {
    allocations++;
    return __libc_memalign(alignment, size);
}

/* ---- The cases ------------------------------------------------------------------------------- */

/* Where a number lies in the mask. The query stands at `position` among the keys. */
typedef struct Place {
    int key, query, position, head, sequence;
} Place;

typedef float Mask(Place at);

static float only_if(bool is_visible) {
    return is_visible ? 0 : -INFINITY;
}

static float causal(Place at) {
    return only_if(at.key <= at.position);
}

static float window(Place at) {
    return causal(at) + only_if(at.key > at.position - 150);
}

static float left_padded(Place at) {
    return causal(at) + only_if(at.key >= 20 + at.sequence);
}

static float bidirectional(Place at) {
    return only_if(at.key >= 3 && at.key < at.position - at.query);
}

static float prefix_then_causal(Place at) {
    return only_if(at.key <= at.position || at.key <= at.position - at.query + 5);
}

static float uneven_windows(Place at) {
    return causal(at) + only_if(at.key > at.position - 50 - at.sequence);
}

static float one_pair_hidden(Place at) {
    return causal(at) + only_if(at.query != 7 || at.key != 130);
}

static float one_pair_biased(Place at) {
    return causal(at) + (at.query == 7 && at.key == 130 ? 3.0F : 0);
}

static float holes(Place at) {
    return causal(at) + only_if(at.key % 7 != 3 && at.key / 40 != 2);
}

static float interleaved(Place at) {
    return causal(at) + only_if(at.key % 5 == at.query % 5);
}

static float some_rows_empty(Place at) {
    return causal(at) + only_if(at.query % 3 != 1 && at.sequence != 1);
}

static float distances(Place at) {
    return holes(at) - (float)abs(at.position - at.key);
}

static float by_head(Place at) {
    return causal(at) + only_if((at.key + at.head) % 3 != 0);
}

/* Zeros stand for: 6 heads on 2, of width 64, 1 query, 320 keys, 1 sequence, and a cache in f32. */
typedef struct Case {
    const char *name;
    Mask *mask;
    int queries, keys, heads, kv_heads, dim, sequences, mask_heads, mask_sequences, mask_padding;
    int latent_dim; /* v is so many of k's columns */
    enum ggml_type k_type, v_type;
    float max_bias, softcap;
    bool has_sinks, has_rows, is_sparse;
} Case;

#define CACHE(k, v) .k_type = GGML_TYPE_##k, .v_type = GGML_TYPE_##v

static const Case cases[] = {
    {"no mask", NULL, .queries = 40, CACHE(F16, F16)},
    {"generation", causal, CACHE(F16, F16)},
    {"prompt", causal, .queries = 70, CACHE(F16, F16)},
    {"long prompt", causal, .queries = 130, .keys = 600, .heads = 2, .dim = 32},
    {"padded mask", causal, .queries = 5, .sequences = 2, .mask_padding = 59},
    {"streams", causal, .queries = 3, .sequences = 3, CACHE(F16, F16)},
    {"streams with one mask", holes, .queries = 3, .sequences = 4, .mask_sequences = 2},
    {"streams with one causal mask", causal, .sequences = 4, .mask_sequences = 2},
    {"window", window, .queries = 140, .heads = 2, .sequences = 2, .dim = 32},
    {"left padding", left_padded, .queries = 20, .sequences = 2},
    {"bidirectional", bidirectional, .queries = 20, .sequences = 2},
    {"prefix", prefix_then_causal, .queries = 20},
    {"uneven windows", uneven_windows, .queries = 4, .sequences = 2},
    {"one pair hidden", one_pair_hidden, .queries = 20},
    {"one pair biased", one_pair_biased, .queries = 20},
    {"holes in generation", holes, CACHE(F16, F16)},
    {"holes in a prompt", holes, .queries = 40, .sequences = 2, CACHE(F16, F16)},
    {"interleaved sequences", interleaved, .queries = 5, .keys = 1600},
    {"empty rows", some_rows_empty, .queries = 5, .sequences = 2, .has_sinks = true},
    {"soft cap and sinks", causal, .queries = 20, .softcap = 2, .has_sinks = true},
    {"ALiBi in generation", distances, .max_bias = 8, .sequences = 2, .has_sinks = true},
    {"ALiBi in a prompt", distances, .queries = 90, .heads = 12, .kv_heads = 4, .dim = 32,
     .max_bias = 8, .softcap = 5, .has_sinks = true},
    {"a mask for each head", by_head, .queries = 4, .mask_heads = 6},
    {"repeating masks", by_head, .queries = 4, .mask_heads = 2},
    {"latent", causal, .queries = 2, .heads = 16, .kv_heads = 1, .dim = 576, .latent_dim = 512,
     CACHE(F16, F16)},
    {"bf16 generation", causal, CACHE(BF16, BF16)},
    {"bf16 prompt", causal, .queries = 40, CACHE(BF16, BF16)},
    {"q8_0 generation", causal, .sequences = 2, CACHE(Q8_0, Q8_0)},
    {"q8_0 prompt", causal, .queries = 40, CACHE(Q8_0, Q8_0)},
    {"q8_0 latent", holes, .heads = 4, .kv_heads = 1, .dim = 576, .latent_dim = 512,
     CACHE(Q8_0, Q8_0)},
    {"q4_0 prompt", holes, .queries = 20, CACHE(Q4_0, Q4_0)},
    {"q8_0 and q4_0", window, CACHE(Q8_0, Q4_0)},
    {"q8_0 and f16", distances, .queries = 20, .max_bias = 4, CACHE(Q8_0, F16)},
    {"q5_0", NULL, CACHE(Q5_0, Q5_0)},
#if HAS_ROWS
    {"rows in generation", causal, .sequences = 3, .has_rows = true, CACHE(F16, F16)},
    {"rows in a prompt", window, .queries = 30, .sequences = 2, .has_rows = true},
    {"rows with holes", holes, .queries = 3, .sequences = 2, .has_rows = true, CACHE(Q8_0, Q8_0)},
#endif
#if HAS_SPARSE_MASKS
    {"sparse", interleaved, .queries = 66, .keys = 1600, .heads = 2, .dim = 32, .is_sparse = true},
#endif
};

static Case with_defaults(Case c) {
    int *fields[] = {&c.queries, &c.keys,      &c.heads,     &c.kv_heads,
                     &c.dim,     &c.sequences, &c.mask_heads};
    const int defaults[] = {1, 320, 6, 2, 64, 1, 1};
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        *fields[i] = *fields[i] ? *fields[i] : defaults[i];
    c.mask_sequences = c.mask_sequences ? c.mask_sequences : c.sequences;
    return c;
}

/* ---- A case's graph -------------------------------------------------------------------------- */

typedef struct ggml_tensor Tensor;

typedef struct Inputs {
    Tensor *q, *mask, *sinks, *rows;
    Tensor *k, *v, *clean_k, *clean_v; /* [dim, kv_heads, keys, sequences], as in llama.cpp */
} Inputs;

static Inputs new_inputs(struct ggml_context *context, Case c) {
    int64_t cache[] = {c.dim, c.kv_heads, c.keys, c.sequences};
    Inputs in = {
        .q = ggml_new_tensor_4d(context, GGML_TYPE_F32, c.dim, c.heads, c.queries, c.sequences),
        .k = ggml_new_tensor(context, c.k_type, 4, cache),
        .v = ggml_new_tensor(context, c.v_type, 4, cache),
        .clean_k = ggml_new_tensor(context, GGML_TYPE_F32, 4, cache),
        .clean_v = ggml_new_tensor(context, GGML_TYPE_F32, 4, cache)};
    if (c.mask)
        in.mask = ggml_new_tensor_4d(context, GGML_TYPE_F16, c.keys, c.queries + c.mask_padding,
                                     c.mask_heads, c.mask_sequences);
    if (c.has_sinks)
        in.sinks = ggml_new_tensor_1d(context, GGML_TYPE_F32, c.heads);
    if (c.has_rows)
        in.rows = ggml_new_tensor_2d(context, GGML_TYPE_I32, c.keys, c.sequences);
    return in;
}

static Tensor *cache_view(struct ggml_context *context, Case c, Tensor *cache, int dim) {
    return ggml_view_4d(context, cache, dim, c.has_rows ? c.keys * c.sequences : c.keys, c.kv_heads,
                        c.has_rows ? 1 : c.sequences, cache->nb[2], cache->nb[1], cache->nb[3], 0);
}

static struct ggml_cgraph *new_graph(struct ggml_context *context, Case c, const Inputs *in,
                                     Tensor *k, Tensor *v) {
    Tensor *q = ggml_permute(context, in->q, 0, 2, 1, 3), *out = NULL;
    v = cache_view(context, c, c.latent_dim ? k : v, c.latent_dim ? c.latent_dim : c.dim);
    k = cache_view(context, c, k, c.dim);
    float scale = 3 / sqrtf((float)c.dim);
#if HAS_ROWS
    if (c.has_rows)
        out = ggml_flash_attn_ext_rows(context, q, k, v, in->mask, in->rows, scale, c.max_bias,
                                       c.softcap);
#endif
    if (!out)
        out = ggml_flash_attn_ext(context, q, k, v, in->mask, scale, c.max_bias, c.softcap);
#if HAS_SPARSE_MASKS
    ggml_flash_attn_ext_set_n_kv_max(out, c.is_sparse ? c.keys / 5 : 0);
#endif
    ggml_flash_attn_ext_add_sinks(out, in->sinks);
    struct ggml_cgraph *graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, out);
    return graph;
}

/* ---- Its numbers ----------------------------------------------------------------------------- */

static void fill(Tensor *tensor) {
    static uint32_t state = 1;
    for (int64_t i = 0; tensor && i < ggml_nelements(tensor); i++) {
        state = state * 1664525 + 1013904223;
        ((float *)tensor->data)[i] = (float)(state >> 8) * 0x1p-23F - 1;
    }
}

/* The clean copy gets the cache's rounded values. The cache gets NaN in each row that is unseen. */
static void fill_cache(Tensor *cache, Tensor *clean, const bool is_seen[]) {
    fill(clean);
    ggml_quantize_chunk(cache->type, clean->data, cache->data, 0, ggml_nrows(cache), cache->ne[0],
                        NULL);
    if (cache->type != GGML_TYPE_F32)
        ggml_get_type_traits(cache->type)
            ->to_float(cache->data, clean->data, ggml_nelements(cache));
    for (int64_t row = 0; row < cache->ne[2] * cache->ne[3]; row++)
        if (!is_seen[row])
            memset((char *)cache->data + row * cache->nb[2], 0xff, cache->nb[2]);
}

static int sequence_length(Case c, int sequence, int step) {
    return c.keys - 37 - 11 * (sequence % c.mask_sequences) + step;
}

/* Fills one sequence's mask and list of rows, in which the sequences take the rows in turn. */
static void fill_sequence(Case c, const Inputs *in, int sequence, int step, bool is_seen[]) {
    int length = sequence_length(c, sequence, step);
    Place at = {.sequence = sequence % c.mask_sequences};
    for (at.key = 0; at.key < c.keys; at.key++) {
        int row = c.has_rows ? at.key * c.sequences + sequence : sequence * c.keys + at.key;
        if (c.has_rows)
            ((int32_t *)in->rows->data)[sequence * c.keys + at.key] = at.key < length ? row : -1;
        is_seen[row] = !c.mask;
        for (at.head = 0; c.mask && at.head < c.mask_heads; at.head++)
            for (at.query = 0; at.query < c.queries; at.query++) {
                at.position = length - c.queries + at.query;
                ggml_set_f32_nd(in->mask, at.key, at.query, at.head, at.sequence, c.mask(at));
                is_seen[row] |= isfinite(c.mask(at));
            }
    }
}

static void fill_inputs(Case c, const Inputs *in, int step) {
    bool is_seen[c.sequences * c.keys];
    for (int sequence = 0; sequence < c.sequences; sequence++)
        fill_sequence(c, in, sequence, step, is_seen);
    fill(in->q);
    fill(in->sinks);
    fill_cache(in->k, in->clean_k, is_seen);
    fill_cache(in->v, in->clean_v, is_seen);
}

/* ---- Running it ------------------------------------------------------------------------------ */

/* NaN counts as infinite. */
static float largest_difference(const Tensor *a, const Tensor *b) {
    float largest = 0;
    for (int64_t i = 0; i < ggml_nelements(a); i++) {
        float difference = fabsf(((const float *)a->data)[i] - ((const float *)b->data)[i]);
        largest = isnan(difference) ? INFINITY : fmaxf(largest, difference);
    }
    return largest;
}

/* Like llama.cpp, it computes one graph again and again, with a longer context in the same mask. */
static void run_case(Case c, ggml_backend_t backends[2]) {
    struct ggml_context *context = ggml_init((struct ggml_init_params){1 << 20, NULL, true});
    Inputs in = new_inputs(context, c);
    struct ggml_cgraph *reference = new_graph(context, c, &in, in.clean_k, in.clean_v);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(context, backends[1]);
    struct ggml_cgraph *graph = new_graph(context, c, &in, in.k, in.v);
    Tensor *out = ggml_graph_node(graph, -1);
    ggml_backend_sched_t scheduler = ggml_backend_sched_new(backends, NULL, 2, 64, false, true);
    GGML_ASSERT(buffer && ggml_backend_sched_alloc_graph(scheduler, graph));

    float error = 0;
    int later_allocations = 0;
    for (int step = 0; step < 2; step++) {
        fill_inputs(c, &in, step);
        GGML_ASSERT(ggml_backend_graph_compute(backends[1], reference) == GGML_STATUS_SUCCESS);
        allocations = 0;
        GGML_ASSERT(ggml_backend_sched_graph_compute(scheduler, graph) == GGML_STATUS_SUCCESS);
        later_allocations = allocations;
        error = fmaxf(error, largest_difference(out, ggml_graph_node(reference, -1)));
    }
    printf("%s,%s,%g,%d\n", c.name,
           ggml_backend_name(ggml_backend_sched_get_tensor_backend(scheduler, out)), error,
           later_allocations);
    ggml_backend_sched_free(scheduler);
    ggml_backend_buffer_free(buffer);
    ggml_free(context);
}

int main(int count, char **arguments) {
    ggml_backend_reg_t entry = count == 3 ? ggml_backend_load(arguments[1]) : NULL;
    if (!entry)
        return 1;
    ggml_backend_t backends[] = {ggml_backend_init_by_name("cattn", NULL), ggml_backend_cpu_init()};
    int threads = (int)strtol(arguments[2], NULL, 10);
    void *set_threads = ggml_backend_reg_get_proc_address(entry, "ggml_backend_set_n_threads");
    /* llama.cpp tells a model's instance, but not that of its projector. */
    ggml_backend_t told = ggml_backend_init_by_name("cattn", NULL);
    ((ggml_backend_set_n_threads_t)(uintptr_t)set_threads)(told, threads);
    ggml_backend_cpu_set_n_threads(backends[1], threads);

    puts("case,backend,error,allocations");
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        run_case(with_defaults(cases[i]), backends);
    glob_t tasks;
    GGML_ASSERT(glob("/proc/self/task/*", 0, NULL, &tasks) == 0 && (int)tasks.gl_pathc == threads);
    globfree(&tasks);
    ggml_backend_free(told);
    ggml_backend_free(backends[0]);
    ggml_backend_free(backends[1]);
    return 0;
}
