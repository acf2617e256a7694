/* A CUDA driver that refuses calls out of order and reports leaks. Any graph runs for 1 ms. */
#include "fake_gpu.h"

#include <cuda.h>

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool initialised, current, capturing;
static int alive, milliseconds;

static CUresult ready(void) {
    if (!current)
        return CUDA_ERROR_INVALID_CONTEXT;
    return capturing ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

static void *create(size_t bytes) {
    alive++;
    return aligned_alloc(256, (bytes / 256 + 1) * 256);
}

static CUresult destroy(void *handle) {
    alive--;
    free(handle);
    return ready();
}

#define CREATE(handle) (*(handle) = create(sizeof(int)), ready())

CUresult cuGetErrorString(CUresult error, const char **pStr) {
    *pStr = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "illegal address" : "misuse";
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned Flags) {
    initialised = Flags == 0;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return initialised ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev) {
    *pctx = (CUcontext)&initialised;
    return dev == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
    if (alive)
        fprintf(stderr, "%d objects leaked on device %d\n", alive, dev);
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
    current = ctx == (CUcontext)&initialised;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize) {
    *dptr = other_address((uintptr_t)create(bytesize));
    return bytesize ? ready() : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemFree(CUdeviceptr dptr) {
    return destroy((void *)other_address(dptr));
}

CUresult cuMemcpyHtoD(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount) {
    if (!dstDevice)
        return CUDA_ERROR_INVALID_VALUE;
    memcpy((void *)other_address(dstDevice), srcHost, ByteCount);
    return ready();
}

CUresult cuMemcpyDtoH(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount) {
    if (!srcDevice)
        return CUDA_ERROR_INVALID_VALUE;
    memcpy(dstHost, (void *)other_address(srcDevice), ByteCount);
    return ready();
}

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags) {
    return Flags == CU_STREAM_DEFAULT ? CREATE(phStream) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamDestroy(CUstream hStream) {
    return destroy(hStream);
}

CUresult cuStreamSynchronize(CUstream hStream) {
    const char *fault = getenv("CATTN_TEST_FAULT");
    return !hStream || (fault && strcmp(fault, "crash") == 0) ? CUDA_ERROR_ILLEGAL_ADDRESS
                                                              : ready();
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
    CUresult result = ready();
    capturing = hStream && mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    return result;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph) {
    if (!hStream || !capturing)
        return CUDA_ERROR_ILLEGAL_STATE;
    capturing = false;
    return CREATE(phGraph);
}

CUresult cuGraphInstantiate(CUgraphExec *phGraphExec, CUgraph hGraph, unsigned long long flags) {
    return hGraph && !flags ? CREATE(phGraphExec) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream) {
    milliseconds++;
    return hGraphExec && hStream ? ready() : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) {
    return destroy(hGraphExec);
}

CUresult cuGraphDestroy(CUgraph hGraph) {
    return destroy(hGraph);
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags) {
    return Flags == CU_EVENT_DEFAULT ? CREATE(phEvent) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
    *(int *)hEvent = milliseconds;
    return hStream ? ready() : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuEventElapsedTime(float *pMilliseconds, CUevent hStart, CUevent hEnd) {
    *pMilliseconds = (float)(*(int *)hEnd - *(int *)hStart);
    return ready();
}

CUresult cuEventDestroy(CUevent hEvent) {
    return destroy(hEvent);
}
