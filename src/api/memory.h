/* The checks that running needs and planning does not. */
#ifndef CATTN_API_MEMORY_H
#define CATTN_API_MEMORY_H

#include "base/arguments.h"

/* Checks that the tensors exist, and that what the call writes overlaps nothing else. */
cattn_status cattn_check_memory(const Argument *arguments, int count);

#endif
