/* A string that grows. */
#ifndef CATTN_CUDA_HOST_TEXT_H
#define CATTN_CUDA_HOST_TEXT_H

#include <stdbool.h>
#include <stddef.h>

/* It starts as zeros, and its owner frees `data`. Once memory has run out, writing does nothing. */
typedef struct Text {
    char *data;
    size_t length, room;
    bool has_failed;
} Text;

void cattn_write(Text *text, const void *bytes, size_t count);

/* At most 255 characters. */
void cattn_print(Text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
