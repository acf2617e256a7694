/* The kernels, for whichever vector header was included first. */
#ifndef CATTN_CPU_KERNELS_TABLE_H
#define CATTN_CPU_KERNELS_TABLE_H

#include "cpu/kernels/gradients.h"
#include "cpu/kernels/modifiers.h"
#include "cpu/kernels/pack.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/tangents.h"
#include "cpu/kernels/weights.h"

/* What does not depend on the layout of a tile. */
#define FOR_ANY_TILE                                                                               \
    .lanes = LANES, .tile_rows = TILE_ROWS, .block_keys = BLOCK_KEYS,                              \
    .backward_block_keys = BACKWARD_BLOCK_KEYS, .word_elements = WORD_ELEMENTS,                    \
    .key_step = LEVEL_KEY_STEP, .pack_along = pack_along, .pack_across = pack_across,              \
    .store_panel = store_panel, .store_remainders = store_remainders,                              \
    .has_finite_sum = has_finite_sum, .modify = modify, .softmax = softmax,                        \
    .draw_words = draw_words, .drop = drop, .differentiate_scores = differentiate_scores,          \
    .add_transposed = add_transposed, .add_to_keys = add_to_keys

/* A level with products of its own has included them already, and says what else they need. */
#ifndef FOR_PRODUCTS
#include "cpu/kernels/products.h"
#include "cpu/kernels/thin.h"
static const Kernels thin_kernels = {.most_rows = THIN_ROWS,
                                     .pack_transposed = pack_thin,
                                     .pack_values = pack_across,
                                     .store_output = store_thin_output,
                                     .score = score_thin,
                                     .accumulate = accumulate_thin,
                                     .dot_rows = dot_thin_rows,
                                     .differentiate_weights = differentiate_thin_weights,
                                     FOR_ANY_TILE};
#define FOR_PRODUCTS .pack_values = pack_across, .for_thin = &thin_kernels
#endif

#ifndef FOR_BACKWARD
#define FOR_BACKWARD NULL
#endif

#ifdef FOR_FLOATS
#define IN_FLOATS(level) .for_floats = FOR_FLOATS
#else
#include "cpu/kernels/functions.h"
#include "cpu/kernels/in_place.h"
#define IN_FLOATS(level)                                                                           \
    .decode_name = level "_decode", .start_band = start_band, .score_in_place = score_in_place,    \
    .softmax_in_place = softmax_in_place, .accumulate_in_place = accumulate_in_place,              \
    .execute = execute
#endif

#define KERNEL_TABLE(level)                                                                        \
    {                                                                                              \
        .forward_name = level "_forward", .backward_name = level "_backward",                      \
        .pack_transposed = pack_transposed, .store_output = store_output, .score = score,          \
        .accumulate = accumulate, .dot_rows = dot_rows, .dot_keys = dot_keys,                      \
        .weigh_tangents = weigh_tangents, .find_weights = find_weights,                            \
        .sum_over_rows = sum_over_rows, .differentiate_weights = differentiate_weights,            \
        .for_backward = FOR_BACKWARD, FOR_ANY_TILE, FOR_PRODUCTS, IN_FLOATS(level),                \
    }

#endif
