/* The forward kernel's shared memory, through which its warps talk. */
#ifndef CATTN_CUDA_KERNELS_SM90_FORWARD_SHARED_CUH
#define CATTN_CUDA_KERNELS_SM90_FORWARD_SHARED_CUH

#include "cuda/kernels/schedule.cuh"
#include "cuda/kernels/sm90/ring.cuh"
#include "cuda/kernels/sm90/rows.cuh"

#define GROUPS (TILE_QUERIES / GROUP_QUERIES)
#define QUERY_BYTES TILE_BYTES(GROUP_QUERIES, QK_DIM)
#define KEY_BYTES TILE_BYTES(TILE_KEYS, QK_DIM)
#define VALUE_BYTES TILE_BYTES(TILE_KEYS, VALUE_DIM)

/* Of the room for tiles, two stages of K and V come first, then a second of Q, then more K and V.
 */
#define TILE_ROOM (SM90_SHARED_BYTES - 1024)
#define QUERY_STAGES (2 * (GROUPS * QUERY_BYTES + KEY_BYTES + VALUE_BYTES) <= TILE_ROOM ? 2 : 1)
#define KEY_ROOM (TILE_ROOM - QUERY_STAGES * GROUPS * QUERY_BYTES)
#define KEY_STAGES (4 * (KEY_BYTES + VALUE_BYTES) <= KEY_ROOM ? 4 : 2)

/* One warpgroup's part of a tile. A tile's keys come in blocks of TILE_KEYS, and the group works on
 * a run of them: those in which its own 64 queries see something. */
typedef struct __align__(16) Task {
    int32_t blocks; /* negative when the work is done */
    int32_t first_key;
    Range unmasked; /* blocks within these keys need no mask */
    int32_t skipped_before, skipped_after;
    int32_t position, keys; /* of the first query; in the sequence */
    Rows rows;              /* of Q and of the output; the count may be 0 or less */
}
Task;

typedef struct Shared {
    /* A group's output leaves through the buffer that its queries came in. */
    char queries[GROUPS][QUERY_STAGES][QUERY_BYTES];
    char keys[KEY_STAGES][KEY_BYTES];
    char values[KEY_STAGES][VALUE_BYTES];
    Task tasks[GROUPS][QUERY_STAGES];
    Tile tile;
    Gate task_gates[GROUPS][QUERY_STAGES], tile_gates[1];
    Gate key_gates[KEY_STAGES], value_gates[KEY_STAGES];
} Shared;

static_assert(sizeof(Shared) <= SM90_SHARED_BYTES, "the tiles do not fit in shared memory");
static_assert(VALUE_DIM <= QK_DIM, "the output must fit in the queries' buffer");

INLINE int blocks_in(Range keys) {
    return CEIL_DIV((uint32_t)(keys.end - keys.begin), TILE_KEYS);
}

#endif
