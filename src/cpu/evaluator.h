/* Runs a user's function over a tile of rows against a run of keys, one operation at a time.
 *
 * Most of a function does not change with every pair. So each node goes to the stage that it varies
 * along, and the first four stages are short lines that are evaluated once for the whole tile.
 *
 * A node that goes by distance has, at row r and key j, the value of row r - j * group at key 0.
 * So one line of rows serves every key, each reading it a little further back. A table by distance
 * is then gathered rows + keys times, and not rows * keys times. */
#ifndef CATTN_CPU_EVALUATOR_H
#define CATTN_CPU_EVALUATOR_H

#include "cpu/kernels/kernels.h"

typedef enum Stage { UNIFORM, BY_ROW, BY_KEY, BY_DISTANCE, BY_PAIR, STAGES } Stage;

/* Rows are numbered as in tiles.h, with `group` heads to a query. */
typedef struct TileShape {
    int32_t lanes, rows, keys, group;
} TileShape;

/* The arguments of a tile's first pair. Its row is the `member`-th of its query. */
typedef struct Corner {
    int32_t sequence, first_head, member, query, key;
} Corner;

/* A node's values over a tile: `size` words from `first` on, of which those `period` apart belong
 * to the same head or row. */
typedef struct Layout {
    Operand operand;
    Value *first;
    int32_t size, period;
} Layout;

typedef struct Evaluator {
    const Kernels *kernels;
    const Program *program;
    TileShape shape;
    int32_t tile_rows; /* of the kernels whose steps it serves */
    Instruction *instructions[STAGES];
    int32_t lengths[STAGES];
    Value *arguments[BY_PAIR][4]; /* each line's batch, head, query and key; NULL if not needed */

    /* Of each node. The slope's and the terms' last until the next tile. Others that vary by pair
     * have room for one vector of rows, and of those only the result's outlasts its evaluation. */
    Layout *layouts;
    Operand score; /* where the caller puts the scores; `at` is NULL if they are not used */

    Value **term_sums; /* zeros for each term, laid out like its element */
} Evaluator;

/* `memory` is aligned to a cache line. Fewer lanes never need more of it. */
size_t cattn_evaluator_bytes(const Program *program, TileShape shape);
void cattn_start_evaluator(Evaluator *evaluator, const Program *program, TileShape shape,
                           const Kernels *kernels, void *memory);

/* The first comes once for a tile, and the second for each of its vectors of rows. */
void cattn_evaluate_lines(const Evaluator *evaluator, Corner corner);
Operand cattn_evaluate_pairs(const Evaluator *evaluator, int32_t lane, int32_t keys);

#endif
