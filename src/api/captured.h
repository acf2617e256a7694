/* Checks of the tensors that a function captures, and of their gradients. */
#ifndef CATTN_API_CAPTURED_H
#define CATTN_API_CAPTURED_H

#include "base/program.h"

/* Each fills in its part of a cleared program. `name` is the function's. */
cattn_status cattn_check_captured(const char *name, const cattn_function *function,
                                  Program *program);
cattn_status cattn_check_dcaptured(const cattn_captured *dcaptured, Program *program);

#endif
