/* By the linker's --wrap, this copy of the library opens the emulator for its driver. */
#include <string.h>

void *real_dlopen(const char *file, int mode) __asm__("__real_dlopen");
void *wrapped_dlopen(const char *file, int mode) __asm__("__wrap_dlopen");

void *wrapped_dlopen(const char *file, int mode) {
    return real_dlopen(file && strcmp(file, "libcuda.so.1") == 0 ? EMULATOR : file, mode);
}
