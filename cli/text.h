/* Messages, and numbers for people to read. */
#ifndef CATTN_CLI_TEXT_H
#define CATTN_CLI_TEXT_H

#include <stdbool.h>
#include <stdlib.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { EXIT_USAGE = 2 };

/* A string that is passed by value. That of a call, `f().chars`, lasts to the statement's end. */
typedef struct Text {
    char chars[640];
} Text;

Text text(const char *format, ...) __attribute__((format(printf, 1, 2)));
void append(Text *to, const char *format, ...) __attribute__((format(printf, 2, 3)));

Text count_text(double count);     /* 67,108,864 */
Text bytes_text(double bytes);     /* 1.5 GiB */
Text seconds_text(double seconds); /* 12.3 ms */

/* Sets the reason and returns false, for `return failure(why, ...)`. */
bool failure(Text *why, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Prints an error and ends the program. */
_Noreturn void quit(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Host memory that is aligned like a device's. Ends the program if there is none. */
void *allocate(size_t bytes);

#endif
