/* The library refuses a driver that lacks any function on its list. Those that the fake driver does
 * not define elsewhere are here, and fail. */
#include "cuda/host/driver.h"

#define QUOTE(name) #name
#define REFUSE(name)                                                                               \
    __attribute__((weak)) CUresult refuse_##name(void) __asm__(QUOTE(name));                       \
    CUresult refuse_##name(void) {                                                                 \
        return CUDA_ERROR_NOT_SUPPORTED;                                                           \
    }
DRIVER_FUNCTIONS(REFUSE)
