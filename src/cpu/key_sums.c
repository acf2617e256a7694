#include "cpu/key_sums.h"

static int64_t offset_of(const KeySums *sums, int32_t key) {
    return (int64_t)(key - sums->keys.begin) * sums->run.stride;
}

void cattn_clear_sums(KeySums *sums, Range keys) {
    sums->keys = keys;
    size_t bytes = offset_of(sums, keys.end) * sizeof(float);
    memset(sums->run.words, 0, bytes);
    if (sums->total.words != sums->run.words)
        memset(sums->total.words, 0, bytes);
}

void cattn_end_run(const KeySums *sums, Range seen) {
    float *run = sums->run.words, *total = sums->total.words;
    if (total == run)
        return;
    Range keys = intersect(seen, sums->keys);
    for (int64_t i = offset_of(sums, keys.begin), end = offset_of(sums, keys.end); i < end; i++) {
        total[i] += run[i];
        run[i] = 0;
    }
}

void cattn_store_sums(const KeySums *sums, const Kernels *kernels, const Head *head,
                      const cattn_tensor *tensor, float factor) {
    const Visibility *rules = &head->problem->rules;
    int32_t origin = first_position(rules, head->queries.length, head->keys.length);
    for (int32_t first = sums->keys.begin; first < sums->keys.end; first += MAX_ROWS) {
        Rows rows;
        cattn_find_keys(head, (Range){first, min32(first + MAX_ROWS, sums->keys.end)}, tensor,
                        &rows);
        Panel total = sums->total;
        total.words += offset_of(sums, first);
        /* A key that no query sees gets zeros, even if it has shared a step with a NaN. */
        for (int32_t i = 0; i < rows.count; i++) {
            Range seeing = seeing_queries(rules, origin, first + i, head->queries.length);
            if (seeing.begin == seeing.end)
                memset(total.words + (int64_t)i * total.stride, 0, total.stride * sizeof(float));
        }
        kernels->store_panel(&rows, &total, factor);
    }
}
