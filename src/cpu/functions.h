/* What score_mod and mask_mod do to one step, in any pass. `e` is that function's evaluator. */
#ifndef CATTN_CPU_FUNCTIONS_H
#define CATTN_CPU_FUNCTIONS_H

#include "cpu/captured_sums.h"
#include "cpu/evaluator.h"
#include "cpu/tiles.h"

/* For steps of up to `keys`. A problem that is short needs only short lines. */
TileShape cattn_shape_of_steps(const Problem *problem, const Kernels *kernels, int32_t keys);

/* Whether score_mod has a slope that a derivative must be multiplied by. */
static inline bool has_slope(const Problem *problem) {
    const Program *program = problem->score_mod;
    return program && program->slope != NO_NODE &&
           !is_float_constant(&program->nodes[program->slope], 1);
}

/* scores = score_mod(scores * scale). */
void cattn_apply_score_mod(const Evaluator *e, const Head *head, const QueryTile *tile,
                           const Step *step, float scale);

/* Sets the scores that mask_mod hides to -infinity. */
void cattn_apply_mask_mod(const Evaluator *e, const Head *head, const QueryTile *tile,
                          const Step *step);

/* Once the scores are final: `slopes` get score_mod's, times the cap's that they hold if there is a
 * cap, and 0 for a hidden pair. */
void cattn_find_slopes(const Evaluator *e, const QueryTile *tile, const Step *step, float *slopes,
                       bool has_cap);

/* Adds the step's part to the captured tensors' gradients. `dscores` are 0 for a hidden pair. */
void cattn_add_terms(const Evaluator *e, const QueryTile *tile, const Step *step, float *dscores,
                     CapturedSums *sums);

#endif
