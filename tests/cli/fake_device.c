/* What the fake driver says of its one GPU, whose architecture CATTN_TEST_GPU gives, as in 86. */
#include <cuda.h>

#include <stdio.h>
#include <stdlib.h>

static int setting(const char *name, int otherwise) {
    const char *given = getenv(name);
    return given ? (int)strtol(given, NULL, 10) : otherwise;
}

static int architecture(void) {
    return setting("CATTN_TEST_GPU", 90);
}

/* The most that a block can have. Its multiprocessor has 1 KiB more. */
static int shared_kibibytes(void) {
    switch (architecture()) {
    case 80:
        return 163;
    case 90:
    case 100:
        return 227;
    default:
        return architecture() < 80 ? 64 : 99;
    }
}

CUresult cuDriverGetVersion(int *driverVersion) {
    *driverVersion = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = 1;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev) {
    (void)snprintf(name, (size_t)len, "Pretended GPU %d", dev);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice dev) {
    *bytes = (size_t)1 << 30;
    return dev == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

static int attribute(CUdevice_attribute which) {
    switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return architecture() / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        return architecture() % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return setting("CATTN_TEST_MULTIPROCESSORS", 40);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
        return 4 << 20;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        return shared_kibibytes() << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
        return (shared_kibibytes() + 1) << 10;
    default:
        return -1;
    }
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev) {
    *pi = attribute(attrib);
    return dev == 0 && *pi >= 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
