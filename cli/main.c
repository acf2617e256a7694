/* The cattn program. It uses the library through cattn.h alone, as any other program would. */
#include "commands.h"
#include "text.h"

#include <cattn.h>

#include <stdio.h>
#include <string.h>

static const struct {
    const char *name, *summary;
    int (*run)(char **arguments);
} commands[] = {
    {"info", "list this machine's devices and this build's kernels", info_command},
    {"check", "test the kernels on this machine against a reference in double", check_command},
    {"bench", "time one shape, with its error and its memory", bench_command},
    {"traffic", "model the memory traffic of standard and of tiled attention", traffic_command},
};

static void print_usage(FILE *stream) {
    fputs("Usage: cattn COMMAND [OPTION]...\n\n"
          "Exact attention, computed in tiles, on CPUs and NVIDIA GPUs.\n\nCommands:\n",
          stream);
    for (size_t i = 0; i < COUNT(commands); i++)
        fprintf(stream, "  %-9s%s\n", commands[i].name, commands[i].summary);
    fputs("\n'cattn COMMAND --help' lists its options; 'cattn --version' gives the version.\n",
          stream);
}

static int run(const char *name, char **arguments) {
    for (size_t i = 0; i < COUNT(commands); i++)
        if (strcmp(name, commands[i].name) == 0)
            return commands[i].run(arguments);
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0)
        print_usage(stdout);
    else if (strcmp(name, "--version") == 0)
        printf("cattn %s\n", cattn_version());
    else
        quit(EXIT_USAGE, "'%s' is not a command; 'cattn --help' lists them", name);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    setvbuf(stdout, NULL, _IOLBF, 0); /* so that a log shows how far a run has come */
    int status = run(argv[1], argv + 2);
    if (fflush(stdout) || ferror(stdout))
        quit(EXIT_FAILURE, "could not write to standard output");
    return status;
}
