/* Checks of masks, biases and the other modifiers of scores and weights. */
#ifndef CATTN_API_MODIFIERS_H
#define CATTN_API_MODIFIERS_H

#include "base/backend.h"

/* These fill in the modifiers of a problem whose other fields are checked. */
cattn_status cattn_check_modifiers(const cattn_attention *given, Problem *problem);
cattn_status cattn_check_modifier_gradients(const cattn_gradients *given, Problem *problem);
cattn_status cattn_check_modifier_tangents(const cattn_tangents *given, const Problem *problem,
                                           Tangents *tangents);

/* Gives a valid view over the scores the axes and strides that Problem promises. */
void cattn_arrange_over_scores(cattn_tensor *tensor);

/* Whether a summary has the size and alignment that this back end gives it for that tensor. */
cattn_status cattn_check_summary(const char *name, Summary summary, const cattn_tensor *tensor,
                                 const Backend *backend);
cattn_status cattn_check_mask_mod_summary(const char *name, Summary summary, const Problem *problem,
                                          const Backend *backend);

#endif
