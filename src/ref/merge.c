/* Merging partial results as a reader would write it: a softmax over the parts' LSEs, in double. */
#include "ref/access.h"
#include "ref/reference.h"

#include <math.h>

static void merge_row(const Merge *merge, int32_t batch, int32_t token, int32_t head) {
    double lse_max = -INFINITY, sum = 0, total[CATTN_MAX_DIM] = {0};
    for (int32_t part = 0; part < merge->count; part++)
        lse_max = fmax(lse_max, element(&merge->lses[part], batch, token, head, 0));
    for (int32_t part = 0; part < merge->count; part++) {
        double lse = element(&merge->lses[part], batch, token, head, 0);
        if (lse == -INFINITY)
            continue;
        double weight = exp(lse - lse_max);
        sum += weight;
        for (int32_t c = 0; c < merge->out.shape[DIM]; c++)
            total[c] += weight * element(&merge->outs[part], batch, token, head, c);
    }
    double lse = lse_max + log(sum);
    store_row(&merge->out, batch, token, head, total, sum == 0 ? 0 : 1 / sum);
    if (is_given(&merge->lse))
        store_row(&merge->lse, batch, token, head, &lse, 1);
}

cattn_status cattn_reference_merge(const Merge *merge, const cattn_where *where) {
    (void)where;
    for (int32_t batch = 0; batch < merge->out.shape[BATCH]; batch++)
        for (int32_t token = 0; token < merge->out.shape[TOKEN]; token++)
            for (int32_t head = 0; head < merge->out.shape[HEAD]; head++)
                merge_row(merge, batch, token, head);
    return CATTN_OK;
}
