#include "cuda/host/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void cattn_write(Text *text, const void *bytes, size_t count) {
    if (text->has_failed || count == 0)
        return;
    if (text->length + count >= text->room) {
        size_t room = 2 * (text->length + count) + 1024;
        char *data = realloc(text->data, room);
        text->has_failed = !data;
        if (!data)
            return;
        text->data = data;
        text->room = room;
    }
    memcpy(text->data + text->length, bytes, count);
    text->length += count;
    text->data[text->length] = 0;
}

void cattn_print(Text *text, const char *format, ...) {
    char line[256];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    cattn_write(text, line, strlen(line));
}
