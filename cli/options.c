#include "options.h"

#include "text.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static _Noreturn void print_help(const Usage *usage) {
    printf("Usage: cattn %s [OPTION]...\n\n%s\n\nOptions:\n", usage->command, usage->about);
    for (size_t t = 0; t < OPTION_TABLES; t++)
        for (const Option *option = usage->tables[t]; option && option->name; option++)
            printf("  %-20s%s\n",
                   text("%s %s", option->name, option->value ? option->value : "").chars,
                   option->help);
    printf("  %-20s%s\n", "--help", "print this");
    exit(EXIT_SUCCESS);
}

static const Option *find_option(const Usage *usage, const char *argument) {
    size_t length = strcspn(argument, "=");
    for (size_t t = 0; t < OPTION_TABLES; t++)
        for (const Option *option = usage->tables[t]; option && option->name; option++)
            if (strlen(option->name) == length && strncmp(option->name, argument, length) == 0)
                return option;
    quit(EXIT_USAGE, "'%s' is not an option of '%s'; 'cattn %s --help' lists them", argument,
         usage->command, usage->command);
}

bool parse_integer(const char *value, int64_t least, int64_t most, int64_t *integer) {
    char *end;
    errno = 0;
    *integer = strtoll(value, &end, 10);
    return end != value && !*end && !errno && *integer >= least && *integer <= most;
}

static double read_rate(const char *name, const char *value) {
    char *end;
    double rate = strtod(value, &end);
    if (*end || !(rate >= 1e-6 && rate <= 1e12))
        quit(EXIT_USAGE, "%s is '%s'; it must be a number from 1e-6 to 1e12", name, value);
    return rate;
}

static cattn_dtype read_dtype(const char *name, const char *value) {
    for (cattn_dtype dtype = CATTN_F32; dtype <= CATTN_F16; dtype++)
        if (strcmp(value, cattn_dtype_name(dtype)) == 0)
            return dtype;
    quit(EXIT_USAGE, "%s is '%s'; it must be fp32, bf16 or fp16", name, value);
}

static void read_value(const Option *option, const char *value) {
    if (!value)
        quit(EXIT_USAGE, "%s needs a value: %s", option->name, option->help);
    if (option->word)
        *option->word = value;
    else if (option->dtype)
        *option->dtype = read_dtype(option->name, value);
    else if (option->rate)
        *option->rate = read_rate(option->name, value);
    else if (!parse_integer(value, option->least, option->most, option->integer))
        quit(EXIT_USAGE, "%s is '%s'; it must be a whole number from %" PRId64 " to %" PRId64,
             option->name, value, option->least, option->most);
}

void parse_options(const Usage *usage, char **arguments) {
    for (; *arguments; arguments++) {
        if (strcmp(*arguments, "--help") == 0 || strcmp(*arguments, "-h") == 0)
            print_help(usage);
        const Option *option = find_option(usage, *arguments);
        const char *equals = strchr(*arguments, '=');
        if (option->value)
            read_value(option, equals ? equals + 1 : *++arguments);
        else if (equals)
            quit(EXIT_USAGE, "%s takes no value, but has '%s'", option->name, equals + 1);
        if (option->given)
            *option->given = true;
    }
}
