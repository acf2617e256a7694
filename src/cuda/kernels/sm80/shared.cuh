/* The shared memory of an attention kernel in this family. */
#ifndef CATTN_CUDA_KERNELS_SM80_SHARED_CUH
#define CATTN_CUDA_KERNELS_SM80_SHARED_CUH

#include "cuda/kernels/load/async_rows.cuh"
#include "cuda/kernels/schedule.cuh"

static_assert(QK_DIM == VALUE_DIM, "all tensors have rows of one size here");
#define ROW_UNITS UNITS(QK_DIM)
#define DIM_SHARES (SHARES_DSCORES ? 1 : PARTNERS)
#define OWN_DIM (QK_DIM / DIM_SHARES)
static_assert(UNITS(OWN_DIM) % BOX_COLUMNS == 0, "a partner's share is whole boxes");

/* The last HELD of the resident tensors stay in registers instead. */
#define IS_HELD(which) ((which) >= RESIDENTS - HELD)

#define RESIDENT_AT(which) ((which)*TILE_BYTES(TILE_ROWS, ROW_UNITS))
#define STREAMED_AT(stage, which)                                                                  \
    (RESIDENT_AT(RESIDENTS - HELD) + (2 * (stage) + (which)) * TILE_BYTES(TILE_COLUMNS, ROW_UNITS))

/* A block's dscores and weights side by side, each as [keys, queries]. */
#define POOL_AT STREAMED_AT(STAGES, 0)
#define POOL_BYTES (SHARES_DSCORES ? TILE_BYTES(TILE_ROWS, UNITS(2 * TILE_COLUMNS)) : 0)

#define WARP_DOTS (RESIDENTS * STRIPS * TILE_COLUMNS / 2) /* of a lane */

typedef struct Shared {
    char boxes[POOL_AT + POOL_BYTES];
    float4 dots[DIM_SHARES > 1 ? WARPS *WARP_DOTS / 4 * 32 : 1]; /* see add_partners */
    float floats[STAGES][2]
                [TILE_COLUMNS]; /* streamed queries' row statistics, or a cache's scales */
    Tile tiles[2];              /* this round's and the next's */
} Shared;

static_assert(sizeof(Shared) <= SM80_SHARED_BYTES(IS_JVP ? JVP : PART, ELEMENT_BYTES, QK_DIM,
                                                  TILE_ROWS, TILE_COLUMNS, PARTNERS, HELD, STAGES),
              "the host reserves less");

#endif
