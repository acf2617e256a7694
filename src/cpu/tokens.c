#include "cpu/tokens.h"

#include "base/quant_blocks.h"
#include "cpu/pool.h"
#include "cpu/schedule.h"
#include "cpu/system.h"

/* Moving an element takes about as long as so many multiply-adds. */
enum { ELEMENT_COST = 16, CLAIMED_ELEMENTS = 1 << 15 };

/* What the threads of a call share. */
typedef struct Pass {
    TokenTask *task;
    const void *argument;
    int64_t tokens_in_batch, tokens, tokens_in_claim;
    _Atomic int64_t claimed;
} Pass;

static void take_tokens(void *argument, int32_t thread) {
    (void)thread;
    Pass *pass = argument;
    FloatMode saved = cattn_enter_float_mode();
    for (int64_t first; (first = pass->claimed++ * pass->tokens_in_claim) < pass->tokens;)
        for (int64_t i = first; i < min64(first + pass->tokens_in_claim, pass->tokens); i++)
            pass->task(pass->argument, (int32_t)(i / pass->tokens_in_batch),
                       (int32_t)(i % pass->tokens_in_batch));
    cattn_restore_float_mode(saved);
}

void cattn_for_each_token(const cattn_tensor *tensor, int64_t elements, TokenTask *task,
                          const void *argument, const cattn_where *where) {
    Pass pass = {.task = task,
                 .argument = argument,
                 .tokens_in_batch = tensor->shape[TOKEN],
                 .tokens = tensor->shape[BATCH] * tensor->shape[TOKEN],
                 .tokens_in_claim = CLAIMED_ELEMENTS / (elements + 1) + 1};
    double tokens = (double)pass.tokens, cost = tokens * (double)elements * ELEMENT_COST;
    cattn_run_in_parallel(where, useful_threads(cattn_count_threads(where), tokens, cost),
                          take_tokens, &pass);
}

/* An initialiser would clear all the other rows. */
static const Rows *one_row(Rows *rows, const cattn_tensor *tensor, void *row) {
    rows->tensor = tensor;
    rows->count = 1;
    rows->at[0] = row;
    return rows;
}

void cattn_read_row(const Kernels *kernels, FloatRow *to, const cattn_tensor *tensor, void *row) {
    Rows rows;
    kernels->pack_along(&(Panel){to->columns, .stride = CATTN_MAX_CACHE_DIM},
                        one_row(&rows, tensor, row));
}

void cattn_write_row(const Kernels *kernels, const cattn_tensor *tensor, void *row,
                     FloatRow *from) {
    Rows rows;
    if (has_quant_blocks(tensor->dtype))
        cattn_quantize_blocks(row, tensor->dtype, from->columns, tensor->shape[DIM]);
    else
        kernels->store_panel(one_row(&rows, tensor, row), &(Panel){.words = from->columns}, 1);
}
