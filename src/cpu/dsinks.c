#include "cpu/dsinks.h"

#include "cpu/pool.h"
#include "cpu/results.h"
#include "cpu/schedule.h"
#include "cpu/system.h"

#include <math.h>

/* What the threads of a call share. They claim heads, so each sum has one order. */
typedef struct SinkGradients {
    const Problem *problem;
    const Kernels *kernels;
    _Atomic int64_t claimed;
} SinkGradients;

static void find_tokens(const cattn_tensor *tensor, Span tokens, int32_t head, Rows *rows) {
    rows->tensor = tensor;
    rows->count = tokens.length;
    for (int32_t i = 0; i < tokens.length; i++)
        rows->at[i] = row_at(tensor, tokens.batch, tokens.start + i, head);
}

static double optional_float(const cattn_tensor *tensor, int32_t batch, int32_t token,
                             int32_t head) {
    return is_given(tensor) ? *(float *)row_at(tensor, batch, token, head) : 0;
}

/* The sum of the sink's weight times -delta, over at most MAX_TILE_ROWS tokens. */
static double sum_over_tokens(const SinkGradients *call, Span tokens, int32_t head) {
    const Problem *p = call->problem;
    Rows douts, outs, remainders;
    float dots[MAX_TILE_ROWS];
    find_tokens(&p->dout, tokens, head, &douts);
    find_tokens(&p->out, tokens, head, &outs);
    if (is_given(&p->out_remainder))
        find_tokens(&p->out_remainder, tokens, head, &remainders);
    call->kernels->dot_rows(dots, &douts, &outs, is_given(&p->out_remainder) ? &remainders : NULL);
    double sink = sink_of(p, head), sum = 0;
    for (int32_t i = 0; i < tokens.length; i++) {
        int32_t token = tokens.start + i;
        double lse = *(float *)row_at(&p->lse, tokens.batch, token, head);
        double dlse = optional_float(&p->dlse, tokens.batch, token, head);
        double exponent =
            (sink - lse) - optional_float(&p->lse_remainder, tokens.batch, token, head);
        if (lse != -INFINITY)
            sum += (exponent > 0 ? 1 : exp(exponent)) * (dlse - dots[i]);
    }
    return sum;
}

static void differentiate_heads(void *argument, int32_t thread) {
    (void)thread;
    SinkGradients *call = argument;
    const Problem *p = call->problem;
    FloatMode saved = cattn_enter_float_mode();
    for (int64_t head; (head = call->claimed++) < p->heads;) {
        double sum = 0;
        for (int32_t sequence = 0; sequence < p->sequences; sequence++) {
            Span all = sequence_span(&p->queries, sequence);
            for (int32_t done = 0; done < all.length; done += MAX_TILE_ROWS) {
                Span some = {all.batch, all.start + done, min32(all.length - done, MAX_TILE_ROWS)};
                sum += sum_over_tokens(call, some, (int32_t)head);
            }
        }
        store_element(row_at(&p->dsinks, 0, 0, head), p->dsinks.dtype, 0, (float)sum);
    }
    cattn_restore_float_mode(saved);
}

void cattn_differentiate_sinks(const Problem *p, const Kernels *kernels, const cattn_where *where) {
    SinkGradients call = {.problem = p, .kernels = kernels};
    double rows = (double)p->q.shape[BATCH] * p->queries.tokens * p->heads;
    int32_t threads = useful_threads(cattn_count_threads(where), p->heads,
                                     rows * 32 * p->value_dim); /* it waits for memory */
    cattn_run_in_parallel(where, threads, differentiate_heads, &call);
}
