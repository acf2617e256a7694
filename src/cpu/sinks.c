#include "cpu/sinks.h"

#include "cpu/pool.h"
#include "cpu/schedule.h"
#include "cpu/system.h"

#include <math.h>

static double sink_of(const Problem *problem, int32_t head) {
    return load_element(row_at(&problem->sinks, 0, 0, head), problem->sinks.dtype, 0);
}

void cattn_add_sinks(const Head *head, Scale scale, QueryTile *tile, float lse[]) {
    Row row = first_row_of(head, tile);
    for (int32_t i = 0; i < tile->rows; i++, row = next_row(head, row)) {
        double sink = sink_of(head->problem, row.head);
        if (tile->row_sum[i] == 0) { /* it stays 0, which gives an output of 0 */
            lse[i] = (float)sink;
            continue;
        }
        /* Where the sum overflows, the keys have no weight that a float can hold. */
        double row_max = tile->row_max[i] * scale.in_softmax;
        float sum = tile->row_sum[i] + expf((float)(sink - row_max));
        lse[i] = (float)(isinf(sum) ? sink : row_max + logf(sum));
        tile->row_sum[i] = sum;
    }
}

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

/* The sum of the sink's weight times -delta, over at most MAX_TILE_ROWS tokens. */
static double sum_over_tokens(const SinkGradients *call, Span tokens, int32_t head) {
    const Problem *p = call->problem;
    Rows douts, outs;
    float dots[MAX_TILE_ROWS];
    find_tokens(&p->dout, tokens, head, &douts);
    find_tokens(&p->out, tokens, head, &outs);
    call->kernels->dot_rows(dots, &douts, &outs);
    double sum = 0;
    for (int32_t i = 0; i < tokens.length; i++) {
        int32_t token = tokens.start + i;
        double lse = *(float *)row_at(&p->lse, tokens.batch, token, head);
        double dlse =
            is_given(&p->dlse) ? *(float *)row_at(&p->dlse, tokens.batch, token, head) : 0;
        double exponent = sink_of(p, head) - lse;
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
