/* The little of the CUDA driver that the program needs. The driver is opened at run time, so the
 * program builds without CUDA and starts without a GPU. A call that cannot report a failure ends
 * the program on one. */
#ifndef CATTN_CLI_GPU_H
#define CATTN_CLI_GPU_H

#include "text.h"

#include <stdint.h>

/* Makes a device's primary context current, and returns a new stream in it. */
void *gpu_open(int32_t ordinal);
void gpu_close(int32_t ordinal, void *stream);

void *gpu_allocate(size_t bytes);
void gpu_free(void *memory);

/* Both are ordered with the stream's work. */
void gpu_upload(void *to, const void *from, size_t bytes);
void gpu_download(void *to, const void *from, size_t bytes);

/* Waits for the stream. This is where a kernel's fault shows. */
bool gpu_wait(void *stream, Text *why);

/* Work that is put on the stream between these two calls is captured in a graph, so that the host's
 * time to launch it does not count. The second runs the graph `untimed` times and then once more,
 * and returns the seconds that the last run took. */
void gpu_begin_timing(void *stream);
double gpu_end_timing(void *stream, int untimed);

#endif
