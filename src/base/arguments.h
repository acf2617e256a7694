/* The memory that a call reads and writes, for the checks of overlap and of where it lies. */
#ifndef CATTN_BASE_ARGUMENTS_H
#define CATTN_BASE_ARGUMENTS_H

#include "base/problem.h"

/* A tensor or an array of a call, under the name that the caller knows it by. */
typedef struct Argument {
    const char *name;
    const cattn_tensor *tensor; /* or NULL, for the array below */
    const void *data;
    int64_t bytes;
    bool written;
} Argument;

enum { MOST_ARGUMENTS = 2 * CATTN_MAX_PARTS + 2 };

/* Each lists those that have elements, and returns how many they are. An input that is updated in
 * place is listed once, as the output. */
int cattn_list_arguments(const Problem *problem, const void *workspace, size_t workspace_bytes,
                         Argument list[MOST_ARGUMENTS]);
int cattn_list_mask_mod_arguments(const Problem *problem, void *summary, size_t summary_bytes,
                                  Argument list[MOST_ARGUMENTS]);
int cattn_list_append_arguments(const Append *append, Argument list[MOST_ARGUMENTS]);
int cattn_list_quantization_arguments(const Quantization *q, Argument list[MOST_ARGUMENTS]);
int cattn_list_merge_arguments(const Merge *merge, Argument list[MOST_ARGUMENTS]);

/* From a table's first entry to its last; 0 without one. */
int64_t cattn_page_table_bytes(const Pages *pages, const Sequences *keys, int32_t sequences);

/* "outs[0]", "lses[0]" and so on. */
extern const char *const cattn_out_names[CATTN_MAX_PARTS];
extern const char *const cattn_lse_names[CATTN_MAX_PARTS];

#endif
