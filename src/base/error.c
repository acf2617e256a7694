#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

static _Thread_local char message[512];

void cattn_set_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
}

const char *cattn_last_error(void) {
    return message;
}
