/* Says where in its source a kernel's thread is. */
#define _GNU_SOURCE
#include "block.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_FRAMES = 32, OPTIONS = 3 };

void print_trace(Entry *entry) {
    void *frames[MOST_FRAMES], *start;
    Dl_info kernel, frame;
    memcpy(&start, &entry, sizeof start);
    if (!dladdr(start, &kernel))
        return;

    char offsets[MOST_FRAMES][20];
    char *words[OPTIONS + MOST_FRAMES + 1] = {"addr2line", "-Cfipse", (char *)kernel.dli_fname};
    int count = 0;
    for (int i = 0, depth = backtrace(frames, MOST_FRAMES); i < depth; i++) {
        if (!dladdr(frames[i], &frame) || frame.dli_fbase != kernel.dli_fbase)
            continue;
        /* A frame holds the address that follows the call. */
        (void)snprintf(offsets[count], sizeof *offsets, "%tx",
                       (char *)frames[i] - 1 - (char *)kernel.dli_fbase);
        words[OPTIONS + count] = offsets[count];
        count++;
    }

    pid_t child;
    posix_spawn_file_actions_t to_errors;
    posix_spawn_file_actions_init(&to_errors);
    posix_spawn_file_actions_adddup2(&to_errors, STDERR_FILENO, STDOUT_FILENO);
    if (count > 0 && posix_spawnp(&child, *words, &to_errors, NULL, words, environ) == 0)
        waitpid(child, NULL, 0);
    posix_spawn_file_actions_destroy(&to_errors);
}
