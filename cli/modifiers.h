/* A case's masks, bias, slopes and sinks: their contents, and what they do to each pair. */
#ifndef CATTN_CLI_MODIFIERS_H
#define CATTN_CLI_MODIFIERS_H

#include "trial.h"

/* A query and a key, each counted within its sequence. */
typedef struct Spot {
    int64_t sequence, head, query, key;
} Spot;

typedef struct Terms {
    float bias;           /* with ALiBi's term, and -infinity where any mask hides the key */
    float dropout_factor; /* what dropout multiplies the weight by */
} Terms;

Terms terms_at(const Trial *trial, Spot spot);

/* -infinity without sinks. */
float sink_of(const Trial *trial, int64_t head);

/* Whether Terms can be anything but those of plain attention. */
bool has_terms(const Trial *trial);

/* Gives trial->host the case's tensors, without memory. */
void shape_modifiers(Trial *trial);

/* Writes them, once they have memory, and asks the reference which weights dropout keeps. */
void make_modifiers(Trial *trial);

#endif
