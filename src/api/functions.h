/* From the caller's score_mod and mask_mod to programs, or to an error that names the operation. */
#ifndef CATTN_API_FUNCTIONS_H
#define CATTN_API_FUNCTIONS_H

#include "base/problem.h"

static inline bool is_given_functions(const Problem *problem) {
    return problem->given.score_mod || problem->given.mask_mod;
}

/* Sets the programs of a problem that is otherwise checked, for its pass. They are too large for a
 * stack, so call cattn_free_programs afterwards, even if this fails. */
cattn_status cattn_make_programs(Problem *problem);
void cattn_free_programs(Problem *problem);

#endif
