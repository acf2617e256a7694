#include "cpu/summarize.h"

#include "cpu/mask_summary.h"
#include "cpu/pool.h"
#include "cpu/schedule.h"

/* So many cells side by side are read row by row, which is the order of their memory. */
enum { SCANNED_CELLS = 128, SCANNED_KEYS = SCANNED_CELLS * SUMMARY_CELL };

/* What has been seen in a cell. With both, it is partial, and need not be read further. */
enum { NOT_HIDDEN = 1, NOT_FULL = 2 };

/* What the threads of a call share. They claim rows of cells. */
typedef struct BlockScan {
    const cattn_tensor *tensor;
    const Visibility *rules;           /* or NULL. The cells that these hide are not read. */
    int32_t least_origin, most_origin; /* of the sequences' first queries */
    uint8_t *kinds;
    int64_t rows_of_cells;
    _Atomic int64_t claimed;
} BlockScan;

static inline uint8_t findings(bool not_hidden, bool not_full) {
    return (uint8_t)(not_hidden * NOT_HIDDEN | not_full * NOT_FULL);
}

/* These loops compare bits and have no branches, so the compiler turns them into vector code. */
static inline uint8_t inspect(const void *from, int32_t dtype, int64_t stride, int64_t count) {
    if (dtype == CATTN_BOOL) {
        uint8_t not_false = 0, not_true = 0;
        for (int64_t i = 0; i < count; i++) {
            not_false |= ((const uint8_t *)from)[i * stride];
            not_true |= ((const uint8_t *)from)[i * stride] == 0;
        }
        return findings(not_false, not_true);
    }
    uint32_t minus_infinity = dtype == CATTN_F32    ? 0xff800000
                              : dtype == CATTN_BF16 ? 0xff80
                                                    : 0xfc00;
    uint32_t sign = dtype == CATTN_F32 ? 0x80000000 : 0x8000, not_hidden = 0, not_zero = 0;
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = dtype == CATTN_F32 ? bits_of_float(((const float *)from)[i * stride])
                                           : ((const uint16_t *)from)[i * stride];
        not_hidden |= bits ^ minus_infinity;
        not_zero |= bits;
    }
    return findings(not_hidden, not_zero & ~sign);
}

static void scan_cells(const cattn_tensor *tensor, const char *corner, int64_t rows, int64_t keys,
                       uint8_t *kinds) {
    static const uint8_t kind_of[] = {
        [NOT_HIDDEN] = FULL, [NOT_FULL] = HIDDEN, [NOT_HIDDEN | NOT_FULL] = PARTIAL};
    int32_t dtype = tensor->dtype;
    int64_t bytes = element_bytes(dtype), stride = tensor->stride[DIM];
    int64_t cells = CEIL_DIV(keys, SUMMARY_CELL), undecided = cells;
    uint8_t seen[SCANNED_CELLS] = {0};
    for (int64_t row = 0; row < rows && undecided > 0; row++) {
        for (int64_t cell = 0; cell < cells; cell++) {
            if (kind_of[seen[cell]] == PARTIAL)
                continue;
            int64_t key = cell * SUMMARY_CELL, count = min64(keys - key, SUMMARY_CELL);
            const char *from = corner + (row * tensor->stride[TOKEN] + key * stride) * bytes;
            seen[cell] |= stride == 1 && count == SUMMARY_CELL
                              ? inspect(from, dtype, 1, SUMMARY_CELL)
                              : inspect(from, dtype, stride, count);
            undecided -= kind_of[seen[cell]] == PARTIAL;
        }
    }
    for (int64_t cell = 0; cell < cells; cell++)
        kinds[cell] = kind_of[seen[cell]];
}

static Range find_band(const BlockScan *scan, int32_t query, int32_t keys) {
    if (!scan->rules || !scan->tensor->stride[TOKEN] || !scan->tensor->stride[DIM])
        return (Range){0, keys};
    return band_of_cells(scan->rules, scan->least_origin + query, scan->most_origin + query, keys);
}

static void scan_rows(void *argument, int32_t thread) {
    (void)thread;
    BlockScan *scan = argument;
    const cattn_tensor *tensor = scan->tensor;
    int64_t heads = cattn_cells_along(tensor, HEAD), per_head = cattn_cells_along(tensor, TOKEN);
    int64_t keys = size_without_repeats(tensor, DIM);
    int64_t key_bytes = tensor->stride[DIM] * element_bytes(tensor->dtype);
    for (int64_t index; (index = scan->claimed++) < scan->rows_of_cells;) {
        int64_t query = index % per_head * SUMMARY_CELL, head = index / per_head;
        int64_t rows = min64(size_without_repeats(tensor, TOKEN) - query, SUMMARY_CELL);
        const char *row = row_at(tensor, head / heads, query, head % heads);
        uint8_t *kinds = scan->kinds + index * cattn_cells_along(tensor, DIM);
        Range band = find_band(scan, (int32_t)query, (int32_t)keys);
        memset(kinds, HIDDEN, (size_t)cattn_cells_along(tensor, DIM));
        for (int64_t key = band.begin; key < band.end; key += SCANNED_KEYS)
            scan_cells(tensor, row + key * key_bytes, rows, min64(band.end - key, SCANNED_KEYS),
                       kinds + key / SUMMARY_CELL);
    }
}

static void scan_blocks(BlockScan *scan, const cattn_where *where) {
    const cattn_tensor *tensor = scan->tensor;
    scan->rows_of_cells = cattn_count_cells(tensor) / cattn_cells_along(tensor, DIM);
    double cost = 4; /* a byte takes about as long as so many multiply-adds */
    for (int axis = 0; axis < AXES; axis++)
        cost *= (double)size_without_repeats(tensor, axis);
    int32_t threads = useful_threads(cattn_count_threads(where), (double)scan->rows_of_cells,
                                     cost * (double)element_bytes(tensor->dtype));
    cattn_run_in_parallel(where, threads, scan_rows, scan);
}

void cattn_cpu_summarize(const cattn_tensor *tensor, void *summary, const cattn_where *where) {
    scan_blocks(&(BlockScan){.tensor = tensor, .kinds = summary}, where);
}

/* Such a summary serves only this problem. */
static void summarize_band(const Problem *p, const cattn_tensor *tensor, void *summary,
                           const cattn_where *where) {
    BlockScan scan = {.tensor = tensor,
                      .rules = &p->rules,
                      .least_origin = CATTN_MAX_TOKENS,
                      .most_origin = -CATTN_MAX_TOKENS,
                      .kinds = summary};
    for (int32_t s = 0; s < p->sequences; s++) {
        int32_t origin = first_position(&p->rules, sequence_span(&p->queries, s).length,
                                        sequence_span(&p->keys, s).length);
        scan.least_origin = min32(scan.least_origin, origin);
        scan.most_origin = max32(scan.most_origin, origin);
    }
    scan_blocks(&scan, where);
}

static size_t bytes_to_make(const cattn_tensor *tensor, Summary given) {
    return given.bytes || is_empty(tensor) ? 0 : (size_t)cattn_count_cells(tensor);
}

static size_t bytes_for_tensors(const Problem *p) {
    return ROUND_UP(bytes_to_make(&p->mask, p->mask_summary) +
                        bytes_to_make(&p->bias, p->bias_summary),
                    CACHE_LINE);
}

static bool lacks_mask_summary(const Problem *p) {
    return p->mask_mod && !p->mask_mod_summary.bytes;
}

size_t cattn_missing_summary_bytes(const Problem *p) {
    size_t bytes = bytes_for_tensors(p);
    if (lacks_mask_summary(p))
        bytes += cattn_mask_scan_bytes(p) + ROUND_UP(cattn_mask_summary_bytes(p), CACHE_LINE);
    return bytes;
}

/* Returns the bytes that it took. */
static size_t make_if_missing(const Problem *p, const cattn_tensor *tensor, Summary *summary,
                              char *memory, const cattn_where *where) {
    size_t bytes = bytes_to_make(tensor, *summary);
    if (bytes) {
        summarize_band(p, tensor, memory, where);
        *summary = (Summary){memory, bytes};
    }
    return bytes;
}

void cattn_prepare_summaries(const Problem *problem, const Kernels *kernels,
                             const cattn_where *where, Summaries *summaries) {
    Problem p = *problem;
    char *memory = where->workspace;
    memory += make_if_missing(problem, &p.mask, &p.mask_summary, memory, where);
    make_if_missing(problem, &p.bias, &p.bias_summary, memory, where);
    cattn_find_cells(&p, summaries->cells);
    summaries->of_mask_mod = p.mask_mod_summary.data;
    if (lacks_mask_summary(problem)) {
        memory = (char *)where->workspace + bytes_for_tensors(problem);
        uint8_t *summary = (uint8_t *)memory + cattn_mask_scan_bytes(problem);
        cattn_summarize_mask(problem, summaries->cells, kernels, summary, memory, where);
        summaries->of_mask_mod = summary;
    }
}
