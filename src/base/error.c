#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { MESSAGE_BYTES = 512, FIELD_BYTES = 64 };

typedef struct Error {
    char message[MESSAGE_BYTES];
    char template[2 * MESSAGE_BYTES]; /* every character may be a brace that is doubled */
    char field[FIELD_BYTES];
} Error;

static _Thread_local Error last;

/* The text may come from the environment or a driver, so its braces mean nothing. */
static void set_plain(const char *text) {
    memcpy(last.message, text, strlen(text) + 1);
    char *to = last.template;
    for (; *text; text++) {
        *to++ = *text;
        if (*text == '{' || *text == '}')
            *to++ = *text;
    }
    *to = '\0';
}

/* An index is no part of a field's name, so "{outs[1]}" becomes "{outs}[1]". */
static void set_marked(const char *text) {
    char *message = last.message, *template = last.template;
    bool is_in_name = false;
    for (; *text; text++) {
        if (*text == '{' && !last.field[0])
            (void)snprintf(last.field, sizeof last.field, "%.*s", (int)strcspn(text + 1, "[}"),
                           text + 1);
        if (is_in_name && (*text == '[' || *text == '}'))
            *template ++ = '}';
        is_in_name = *text == '{' || (is_in_name && *text != '[' && *text != '}');
        if (*text != '}')
            *template ++ = *text;
        if (*text != '{' && *text != '}')
            *message++ = *text;
    }
    *message = *template = '\0';
}

void cattn_set_error(const char *format, ...) {
    char text[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    last.field[0] = '\0';
    (strchr(format, '{') ? set_marked : set_plain)(text);
}

const char *cattn_last_error(void) {
    return last.message;
}

const char *cattn_last_error_field(void) {
    return last.field[0] ? last.field : NULL;
}

const char *cattn_last_error_template(void) {
    return last.template;
}
