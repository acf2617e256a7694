/* One thread's view of a problem's modifiers: which steps the masks let it skip, and what the
 * kernels must be told about the others. Both passes make the same calls, in this order. */
#ifndef CATTN_CPU_MODIFIERS_H
#define CATTN_CPU_MODIFIERS_H

#include "cpu/scratch.h"
#include "cpu/summarize.h"

typedef struct Modifiers {
    const Kernels *kernels;
    const Head *head; /* whichever the thread is working on */
    const Summaries *summaries;
    ModifierScratch scratch;
    Evaluator score_mod, mask_mod; /* each with a NULL program if there is none */
    uint64_t dropout_state;
    bool needs_true_scores;
    int32_t drawn_for; /* the head of the group whose key words are in lane 0, or -1 */

    /* Of the current step. */
    uint32_t block_kind;     /* hidden, or which of the masks and the bias must be read */
    cattn_tensor mask, bias; /* views of the step's keys */
    Rows mask_rows, bias_rows;
    Changes changes;
} Modifiers;

void cattn_start_modifiers(Modifiers *modifiers, const Problem *problem);

/* A cap, a slope, a bias or score_mod needs the true score. With any of them `modify` finishes the
 * scaling, and scale->in_softmax becomes 1. */
void cattn_move_scale_to_modifiers(Modifiers *modifiers, Scale *scale);

/* Starts a block for the tiles from `first` to `last`. False if it is hidden from them all. */
bool cattn_enter_block(Modifiers *modifiers, const QueryTile *first, const QueryTile *last,
                       Range block);

/* Trims the hidden cells off both ends of a step. False if that leaves nothing. */
bool cattn_narrow_step(Modifiers *modifiers, const QueryTile *tile, Step *step);

/* Gives the rows of a tile their slopes, positions and dropout words, once. */
void cattn_load_modifiers(const Modifiers *modifiers, QueryTile *tile);

/* Before `score`, which then prefetches the step's rows of the mask and the bias. */
void cattn_prepare_changes(Modifiers *modifiers, const QueryTile *tile, const Step *step);

/* Whether all that the step needs is changes.scale. */
bool cattn_only_scales(const Modifiers *modifiers, const QueryTile *tile, const Step *step);

/* After `score`. */
void cattn_modify_scores(Modifiers *modifiers, QueryTile *tile, const Step *step);

#endif
