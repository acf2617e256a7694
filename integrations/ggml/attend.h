#ifndef CATTN_GGML_ATTEND_H
#define CATTN_GGML_ATTEND_H

#include "op.h"
#include "runner.h"

/* Computes an op that was not declined. */
cattn_status attend(Runner *runner, Op op);

#endif
