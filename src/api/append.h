/* From the caller's new tokens to a checked Append. */
#ifndef CATTN_API_APPEND_H
#define CATTN_API_APPEND_H

#include "base/problem.h"

cattn_status cattn_check_append(const cattn_attention *problem, const cattn_new_tokens *tokens,
                                Append *append);

/* Adds its new tokens, if it has any, to a checked problem, which then points to `append`. */
cattn_status cattn_check_new_tokens(const cattn_attention *given, Append *append, Problem *problem);

#endif
