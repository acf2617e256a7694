/* What the lanes of a warp do together, other than products and barriers. */
#include "block.h"

#include <string.h>

typedef struct Gather {
    uint64_t own, *all;
    uint32_t present;
} Gather;

static void gather(void *const operands[LANES]) {
    uint64_t all[LANES];
    uint32_t present = 0;
    for (int lane = 0; lane < LANES; lane++) {
        all[lane] = operands[lane] ? ((Gather *)operands[lane])->own : UINT64_MAX;
        present |= (uint32_t)(operands[lane] != NULL) << lane;
    }
    for (int lane = 0; lane < LANES; lane++) {
        Gather *to = operands[lane];
        if (to && to->all)
            memcpy(to->all, all, sizeof all);
        if (to)
            to->present = present;
    }
}

uint32_t gpu_gather(uint32_t lanes, const char *instruction, uint64_t own, uint64_t all[32]) {
    Gather operands = {own, all, 0};
    meet(lanes, instruction, gather, &operands);
    return operands.present;
}

/* ---- ldmatrix and stmatrix ------------------------------------------------------------------- */

/* Of four 8 x 8 matrices. Lane 8 m + r points at row r of matrix m. Register m of lane 4 r + c has
 * columns 2 c and 2 c + 1 of that row, or of that row of the transpose. */
typedef struct Matrices {
    uint32_t address;
    uint16_t elements[4][2];
    bool transposed;
} Matrices;

static uint16_t *element_of(void *const operands[LANES], int matrix, int row, int column) {
    return &((Matrices *)operands[4 * row + column / 2])->elements[matrix][column % 2];
}

static void load_matrices(void *const operands[LANES]) {
    for (int lane = 0; lane < LANES; lane++) {
        const Matrices *own = operands[lane];
        uint16_t row[8];
        gpu_load_shared(row, own->address, sizeof row);
        for (int i = 0; i < 8; i++)
            *(own->transposed ? element_of(operands, lane / 8, i, lane % 8)
                              : element_of(operands, lane / 8, lane % 8, i)) = row[i];
    }
}

static void store_matrices(void *const operands[LANES]) {
    for (int lane = 0; lane < LANES; lane++) {
        uint32_t address = ((Matrices *)operands[lane])->address;
        uint16_t row[8];
        for (int i = 0; i < 8; i++)
            row[i] = *element_of(operands, lane / 8, lane % 8, i);
        memcpy(shared_bytes(address, sizeof row, sizeof row), row, sizeof row);
        note_store(address, own_warp() * LANES + lane);
    }
}

void gpu_load_matrix(uint32_t pairs[4], uint32_t address, bool transposed) {
    Matrices own = {.address = address, .transposed = transposed};
    meet_whole_warp(transposed ? "ldmatrix.trans" : "ldmatrix", load_matrices, &own);
    memcpy(pairs, own.elements, sizeof own.elements);
}

void gpu_store_matrix(uint32_t address, const uint32_t pairs[4]) {
    Matrices own = {.address = address};
    memcpy(own.elements, pairs, sizeof own.elements);
    meet_whole_warp("stmatrix", store_matrices, &own);
}

/* ---- setmaxnreg ------------------------------------------------------------------------------ */

/* For each thread of a warp. A block starts with as many as it can have. */
static int held[MOST_WARPS], spare;

void reset_registers(void) {
    int each = 65536 / (int)gpu_position.threads.x / 8 * 8;
    for (int warp = 0; warp < MOST_WARPS; warp++)
        held[warp] = each < 256 ? each : 256;
    spare = 0;
}

static void set_registers(void *const operands[LANES]) {
    int count = *(int *)operands[0], more = count - held[own_warp()];
    while (spare < more)
        sleep_on(&spare, "setmaxnreg", count);
    spare -= more;
    held[own_warp()] = count;
    wake(&spare);
}

void gpu_set_registers(int count, bool takes) {
    int before = held[own_warp()];
    if (count < 24 || count > 256 || count % 8 || (takes ? count < before : count > before))
        fail("setmaxnreg.%s cannot go from %d registers to %d", takes ? "inc" : "dec", before,
             count);
    meet_whole_warp("setmaxnreg", set_registers, &count);
}
