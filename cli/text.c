#include "text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Appends the caller's variable arguments to a Text. */
#define APPEND_ARGUMENTS(to, format)                                                               \
    do {                                                                                           \
        size_t used = strlen((to)->chars);                                                         \
        va_list arguments;                                                                         \
        va_start(arguments, format);                                                               \
        vsnprintf((to)->chars + used, sizeof(to)->chars - used, format, arguments);                \
        va_end(arguments);                                                                         \
    } while (0)

Text text(const char *format, ...) {
    Text result = {""};
    APPEND_ARGUMENTS(&result, format);
    return result;
}

void append(Text *to, const char *format, ...) {
    APPEND_ARGUMENTS(to, format);
}

bool failure(Text *why, const char *format, ...) {
    why->chars[0] = '\0';
    APPEND_ARGUMENTS(why, format);
    return false;
}

void quit(int status, const char *format, ...) {
    Text message = {""};
    APPEND_ARGUMENTS(&message, format);
    fprintf(stderr, "cattn: %s\n", message.chars);
    exit(status);
}

Text count_text(double count) {
    Text digits = text("%.0f", count), result = {""};
    size_t length = strlen(digits.chars);
    for (size_t i = 0; i < length; i++)
        append(&result, "%s%c", i && (length - i) % 3 == 0 ? "," : "", digits.chars[i]);
    return result;
}

static Text in_units(double value, double step, const char *const *unit) {
    for (; value >= step && unit[1]; unit++)
        value /= step;
    return value >= 100 ? text("%.0f %s", value, *unit) : text("%.3g %s", value, *unit);
}

Text bytes_text(double bytes) {
    return in_units(bytes, 1024, (const char *[]){"B", "KiB", "MiB", "GiB", "TiB", "PiB", NULL});
}

Text seconds_text(double seconds) {
    return in_units(seconds * 1e9, 1000, (const char *[]){"ns", "us", "ms", "s", NULL});
}

void *allocate(size_t bytes) {
    enum { ALIGNMENT = 256 };
    void *memory = aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 1) * ALIGNMENT);
    if (!memory)
        quit(EXIT_FAILURE, "could not allocate %s of host memory", bytes_text((double)bytes).chars);
    return memory;
}
