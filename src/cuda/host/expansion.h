/* A marker stands for all of a lane's elements of a block, which lie as kernels/fragment.cuh says.
 * Each node is written only once for all the elements in which it must have the same value: once
 * for the block, for each row, for each column or for each diagonal. */
#ifndef CATTN_CUDA_HOST_EXPANSION_H
#define CATTN_CUDA_HOST_EXPANSION_H

#include "cuda/host/markers.h"

#define MOST_ELEMENTS 64

/* A warp's lanes have many diagonals in common. So what is costly is found for a span of 32, one in
 * each lane, and then handed round. Spans count as elements from MOST_ELEMENTS on. */
#define MOST_SPANS 6
#define SPAN_STEP 24 /* columns; the rest of the 32 lets each instance lie within one span */

typedef struct Expansion {
    Text text;
    const Settings *settings;
    const Program *program;
    int32_t function, elements, early_registers;
    uint32_t of_row, of_column; /* ON_QUERY and ON_KEY, in some order */
    int32_t registers;          /* so far; 0 is none */

    /* [node][instance]: its register, once it has been written. */
    int32_t (*found)[MOST_ELEMENTS + MOST_SPANS];
} Expansion;

/* SHARED_BY_ROW, and so on. */
int32_t cattn_sharing_of(const Expansion *e, const Node *node);

/* Elements with the same instance of a node have the same value. */
int32_t cattn_instance_of(const Expansion *e, const Node *node, int32_t i);

/* Writes whatever is still missing, and gives the register that holds the node in element i. */
int32_t cattn_evaluate_node(Expansion *e, int32_t index, int32_t i);

#endif
