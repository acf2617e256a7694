/* An element of a result, with all that the accuracy rule needs to know of it. */
#ifndef CATTN_CLI_ESTIMATE_H
#define CATTN_CLI_ESTIMATE_H

typedef struct Estimate {
    double exact;   /* from the library's reference */
    double squares; /* the sum of the squares of its terms, whose roundings add up at random */
    float plain;    /* from plain attention, before its last rounding */
    float slack;    /* what it may lose to cancellation in fp32 */
} Estimate;

/* Those that are not NULL gain a strip's part: the first query's dq, the first key's dk and dv,
 * each pair's dbias, and the sink's gradient. */
typedef struct GradientEstimates {
    Estimate *dq, *dk, *dv, *dbias, *dsink;
} GradientEstimates;

#endif
