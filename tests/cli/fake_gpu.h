/* The pretended GPU's memory is host memory at an address that the host cannot read. */
#ifndef CATTN_TESTS_FAKE_GPU_H
#define CATTN_TESTS_FAKE_GPU_H

#include <stdint.h>

/* Host to device, or device to host. NULL stays NULL. */
static inline uintptr_t other_address(uintptr_t address) {
    return address ? address ^ (uintptr_t)1 << 62 : 0;
}

#endif
