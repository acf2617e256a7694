#include "cuda/host/validate.h"

#include "base/arguments.h"
#include "base/contents.h"
#include "base/error.h"

#include <stdlib.h>

static bool is_capturing(CUstream stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cattn_driver.cuStreamIsCapturing(stream, &status);
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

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
    if (type == 0 && !is_capturing(stream))
        return FAIL(CATTN_INVALID, "%s is at %p, which is not GPU memory; it must be on GPU %d",
                    name, pointer, gpu->ordinal);
    if (type == CU_MEMORYTYPE_DEVICE && !managed && ordinal != gpu->ordinal)
        return FAIL(CATTN_INVALID, "%s is on GPU %d; it must be on GPU %d, which is where->device",
                    name, ordinal, gpu->ordinal);
    if (type == CU_MEMORYTYPE_DEVICE && !managed)
        known[page % KEPT] = tag;
    return CATTN_OK;
}

static cattn_status fetch(int32_t *to, const int32_t **array, size_t count, CUstream stream) {
    if (!*array)
        return CATTN_OK;
    CUdeviceptr from = (CUdeviceptr)(uintptr_t)*array;
    *array = to;
    CUresult result = cattn_driver.cuMemcpyDtoHAsync(to, from, count * sizeof *to, stream);
    return cattn_driver_status(result ? result : cattn_driver.cuStreamSynchronize(stream),
                               "fetch offsets or lengths for CATTN_VALIDATE");
}

static cattn_status check_contents(const char *name, Sequences side, int32_t count,
                                   CUstream stream) {
    if (!is_ragged(&side))
        return CATTN_OK;
    if (is_capturing(stream))
        return FAIL(CATTN_UNSUPPORTED, "CATTN_VALIDATE=1 must wait for the stream, which a graph "
                                       "capture forbids; unset it while capturing");
    int32_t *copy = malloc((3 * (size_t)count + 1) * sizeof *copy);
    if (!copy)
        return FAIL(CATTN_OUT_OF_MEMORY, "could not allocate a copy of %d offsets", count);
    cattn_status status = fetch(copy, &side.lengths, (size_t)count, stream);
    if (status == CATTN_OK)
        status = fetch(copy + count, &side.starts, (size_t)count, stream);
    if (status == CATTN_OK)
        status = fetch(copy + 2 * (size_t)count, &side.offsets, (size_t)count + 1, stream);
    if (status == CATTN_OK)
        status = cattn_check_sequences(name, &side, count);
    free(copy);
    return status;
}

cattn_status cattn_validate(const Problem *p, const cattn_where *where, const Gpu *gpu) {
    Argument arguments[MOST_ARGUMENTS];
    int count = cattn_list_arguments(p, where->workspace, where->workspace_bytes, arguments);
    for (int i = 0; i < count; i++)
        TRY(cattn_check_pointer(arguments[i].name, arguments[i].data, gpu, where->stream));

    const char *wanted = has_ragged_side(p) ? getenv("CATTN_VALIDATE") : NULL;
    if (!wanted || !*wanted || strcmp(wanted, "0") == 0)
        return CATTN_OK;
    TRY(check_contents("q", p->queries, p->sequences, where->stream));
    return check_contents("k", p->keys, p->sequences, where->stream);
}
