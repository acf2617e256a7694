/* A round's random choices, which follow from its number alone. */
#ifndef CATTN_FUZZ_CHANCE_H
#define CATTN_FUZZ_CHANCE_H

#include <stdbool.h>
#include <stdint.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define PICK(type, ...)                                                                            \
    ((const type[]){__VA_ARGS__})[between(0, COUNT(((const type[]){__VA_ARGS__})) - 1)]
#define ONE_OF(...) PICK(int64_t, __VA_ARGS__)

void seed_chance(uint64_t seed);
uint64_t scramble(uint64_t bits);

/* Both ends are included. */
int64_t between(int64_t least, int64_t most);
bool one_in(int64_t count);

/* At or beside the limit of some type or rule. */
int64_t awkward_integer(void);
double awkward_real(void);

#endif
