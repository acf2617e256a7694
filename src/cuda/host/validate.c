#include "cuda/host/validate.h"

#include "base/arguments.h"
#include "base/contents.h"
#include "base/error.h"

#include <stdlib.h>

cattn_status cattn_check_pointer(const char *name, const void *pointer, const Gpu *gpu,
                                 CUstream stream) {
    /* GPU memory is mapped in pages of 2 MiB. Those that this thread has lately found on the right
     * GPU are not looked up again; at worst, a pointer into one that was since freed gets by. */
    enum { PAGE_BITS = 21, KEPT = 16 };
    static _Thread_local uint64_t known[KEPT];
    uint64_t page = (uintptr_t)pointer >> PAGE_BITS, tag = page << PAGE_BITS | (gpu->ordinal + 1);
    if (known[page % KEPT] == tag)
        return CATTN_OK;

    unsigned type = 0, managed = 0;
    int ordinal = 0;
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                        CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    void *values[] = {&type, &managed, &ordinal};
    TRY(cattn_driver_status(
        cattn_driver.cuPointerGetAttributes(3, attributes, values, (CUdeviceptr)(uintptr_t)pointer),
        "look up a pointer"));
    /* What a graph allocates for itself has no memory behind it until the graph runs. */
    if (type == 0 && !cattn_is_capturing(stream))
        return FAIL(CATTN_INVALID, "{%s} is at %p, which is not GPU memory; it must be on GPU %d",
                    name, pointer, gpu->ordinal);
    if (type == CU_MEMORYTYPE_DEVICE && !managed && ordinal != gpu->ordinal)
        return FAIL(CATTN_INVALID,
                    "{%s} is on GPU %d; it must be on GPU %d, which is {where->device}", name,
                    ordinal, gpu->ordinal);
    if (type == CU_MEMORYTYPE_DEVICE && !managed)
        known[page % KEPT] = tag;
    return CATTN_OK;
}

static cattn_status check_pointers(const Argument *arguments, int count, const Gpu *gpu,
                                   CUstream stream) {
    for (int i = 0; i < count; i++)
        TRY(cattn_check_pointer(arguments[i].name, arguments[i].data, gpu, stream));
    return CATTN_OK;
}

static bool wants_contents_checked(void) {
    const char *wanted = getenv("CATTN_VALIDATE");
    return wanted && *wanted && strcmp(wanted, "0") != 0;
}

/* Host copies of a call's arrays. After a failure, fetching does nothing. */
typedef struct Copies {
    CUstream stream;
    cattn_status status;
    void *blocks[MOST_ARGUMENTS];
    int count;
} Copies;

static void *fetch(Copies *copies, const void *from, int64_t bytes) {
    if (!from || copies->status != CATTN_OK)
        return NULL;
    void *to = copies->blocks[copies->count++] = malloc((size_t)bytes + 1);
    if (!to) {
        copies->status = FAIL(CATTN_OUT_OF_MEMORY,
                              "could not allocate %lld bytes for CATTN_VALIDATE", (long long)bytes);
    } else if (cattn_is_capturing(copies->stream)) {
        copies->status =
            FAIL(CATTN_UNSUPPORTED, "CATTN_VALIDATE=1 must wait for the stream, which a graph "
                                    "capture forbids; unset it while capturing");
    } else if (bytes > 0) {
        CUresult result = cattn_driver.cuMemcpyDtoHAsync(to, (CUdeviceptr)(uintptr_t)from,
                                                         (size_t)bytes, copies->stream);
        copies->status =
            cattn_driver_status(result ? result : cattn_driver.cuStreamSynchronize(copies->stream),
                                "fetch an array for CATTN_VALIDATE");
    }
    return to;
}

static void fetch_integers(Copies *copies, const int32_t **array, bool is_int64, int64_t count) {
    *array = fetch(copies, *array, bytes_of_integers(is_int64, count));
}

static void fetch_side(Copies *copies, Sequences *side, int32_t sequences) {
    fetch_integers(copies, &side->offsets, side->int64_offsets, sequences + 1);
    fetch_integers(copies, &side->lengths, side->int64_lengths, sequences);
    fetch_integers(copies, &side->starts, side->int64_starts, sequences);
}

/* Strides may be negative, so this takes all from the lowest element to the highest. */
static void fetch_scales(Copies *copies, cattn_tensor *scales) {
    if (is_empty(scales))
        return;
    int64_t lowest = 0, highest = 0;
    for (int axis = 0; axis < AXES; axis++) {
        int64_t reach = (scales->shape[axis] - 1) * scales->stride[axis];
        lowest += min64(reach, 0);
        highest += max64(reach, 0);
    }
    float *copy = fetch(copies, (float *)scales->data + lowest,
                        (highest - lowest + 1) * (int64_t)sizeof(float));
    scales->data = copy ? copy - lowest : NULL;
}

static cattn_status discard(Copies *copies, cattn_status status) {
    for (int i = 0; i < copies->count; i++)
        free(copies->blocks[i]);
    return status;
}

static cattn_status check_copy_of_problem(Problem p, Copies *copies) {
    p.pages.table =
        fetch(copies, p.pages.table, cattn_page_table_bytes(&p.pages, &p.keys, p.sequences));
    fetch_side(copies, &p.queries, p.sequences);
    fetch_side(copies, &p.keys, p.sequences);
    fetch_scales(copies, &p.q_scale);
    fetch_scales(copies, &p.k_scale);
    fetch_scales(copies, &p.v_scale);
    TRY(copies->status);
    return cattn_check_contents(&p);
}

cattn_status cattn_validate(const Problem *p, const cattn_where *where, const Gpu *gpu) {
    if (p->append)
        TRY(cattn_validate_append(p->append, gpu, where->stream));
    Argument arguments[MOST_ARGUMENTS];
    int count = cattn_list_arguments(p, where->workspace, where->workspace_bytes, arguments);
    TRY(check_pointers(arguments, count, gpu, where->stream));
    if (!(has_ragged_side(p) || p->has_cache || has_fp8_queries(p)) || !wants_contents_checked())
        return CATTN_OK;
    Copies copies = {.stream = where->stream};
    return discard(&copies, check_copy_of_problem(*p, &copies));
}

static cattn_status check_copy_of_append(Append append, Copies *copies) {
    Arrivals *a = &append.arrivals;
    a->pages.table = fetch(copies, a->pages.table,
                           cattn_page_table_bytes(&a->pages, &a->keys, append.sequences));
    fetch_side(copies, &a->tokens, append.sequences);
    fetch_side(copies, &a->keys, append.sequences);
    fetch_integers(copies, &a->slots, a->int64_slots, append.k.shape[BATCH] * a->tokens.tokens);
    fetch_integers(copies, &a->positions, a->int64_positions,
                   append.k.shape[BATCH] * a->tokens.tokens);
    fetch_scales(copies, &append.k_scale);
    fetch_scales(copies, &append.v_scale);
    TRY(copies->status);
    return cattn_check_append_contents(&append);
}

cattn_status cattn_validate_append(const Append *append, const Gpu *gpu, CUstream stream) {
    Argument arguments[MOST_ARGUMENTS];
    TRY(check_pointers(arguments, cattn_list_append_arguments(append, arguments), gpu, stream));
    Copies copies = {.stream = stream};
    return wants_contents_checked() ? discard(&copies, check_copy_of_append(*append, &copies))
                                    : CATTN_OK;
}

cattn_status cattn_validate_quantization(const Quantization *q, const Gpu *gpu, CUstream stream) {
    Argument arguments[MOST_ARGUMENTS];
    return check_pointers(arguments, cattn_list_quantization_arguments(q, arguments), gpu, stream);
}

cattn_status cattn_validate_mask_mod(const Problem *p, void *summary, const Gpu *gpu,
                                     CUstream stream) {
    Argument arguments[MOST_ARGUMENTS];
    return check_pointers(arguments, cattn_list_mask_mod_arguments(p, summary, 1, arguments), gpu,
                          stream);
}

cattn_status cattn_validate_merge(const Merge *merge, const Gpu *gpu, CUstream stream) {
    Argument arguments[MOST_ARGUMENTS];
    return check_pointers(arguments, cattn_list_merge_arguments(merge, arguments), gpu, stream);
}
