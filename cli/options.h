/* Command-line options. One table gives a command its parser, its errors and its --help. */
#ifndef CATTN_CLI_OPTIONS_H
#define CATTN_CLI_OPTIONS_H

#include <cattn.h>

typedef struct Option {
    const char *name;  /* NULL ends a table */
    const char *value; /* what --help calls the value; NULL for a switch */
    const char *help;

    /* Where the value goes: one of these, or none for a switch. */
    int64_t *integer; /* from `least` to `most` */
    double *rate;     /* positive */
    cattn_dtype *dtype;
    const char **word;
    int64_t least, most;

    bool *given; /* optional: set if the option appears */
} Option;

enum { OPTION_TABLES = 2 };

typedef struct Usage {
    const char *command, *about;
    const Option *tables[OPTION_TABLES]; /* either may be NULL */
} Usage;

/* Takes "--name value" and "--name=value". Ends the program on --help or a bad argument. */
void parse_options(const Usage *usage, char **arguments);

/* The whole of `value` as an integer in a range, or false. */
bool parse_integer(const char *value, int64_t least, int64_t most, int64_t *integer);

#endif
