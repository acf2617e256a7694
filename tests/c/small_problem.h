/* A valid problem for tests to spoil, and all the memory that it could touch. */
#ifndef CATTN_TESTS_SMALL_PROBLEM_H
#define CATTN_TESTS_SMALL_PROBLEM_H

#include "harness.h"

enum { SEQUENCES = 2, QUERIES = 3, KEYS = 5, HEADS = 4, KV_HEADS = 2, WIDTH = 8 };

static struct {
    float q[SEQUENCES * QUERIES * HEADS * WIDTH], out[SEQUENCES * QUERIES * HEADS * WIDTH];
    float k[SEQUENCES * KEYS * KV_HEADS * WIDTH], v[SEQUENCES * KEYS * KV_HEADS * WIDTH];
    float lse[SEQUENCES * HEADS * QUERIES], dlse[SEQUENCES * HEADS * QUERIES];
    float dq[SEQUENCES * QUERIES * HEADS * WIDTH], dout[SEQUENCES * QUERIES * HEADS * WIDTH];
    float dk[SEQUENCES * KEYS * KV_HEADS * WIDTH], dv[SEQUENCES * KEYS * KV_HEADS * WIDTH];
} memory;

/* Each call restores the same inputs, and fills the outputs with NaN. */
static inline cattn_attention small_problem(void) {
    memset(&memory, 0xff, sizeof memory);
    for (size_t i = 0; i < COUNT(memory.q); i++)
        memory.q[i] = (float)(i % 7) / 4;
    for (size_t i = 0; i < COUNT(memory.k); i++) {
        memory.k[i] = (float)(i % 11) / 8;
        memory.v[i] = (float)(i % 13);
    }
    return (cattn_attention){
        .size = sizeof(cattn_attention),
        .q = cattn_dense(memory.q, CATTN_F32, SEQUENCES, QUERIES, HEADS, WIDTH),
        .k = cattn_dense(memory.k, CATTN_F32, SEQUENCES, KEYS, KV_HEADS, WIDTH),
        .v = cattn_dense(memory.v, CATTN_F32, SEQUENCES, KEYS, KV_HEADS, WIDTH),
        .out = cattn_dense(memory.out, CATTN_F32, SEQUENCES, QUERIES, HEADS, WIDTH),
        .lse = cattn_dense(memory.lse, CATTN_F32, SEQUENCES, HEADS, QUERIES, 1),
    };
}

/* The bytes of `memory` at one time. */
typedef struct Snapshot {
    unsigned char bytes[sizeof memory];
} Snapshot;

static inline Snapshot snapshot(void) {
    Snapshot taken;
    memcpy(taken.bytes, &memory, sizeof memory);
    return taken;
}

#define assert_memory_is(taken) assert_memory_equal(&memory, (taken).bytes, sizeof memory)

static inline Snapshot result_of(cattn_attention problem, const cattn_where *where) {
    assert_int_equal(cattn_forward(&problem, where), CATTN_OK);
    return snapshot();
}

#endif
