#include "cpu/mask_summary.h"

#include "cpu/evaluator.h"
#include "cpu/intervals.h"
#include "cpu/pool.h"
#include "cpu/schedule.h"
#include "cpu/system.h"

enum { MOST_SCAN_THREADS = 64 };

/* Beyond any memory, so a call that needs more fails as one that needs this does. */
#define MOST_BYTES 0x1p60

typedef struct Grid {
    int64_t heads, lines, columns;
    bool by_sequence;
} Grid;

/* What the threads of a call share. They claim lines. */
typedef struct Scan {
    const Problem *problem;
    const Cells *others;
    const Kernels *kernels;
    uint8_t *kinds;
    char *memory;
    _Atomic int64_t claimed;
} Scan;

/* What one thread has. */
typedef struct Worker {
    const Scan *scan;
    Evaluator evaluator;
    Interval *intervals;

    /* Its line, with the first argument of the function that stands for the box's first query. */
    Box box;
    int32_t query;
    uint8_t *kinds;
} Worker;

static int64_t count_cells(int64_t tokens) {
    return CEIL_DIV(tokens, SUMMARY_CELL);
}

static Grid measure_grid(const Problem *p) {
    uint32_t dependence = dependence_of(p->mask_mod);
    Grid grid = {.heads = dependence & ON_HEAD ? p->heads : 1,
                 .lines = count_cells(p->queries.tokens),
                 .columns = count_cells(p->keys.tokens),
                 .by_sequence = dependence & ON_BATCH || has_ragged_side(p)};
    if (grid.by_sequence)
        grid.lines = p->queries.offsets ? grid.lines + p->sequences : grid.lines * p->sequences;
    return grid;
}

/* A packed sequence has a line more than its tokens fill, since it may begin within a cell. */
static int64_t first_line(const Problem *p, Grid grid, int32_t sequence, Span queries) {
    if (p->queries.offsets)
        return queries.start / SUMMARY_CELL + (int64_t)sequence;
    return grid.by_sequence ? sequence * count_cells(p->queries.tokens) : 0;
}

size_t cattn_mask_summary_bytes(const Problem *p) {
    Grid grid = measure_grid(p);
    return (size_t)fmin((double)grid.heads * (double)grid.lines * (double)grid.columns, MOST_BYTES);
}

int32_t cattn_kind_by_mask_mod(const Head *head, const uint8_t *summary, Box box) {
    Grid grid = measure_grid(head->problem);
    int64_t line = first_line(head->problem, grid, head->sequence, head->queries);
    return kind_of_box(&(Cells){.kinds = summary + line * grid.columns,
                                .head_stride = grid.heads > 1 ? grid.lines * grid.columns : 0,
                                .query_stride = grid.columns,
                                .key_stride = 1,
                                .queries = SUMMARY_CELL,
                                .keys = SUMMARY_CELL},
                       box);
}

/* ---- One line -------------------------------------------------------------------------------- */

static uint8_t evaluate_cell(const Worker *worker, Range keys) {
    const Evaluator *e = &worker->evaluator;
    Box box = worker->box;
    int32_t rows = box.queries.end - box.queries.begin, width = keys.end - keys.begin, visible = 0;
    Value counts[SUMMARY_CELL];
    cattn_evaluate_lines(e, (Corner){box.sequence, box.heads.begin, 0, worker->query, keys.begin});
    for (int32_t lane = 0; lane < rows; lane += e->shape.lanes) {
        Operand a = cattn_evaluate_pairs(e, lane, width);
        Instruction count = {
            .node.opcode = OP_COUNT, .to = {counts, 0, true}, .a = a, .b = a, .c = a};
        e->kernels->execute(&count, 1, lane, width);
        for (int32_t i = lane; i < min32(lane + e->shape.lanes, rows); i++)
            visible += counts[i].i;
        if (visible != 0 && visible != min32(lane + e->shape.lanes, rows) * width)
            return PARTIAL;
    }
    return visible ? FULL : HIDDEN;
}

/* Bounds settle most of a line in a few long runs. Only a cell that they leave open is evaluated.
 */
// NOLINTNEXTLINE(misc-no-recursion): each level halves the keys
static void classify_keys(const Worker *worker, Range keys) {
    Box box = worker->box;
    box.keys = keys;
    const Cells *others = worker->scan->others;
    if (others && classify_box(others, box) == BOX_IS_HIDDEN)
        return;
    int32_t first = keys.begin / SUMMARY_CELL, cells = (int32_t)count_cells(keys.end) - first;
    box.queries = (Range){worker->query, worker->query + (box.queries.end - box.queries.begin)};
    int32_t kind = cattn_bound_mask(worker->scan->problem->mask_mod, box, worker->intervals);
    if (kind != PARTIAL) {
        memset(worker->kinds + first, kind, (size_t)cells);
    } else if (cells == 1) {
        worker->kinds[first] = evaluate_cell(worker, keys);
    } else {
        int32_t middle = (first + cells / 2) * SUMMARY_CELL;
        classify_keys(worker, (Range){keys.begin, middle});
        classify_keys(worker, (Range){middle, keys.end});
    }
}

static void scan_line(Worker *worker, int32_t sequence, int32_t head, int32_t query) {
    const Scan *scan = worker->scan;
    const Problem *p = scan->problem;
    Grid grid = measure_grid(p);
    Span queries = sequence_span(&p->queries, sequence);
    int32_t keys = sequence_span(&p->keys, sequence).length;
    int64_t line = first_line(p, grid, sequence, queries) + query / SUMMARY_CELL;
    worker->kinds = scan->kinds + (head * grid.lines + line) * grid.columns;
    worker->query = first_query_argument(&p->rules, p->has_cache, queries.length, keys) + query;
    worker->box = (Box){.sequence = sequence,
                        .heads = {head, grid.heads > 1 ? head + 1 : p->heads},
                        .queries = {query, min32(query + SUMMARY_CELL, queries.length)}};
    int32_t position = first_position(&p->rules, queries.length, keys) + query;
    Range band =
        scan->others ? band_of_cells(&p->rules, position, position, keys) : (Range){0, keys};
    memset(worker->kinds, HIDDEN, (size_t)count_cells(keys));
    if (band.begin < band.end)
        classify_keys(worker, band);
}

/* ---- Threads --------------------------------------------------------------------------------- */

static TileShape shape_of_cells(const Problem *p, int32_t lanes) {
    int32_t rows = min32(ROUND_UP(p->queries.tokens, LINE_WORDS), SUMMARY_CELL);
    return (TileShape){lanes, rows, SUMMARY_CELL, 1};
}

static size_t interval_bytes(const Problem *p) {
    return ROUND_UP((size_t)p->mask_mod->count * sizeof(Interval), CACHE_LINE);
}

static size_t thread_bytes(const Problem *p) {
    return interval_bytes(p) + cattn_evaluator_bytes(p->mask_mod, shape_of_cells(p, LINE_WORDS));
}

static void scan_lines(void *argument, int32_t thread) {
    Scan *scan = argument;
    const Problem *p = scan->problem;
    Grid grid = measure_grid(p);
    char *memory = scan->memory + thread * thread_bytes(p);
    FloatMode saved = cattn_enter_float_mode();
    Worker worker = {.scan = scan, .intervals = (Interval *)memory};
    cattn_start_evaluator(&worker.evaluator, p->mask_mod, shape_of_cells(p, scan->kernels->lanes),
                          scan->kernels, memory + interval_bytes(p));
    int64_t claim = scan->claimed++, before = 0;
    for (int32_t sequence = 0; sequence < (grid.by_sequence ? p->sequences : 1); sequence++) {
        int64_t lines = count_cells(sequence_span(&p->queries, sequence).length);
        for (; claim - before < lines * grid.heads; claim = scan->claimed++)
            scan_line(&worker, sequence, (int32_t)((claim - before) / lines),
                      (int32_t)((claim - before) % lines) * SUMMARY_CELL);
        before += lines * grid.heads;
    }
    cattn_restore_float_mode(saved);
}

/* A cell that is evaluated costs about as much as a few multiply-adds for each pair. */
static int32_t most_threads(const Problem *p) {
    Grid grid = measure_grid(p);
    return useful_threads(MOST_SCAN_THREADS, (double)grid.heads * (double)grid.lines,
                          4.0 * SUMMARY_CELL * SUMMARY_CELL * (double)cattn_mask_summary_bytes(p));
}

size_t cattn_mask_scan_bytes(const Problem *p) {
    return most_threads(p) * thread_bytes(p);
}

void cattn_summarize_mask(const Problem *p, const Cells *cells, const Kernels *kernels,
                          void *summary, void *memory, const cattn_where *where) {
    /* A line that serves every sequence must not lose what a mask hides in the first alone. */
    Cells others[SOURCES] = {0};
    for (int32_t source = 0; cells && source < SOURCES; source++)
        if (measure_grid(p).by_sequence || !cells[source].sequence_stride)
            others[source] = cells[source];
    Scan scan = {p, cells ? others : NULL, kernels, summary, memory, 0};
    cattn_run_in_parallel(where, min32(most_threads(p), cattn_count_threads(where)), scan_lines,
                          &scan);
}
