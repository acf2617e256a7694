/* The loop nest of decoding. Start reading at attend_piece.
 *
 * All the rows that read a KV head are one tile, and nothing is packed. While a thread works on one
 * block of a bundle's keys, its products prefetch the next in the order of its addresses. */
#include "cpu/decode.h"

#include "cpu/modifiers.h"
#include "cpu/pieces.h"
#include "cpu/pool.h"
#include "cpu/results.h"
#include "cpu/system.h"

#include <float.h>
#include <math.h>

/* With more rows than this, packing the keys pays. */
enum { MOST_DECODED_ROWS = 16 };

/* What the threads of a call share. */
typedef struct Decode {
    const Kernels *kernels;
    const Cells *cells;
    char *partials, *scratch;
    size_t partial_bytes, scratch_bytes;
    Pieces pieces;
    atomic_int finished[MOST_PARTIALS]; /* pieces of a bundle, counted at its first partial */
} Decode;

/* A tile's state at the end of a piece. */
typedef struct Partial {
    float row_max[MOST_DECODED_ROWS], row_sum[MOST_DECODED_ROWS];
    float output[];
} Partial;

/* The keys or the values. */
typedef struct Stream {
    const cattn_tensor *tensor;
    cattn_tensor staged; /* absent if the products can read the tensor's rows */
    Rows block;          /* of the bundle's first head */
    Ahead ahead;
} Stream;

/* What one thread has. */
typedef struct Worker {
    Decode *call;
    const Kernels *kernels;
    DecodeScratch scratch;
    Head head; /* whichever of the bundle it is working on */
    Scale scales[MOST_BUNDLE_HEADS];
    Stream keys, values;
    Modifiers *modifiers; /* or NULL */
} Worker;

int32_t cattn_most_decoded_queries(const Problem *problem, const Kernels *kernels) {
    int32_t rows = min32(MOST_DECODED_ROWS, float_kernels(kernels)->tile_rows);
    int32_t queries = min32(rows / group_size(problem), problem->queries.tokens);
    bool has_any = is_ragged(&problem->queries) || problem->queries.tokens == queries;
    return has_any && !problem->invariant ? queries : 0;
}

/* ---- Reading --------------------------------------------------------------------------------- */

static void open_stream(Stream *stream, const cattn_tensor *tensor, int32_t lanes) {
    int64_t dim = tensor->shape[DIM], bytes = element_bytes(tensor->dtype);
    stream->tensor = tensor;
    stream->staged = (cattn_tensor){0};
    if (tensor->stride[DIM] != 1 || dim % lanes)
        stream->staged = (cattn_tensor){
            .dtype = CATTN_F32, .shape[DIM] = ROUND_UP(dim, lanes), .stride[DIM] = 1};
    stream->ahead.head_bytes = tensor->stride[HEAD] * bytes;
    stream->ahead.row_bytes = tensor->stride[DIM] == 1 ? dim * bytes : 0;
}

static void expect_block(Stream *stream, const Piece *piece, Range block) {
    cattn_find_keys(&piece->head, block, stream->tensor, &stream->ahead.rows);
    stream->ahead.heads = piece->heads;
    stream->ahead.head = stream->ahead.row = 0;
}

/* The block that was expected is the current one now. */
static void advance(Stream *stream) {
    const Rows *next = &stream->ahead.rows;
    memcpy(&stream->block, next, offsetof(Rows, at) + next->count * sizeof *next->at);
    stream->ahead.row = next->count;
}

/* The step's rows for one head of the bundle, as the products need them. */
static void find_rows(const Worker *worker, const Stream *stream, int32_t member, const Step *step,
                      const QueryTile *tile, Rows *rows) {
    static const float zeros[CATTN_MAX_CACHE_DIM];
    const Rows *block = &stream->block;
    bool is_staged = is_given(&stream->staged);
    void *nothing = is_staged ? NULL : (void *)zeros;
    int32_t first = step->first_key - step->block.begin, count = step->keys[tile->vectors - 1];
    int32_t present = min32(count, block->count - first), padded = ROUND_UP(count, IN_PLACE_KEYS);
    int64_t offset = member * stream->ahead.head_bytes;
    for (int32_t i = 0; i < present; i++)
        rows->at[i] = block->at[first + i] ? (char *)block->at[first + i] + offset : nothing;
    for (int32_t i = present; i < padded; i++)
        rows->at[i] = nothing;
    rows->tensor = stream->tensor;
    if (is_staged) {
        Panel panel = {worker->scratch.staged, 0, (int32_t)stream->staged.shape[DIM]};
        rows->count = padded;
        worker->kernels->pack_along(&panel, rows);
        for (int32_t i = 0; i < padded; i++)
            rows->at[i] = panel.words + i * panel.stride;
        rows->tensor = &stream->staged;
    }
    rows->count = count;
}

/* ---- A tile's start and end ------------------------------------------------------------------ */

static Panel output_of(const Worker *worker, const QueryTile *tile) {
    int32_t width = ROUND_UP(worker->head.problem->value_dim, worker->kernels->lanes);
    return (Panel){tile->output, width, width};
}

static void start_tile(Worker *worker, QueryTile *tile, Scale *scale) {
    const Head *head = &worker->head;
    const Problem *problem = head->problem;
    cattn_place_tile(head, worker->kernels, 0, tile);
    *scale = cattn_scale_of(head);
    if (worker->modifiers)
        cattn_load_modifiers(worker->modifiers, tile);

    Rows rows;
    cattn_find_queries(head, tile, &problem->q, &rows);
    while (rows.count % IN_PLACE_ROWS)
        rows.at[rows.count++] = NULL;
    int32_t width = ROUND_UP(problem->dim, worker->kernels->lanes);
    worker->kernels->pack_along(&(Panel){tile->queries, width, width}, &rows);
    float factor = scale->in_queries;
    for (int32_t i = 0; i < rows.count * width; i++)
        tile->queries[i] *= factor;
    memset(tile->output, 0, sizeof(float) * rows.count * output_of(worker, tile).width);
}

static void store_results(const Worker *worker, QueryTile *tile, Scale scale) {
    const Head *head = &worker->head;
    Panel output = output_of(worker, tile);
    cattn_finish_rows(head, scale, tile);
    for (int32_t i = 0; i < tile->rows; i++) {
        float *row = output.words + i * output.stride;
        float ratio = cattn_output_factor(head) / tile->row_sum[i];
        if (tile->row_sum[i] == 0) /* the row may hold NaN from a hidden value */
            memset(row, 0, sizeof(float) * output.width);
        else
            for (int32_t column = 0; column < output.width; column++)
                row[column] *= ratio;
    }
    Rows rows;
    cattn_find_queries(head, tile, &head->problem->out, &rows);
    worker->kernels->store_panel(&rows, &output, 1);
}

static Partial *partial_at(const Decode *call, int32_t index) {
    return (Partial *)(call->partials + index * call->partial_bytes);
}

static void save_partial(const Worker *worker, const QueryTile *tile, Partial *partial) {
    memcpy(partial->row_max, tile->row_max, sizeof(float) * tile->rows);
    memcpy(partial->row_sum, tile->row_sum, sizeof(float) * tile->rows);
    memcpy(partial->output, tile->output,
           sizeof(float) * tile->rows * output_of(worker, tile).width);
}

/* Gives the tile the state that one pass over all the pieces would have left. */
static void merge_partials(const Worker *worker, QueryTile *tile, Scale scale, Range partials) {
    int32_t width = output_of(worker, tile).width;
    for (int32_t i = 0; i < tile->rows; i++) {
        float row_max = -FLT_MAX, *output = tile->output + i * width;
        for (int32_t index = partials.begin; index < partials.end; index++)
            row_max = fmaxf(row_max, partial_at(worker->call, index)->row_max[i]);
        tile->row_max[i] = row_max;
        tile->row_sum[i] = 0;
        memset(output, 0, sizeof(float) * width);
        for (int32_t index = partials.begin; index < partials.end; index++) {
            const Partial *partial = partial_at(worker->call, index);
            float weight = expf((partial->row_max[i] - row_max) * (float)scale.in_softmax);
            tile->row_sum[i] += weight * partial->row_sum[i];
            for (int32_t column = 0; column < width; column++)
                output[column] += weight * partial->output[i * width + column];
        }
    }
}

/* Of a sequence's pieces, whichever is finished last merges them all, in their own order. */
static void finish_piece(Worker *worker, const Piece *piece) {
    QueryTile *tiles = worker->scratch.tiles;
    if (piece->count > 1) {
        for (int32_t member = 0; member < piece->heads; member++)
            save_partial(worker, tiles + member,
                         partial_at(worker->call, partial_of(piece, member, piece->index)));
        if (++worker->call->finished[partial_of(piece, 0, 0)] < piece->count)
            return;
    }
    for (int32_t member = 0; member < piece->heads; member++) {
        worker->head.kv_head = piece->head.kv_head + member;
        Scale scale = worker->scales[member];
        if (worker->modifiers)
            cattn_share_scale(worker->modifiers, &scale);
        if (piece->count > 1)
            merge_partials(
                worker, tiles + member, scale,
                (Range){partial_of(piece, member, 0), partial_of(piece, member, piece->count)});
        store_results(worker, tiles + member, scale);
    }
}

/* ---- The loops ------------------------------------------------------------------------------- */

static void attend_step(Worker *worker, int32_t member, Step *step) {
    const Kernels *kernels = worker->kernels;
    Modifiers *modifiers = worker->modifiers;
    QueryTile *tile = worker->scratch.tiles + member;
    Scale scale = worker->scales[member];
    step->first_key = step->block.begin;
    for (int32_t v = 0; v < tile->vectors; v++)
        step->keys[v] = step->block.end - step->block.begin;
    if (modifiers) {
        if (!cattn_enter_block(modifiers, tile, tile, step->block) ||
            !cattn_narrow_step(modifiers, tile, step))
            return;
        cattn_share_scale(modifiers, &scale);
        cattn_prepare_changes(modifiers, tile, step);
    }

    Rows rows;
    find_rows(worker, &worker->keys, member, step, tile, &rows);
    kernels->score_in_place(tile, step, &rows, &worker->keys.ahead);
    if (modifiers)
        cattn_modify_scores(modifiers, tile, step);
    kernels->softmax(tile, step, (float)(scale.in_softmax * LOG2_E));
    if (modifiers && modifiers->changes.threshold)
        kernels->drop(tile, step, &modifiers->changes);
    find_rows(worker, &worker->values, member, step, tile, &rows);
    kernels->accumulate_in_place(tile, step, &rows, &worker->values.ahead);
}

static Range block_of(const Worker *worker, const Piece *piece, int32_t key) {
    Range block = block_from(key, piece->keys.end, DECODE_BLOCK_KEYS);
    return whole_steps(worker->kernels, block.begin, block.end);
}

static void expect(Worker *worker, const Piece *piece, int32_t key) {
    expect_block(&worker->keys, piece, block_of(worker, piece, key));
    expect_block(&worker->values, piece, block_of(worker, piece, key));
}

/* The piece's first block has been expected. It claims the next piece one block early, so as to
 * expect that one's, and returns whether there was one. */
static bool attend_piece(Worker *worker, const Piece *piece, Piece *next) {
    Upcoming unused = {.count = MAX_UPCOMING};
    Step step = {.upcoming = &unused, .scores = worker->scratch.scores};
    worker->head = piece->head;
    for (int32_t member = 0; member < piece->heads; member++, worker->head.kv_head++)
        start_tile(worker, worker->scratch.tiles + member, worker->scales + member);

    bool has_next = false;
    int32_t key = piece->keys.begin;
    do {
        step.block = block_of(worker, piece, key);
        key = step.block.end;
        advance(&worker->keys);
        advance(&worker->values);
        if (key < piece->keys.end)
            expect(worker, piece, key);
        else if ((has_next = cattn_claim_piece(&worker->call->pieces, next)))
            expect(worker, next, next->keys.begin);

        worker->head.kv_head = piece->head.kv_head;
        for (int32_t member = 0; member < piece->heads; member++, worker->head.kv_head++)
            if (piece->keys.begin < piece->keys.end)
                attend_step(worker, member, &step);
    } while (key < piece->keys.end);

    finish_piece(worker, piece);
    return has_next;
}

static DecodeScratch lay_out(const Problem *problem, const Kernels *kernels, void *memory) {
    int32_t rows = cattn_most_decoded_queries(problem, kernels) * group_size(problem);
    return cattn_lay_out_decode(problem, kernels, cattn_most_bundle_heads(problem), rows, memory);
}

static void attend_pieces(void *argument, int32_t thread) {
    Decode *call = argument;
    const Problem *problem = call->pieces.problem;
    const Kernels *kernels = call->kernels;
    FloatMode saved = cattn_enter_float_mode();
    Worker worker = {.call = call,
                     .kernels = kernels,
                     .scratch =
                         lay_out(problem, kernels, call->scratch + thread * call->scratch_bytes)};
    Modifiers modifiers;
    if (changes_scores(problem)) {
        modifiers = (Modifiers){.kernels = kernels,
                                .head = &worker.head,
                                .cells = call->cells,
                                .scratch = worker.scratch.modifiers};
        cattn_start_modifiers(&modifiers, problem);
        worker.modifiers = &modifiers;
    }
    /* No product writes the lanes past a tile's last row. */
    memset(worker.scratch.scores, 0, sizeof(float) * DECODE_BLOCK_KEYS * kernels->tile_rows);
    open_stream(&worker.keys, &problem->k, kernels->lanes);
    open_stream(&worker.values, &problem->v, kernels->lanes);
    if (problem->v.data == problem->k.data) /* the keys bring the values with them */
        worker.values.ahead.row_bytes = 0;

    Piece next = {0};
    bool has_next = cattn_claim_piece(&call->pieces, &next);
    if (has_next)
        expect(&worker, &next, next.keys.begin);
    while (has_next) {
        Piece piece = next;
        has_next = attend_piece(&worker, &piece, &next);
    }
    cattn_restore_float_mode(saved);
}

/* ---- A call ---------------------------------------------------------------------------------- */

/* Sets the sizes and the most threads, and returns the bytes of all the partials. */
static size_t measure(Decode *call, const Problem *problem, const Kernels *kernels,
                      int32_t threads) {
    kernels = call->kernels = float_kernels(kernels);
    int32_t queries = cattn_most_decoded_queries(problem, kernels);
    size_t floats =
        (size_t)queries * group_size(problem) * ROUND_UP(problem->value_dim, LINE_WORDS);
    call->partial_bytes = sizeof(Partial) + floats * sizeof(float);
    call->scratch_bytes = lay_out(problem, kernels, NULL).bytes;
    call->pieces.problem = problem;
    call->pieces.most_queries = queries;
    call->pieces.threads = cattn_most_decoding_threads(problem, queries, threads);
    return cattn_most_partials(problem) * call->partial_bytes;
}

size_t cattn_decode_bytes(const Problem *problem, const Kernels *kernels,
                          const cattn_where *where) {
    Decode call;
    size_t partials = measure(&call, problem, kernels, cattn_count_threads(where));
    return partials + call.pieces.threads * call.scratch_bytes;
}

void cattn_decode(const Problem *problem, const Kernels *kernels, const Cells cells[SOURCES],
                  const cattn_where *where) {
    Decode call = {.cells = cells, .partials = where->workspace};
    size_t partials = measure(&call, problem, kernels, cattn_count_threads(where));
    call.scratch = call.partials + partials;
    call.pieces.threads = (int32_t)min64(
        call.pieces.threads, (int64_t)((where->workspace_bytes - partials) / call.scratch_bytes));
    cattn_cut_pieces(&call.pieces);
    cattn_run_in_parallel(where, call.pieces.threads, attend_pieces, &call);
}
