/* The PTX for one node of a user's function. */
#ifndef CATTN_CUDA_HOST_INSTRUCTIONS_H
#define CATTN_CUDA_HOST_INSTRUCTIONS_H

#include "base/program.h"
#include "cuda/host/text.h"

/* Register n is the predicate %t<n> if it holds a bool, and otherwise the word %w<n>. */
typedef struct Instruction {
    const Program *program;
    int32_t function; /* OF_SCORE_MOD or OF_MASK_MOD */
    const Node *node; /* no argument */
    int32_t result, operands[3];
    bool is_precise;
    bool is_small; /* the operand of a tanh is known to be */
} Instruction;

void cattn_write_instruction(Text *text, const Instruction *instruction);

#endif
