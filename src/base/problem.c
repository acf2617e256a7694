#include "base/problem.h"

static void fill_token(const cattn_tensor *tensor, int32_t batch, int32_t token, float value) {
    for (int32_t head = 0; head < tensor->shape[HEAD]; head++) {
        void *row = row_at(tensor, batch, token, head);
        for (int32_t c = 0; c < tensor->shape[DIM]; c++) {
            if (tensor->dtype == CATTN_U8)
                ((uint8_t *)row)[c * tensor->stride[DIM]] = (uint8_t)value;
            else
                store_element(row, tensor->dtype, c * tensor->stride[DIM], value);
        }
    }
}

void cattn_fill_unused(const cattn_tensor *tensor, const Sequences *side, int32_t count,
                       float value) {
    if (!is_ragged(side) || is_empty(tensor))
        return;
    for (int32_t batch = 0; batch < tensor->shape[BATCH]; batch++)
        for (int32_t token = 0; token < side->tokens; token++)
            if (!token_is_used(side, count, batch, token))
                fill_token(tensor, batch, token, value);
}

void cattn_clear_floats(const cattn_tensor *tensor) {
    if (is_empty(tensor))
        return;
    int inner = tensor->shape[DIM] > 1 ? DIM : TOKEN;
    int64_t tokens = inner == DIM ? tensor->shape[TOKEN] : 1;
    int64_t count = tensor->shape[inner], stride = tensor->stride[inner];
    for (int64_t batch = 0; batch < tensor->shape[BATCH]; batch++)
        for (int64_t head = 0; head < tensor->shape[HEAD]; head++)
            for (int64_t token = 0; token < tokens; token++) {
                float *run = row_at(tensor, batch, token, head);
                for (int64_t i = 0; i < count; i++)
                    run[i * stride] = 0;
            }
}
