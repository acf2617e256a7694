/* Calls that are right, in every shape, layout and mix of options. They have no memory yet. */
#include "call.h"

#include <stdlib.h>

/* ---- Tensors and arrays ---------------------------------------------------------------------- */

/* What a layout must allow for. */
typedef enum Role { READ, WRITTEN, CACHE } Role;

static void shuffle(int32_t numbers[], int64_t count) {
    for (int32_t i = 0; i < count; i++) {
        int64_t other = between(0, i);
        numbers[i] = numbers[other];
        numbers[other] = i;
    }
}

/* The axes in any order, with gaps, backwards, broadcast, or so far apart that 32 bits are few. */
static void rearrange(cattn_tensor *tensor, Role role) {
    int32_t order[AXES] = {BATCH, TOKEN, HEAD, DIM};
    shuffle(order, role == CACHE || one_in(2) ? DIM : AXES);
    int64_t stride = role != CACHE && one_in(5) ? 2 : 1;
    for (int i = AXES - 1; i >= 0; i--) {
        int axis = order[i];
        int64_t size = tensor->shape[axis];
        if (i == 0 && size > 1 && size <= 512 && one_in(4))
            stride += (1LL << 32) / (size <= 4 ? 1 : size / 2);
        bool is_free = role != CACHE || axis != DIM;
        tensor->stride[axis] = is_free && one_in(8) ? -stride : stride;
        if (role == READ && one_in(12))
            tensor->stride[axis] = 0;
        stride = stride * max64(size, 1) + ONE_OF(0, 0, 0, 1, 8);
    }
}

static cattn_tensor tensor(Role role, int64_t dtype, int64_t a, int64_t b, int64_t c, int64_t d) {
    cattn_tensor result = cattn_dense(OWN_MEMORY, (cattn_dtype)dtype, a, b, c, d);
    if (one_in(3)) {
        int64_t unit = unit_elements((int32_t)dtype);
        result.shape[DIM] /= unit;
        rearrange(&result, role);
        result.shape[DIM] = d;
        for (int axis = 0; axis < DIM; axis++)
            result.stride[axis] *= unit;
    }
    return result;
}

static cattn_tensor like(Role role, int64_t dtype, const cattn_tensor *other) {
    return tensor(role, dtype, other->shape[0], other->shape[1], other->shape[2], other->shape[3]);
}

static int64_t some_dtype(void) {
    return between(CATTN_F32, CATTN_F16);
}

static int64_t or_fp32(int64_t dtype) {
    return one_in(3) ? CATTN_F32 : dtype;
}

static int64_t or_one(int64_t size) {
    return one_in(3) ? 1 : size;
}

static struct {
    int32_t all[MOST_INTEGERS];
    int64_t used;
} integers;

static int32_t *new_integers(int64_t count) {
    int32_t *start = integers.all + integers.used;
    integers.used += count + 1;
    if (integers.used > MOST_INTEGERS)
        abort();
    *start = (int32_t)count;
    return start + 1;
}

static int32_t *shuffled(int64_t count) {
    int32_t *numbers = new_integers(count);
    shuffle(numbers, count);
    return numbers;
}

/* ---- Sizes and sequences --------------------------------------------------------------------- */

enum { MOST_SEQUENCES = 5 };

typedef struct Sizes {
    int64_t sequences, queries, keys, kv_heads, group, dim, value_dim;
} Sizes;

/* Often at the edge of a vector or a tile. */
static int64_t some_size(int64_t most) {
    int64_t size = one_in(2) ? between(1, most) : between(1, max64(most >> between(1, 7), 1));
    return one_in(2) ? size : min64(max64(ROUND_UP(size, 16) + between(-1, 1), 1), most);
}

static Sizes draw_sizes(int64_t work, int64_t widest) {
    Sizes s = {.sequences = between(1, MOST_SEQUENCES)};
    s.queries = one_in(4) ? between(1, 3) : some_size(400);
    s.keys = some_size(one_in(6) ? 2500 : 500);
    s.kv_heads = ONE_OF(1, 2, 3, 9);
    s.group = ONE_OF(1, 1, 2, 5, 8);
    s.dim = some_size(one_in(5) ? widest : 128);
    s.value_dim = one_in(2) ? min64(s.dim, CATTN_MAX_DIM) : some_size(CATTN_MAX_DIM);
    int64_t *all[] = {&s.sequences, &s.queries, &s.keys,     &s.kv_heads,
                      &s.group,     &s.dim,     &s.value_dim};
    while (s.sequences * s.kv_heads * s.group * s.queries * s.keys * (s.dim + s.value_dim + 16) >
           work) {
        int64_t *size = all[between(0, COUNT(all) - 1)];
        *size = CEIL_DIV(*size, 2);
    }
    if (one_in(12))
        *all[between(0, 3)] = 0;
    return s;
}

/* The queries or the keys of a batch. */
typedef struct Side {
    int64_t batch, tokens, longest;
    int32_t *offsets, *lengths, *starts;
    int32_t first[MOST_SEQUENCES], used[MOST_SEQUENCES];
} Side;

static Side draw_side(int64_t sequences, int64_t most, bool may_pack) {
    Side side = {.batch = sequences, .tokens = most, .longest = most};
    side.offsets = may_pack && one_in(4) ? new_integers(sequences + 1) : NULL;
    side.lengths = one_in(3) ? new_integers(sequences) : NULL;
    side.starts = one_in(6) ? new_integers(sequences) : NULL;
    int32_t offset = (int32_t)ONE_OF(0, 0, 3);
    for (int64_t s = 0; s < sequences; s++) {
        int32_t end =
            (int32_t)(side.offsets ? ONE_OF(most, min64(most, 1), between(0, most)) : most);
        if (side.offsets) {
            side.offsets[s] = offset;
            offset += end;
        }
        if (side.lengths)
            end = side.lengths[s] = (int32_t)(one_in(3) ? end : between(0, end));
        side.first[s] = side.starts ? side.starts[s] = (int32_t)between(0, end) : 0;
        side.used[s] = end - side.first[s];
    }
    if (side.offsets) {
        side.offsets[sequences] = offset;
        side.batch = 1;
        side.tokens = offset + ONE_OF(0, 0, 5);
    }
    return side;
}

static void set_sequences(cattn_attention *p, int64_t count, const Side *queries,
                          const Side *keys) {
    p->has_sequences = queries->offsets || keys->offsets || one_in(2);
    p->sequences = p->has_sequences ? count : 0;
    p->q_offsets = queries->offsets;
    p->q_lengths = queries->lengths;
    p->q_starts = queries->starts;
    p->k_offsets = keys->offsets;
    p->k_lengths = keys->lengths;
    p->k_starts = keys->starts;
    p->int64_arrays = one_in(2) ? (uint64_t)between(0, ALL_INDEX_ARRAYS) : 0;
}

/* ---- Attention ------------------------------------------------------------------------------- */

static void run_backwards(void *context, int32_t count, cattn_task *task, void *argument) {
    (void)context;
    while (count--)
        task(argument, count);
}

void draw_where(Call *call) {
    integers.used = 0;
    call->has[WHERE] = true;
    call->where.threads = between(0, 5);
    call->where.run_tasks = one_in(6) ? run_backwards : NULL;
    call->where.workspace = one_in(4) ? NULL : OWN_MEMORY;
}

static void draw_rules(cattn_attention *p, const Sizes *s) {
    p->causal = one_in(3);
    if ((p->has_scale = one_in(4)))
        p->scale = PICK(double, 0, 0.03, -0.2, 0.5);
    if ((p->has_query_position = one_in(5)))
        p->query_position = one_in(2) ? 0 : between(-s->queries, s->keys);
    if ((p->has_window_left = one_in(4)))
        p->window_left = between(0, s->keys);
    if ((p->has_window_right = one_in(6)))
        p->window_right = between(0, s->keys);
    p->chunk = one_in(6) ? some_size(s->keys + 1) : 0;
    p->invariant = p->q.dtype != CATTN_F8_E4M3 && one_in(8);
}

static void draw_terms(cattn_attention *p, const Sizes *s) {
    int64_t heads = s->kv_heads * s->group;
    p->softcap = one_in(3) ? PICK(double, 0.5, 3, 30) : 0;
    if (one_in(3))
        p->alibi = tensor(READ, some_dtype(), or_one(s->sequences), or_one(heads), 1, 1);
    if (one_in(3))
        p->sinks = tensor(READ, some_dtype(), 1, heads, 1, 1);
}

static int64_t cells_along(const Side *side, int64_t cell) {
    return or_one(CEIL_DIV(side->offsets ? max64(side->longest, 1) : side->tokens, cell));
}

/* Along a cache, a mask need only hold the longest sequence, and may be longer than the cache. */
static Side side_of_cache(const cattn_attention *p, Side keys, int64_t sequences) {
    int64_t least = keys.lengths ? 1 : keys.tokens;
    for (int64_t s = 0; s < sequences; s++)
        least = max64(least, keys.used[s]);
    if (keys.lengths || p->page_table)
        keys.tokens = ONE_OF(keys.tokens, least, least + 70);
    return keys;
}

static void draw_masks(cattn_attention *p, const Sizes *s, const Side *queries, const Side *keys) {
    cattn_tensor *tensors[3] = {&p->mask, &p->bias, &p->block_mask};
    for (size_t i = 0; i < 3; i++) {
        if (one_in(2))
            continue;
        int64_t rows = 1, columns = 1;
        if (tensors[i] == &p->block_mask) {
            rows = p->block_queries = some_size(128);
            columns = p->block_keys = some_size(128);
        }
        *tensors[i] = tensor(READ, tensors[i] == &p->bias ? some_dtype() : CATTN_BOOL,
                             or_one(s->sequences), or_one(s->kv_heads * s->group),
                             cells_along(queries, rows), cells_along(keys, columns));
    }
    p->mask_summary = is_given(&p->mask) && one_in(3) ? OWN_MEMORY : NULL;
    p->bias_summary = is_given(&p->bias) && one_in(3) ? OWN_MEMORY : NULL;
    if (!p->has_cache && one_in(3)) {
        p->dropout = PICK(double, 0.1, 0.5, 1);
        p->dropout_seed = (uint64_t)awkward_integer();
        p->dropout_offset = (uint64_t)awkward_integer();
        p->dropout_seed_at = one_in(3) ? OWN_MEMORY : NULL;
        p->dropout_offset_at = one_in(3) ? OWN_MEMORY : NULL;
    }
}

static int64_t some_scale_block(void) {
    return ONE_OF(0, 1, 2, 16, 64, 128, 1 << 30);
}

static int64_t count_blocks(const cattn_tensor *tensor, int64_t scale_block) {
    return CEIL_DIV(tensor->shape[TOKEN], max64(scale_block, 1));
}

/* None, one for each sequence, or one for each of so many blocks. */
static cattn_tensor draw_scales(const cattn_tensor *of, int64_t sequences, int64_t blocks) {
    if (of->dtype != CATTN_F8_E4M3 || one_in(4))
        return (cattn_tensor){0};
    blocks = or_one(blocks);
    return tensor(READ, CATTN_F32, or_one(blocks == 1 ? sequences : of->shape[BATCH]),
                  or_one(of->shape[HEAD]), blocks, 1);
}

/* A cache has its own already. */
static void draw_fp8_scales(cattn_attention *p, int64_t sequences) {
    p->scale_block = some_scale_block();
    p->q_scale = draw_scales(&p->q, sequences, count_blocks(&p->q, p->scale_block));
    if (p->has_cache)
        return;
    p->k_scale = draw_scales(&p->k, sequences, count_blocks(&p->k, p->scale_block));
    p->v_scale = draw_scales(&p->v, sequences, count_blocks(&p->v, p->scale_block));
}

/* Of a cache's k or v. It raises their dimension to whole blocks. */
static int64_t some_storage(int64_t q_dtype, int64_t *dim) {
    if (q_dtype == CATTN_F8_E4M3 || one_in(3))
        return CATTN_F8_E4M3;
    if (!one_in(3))
        return q_dtype == CATTN_F32 ? some_dtype() : q_dtype;
    *dim = ROUND_UP(*dim, CATTN_QUANT_BLOCK);
    return between(CATTN_Q8_0, CATTN_Q4_0);
}

/* With room for s->keys rows of each sequence, which it may raise to whole pages. */
static void draw_cache(Call *call, int64_t q_dtype, Sizes *s) {
    cattn_attention *p = &call->problem;
    int64_t dtype = some_storage(q_dtype, &s->dim);
    int64_t v_dtype = one_in(3) ? some_storage(q_dtype, &s->value_dim) : dtype;
    s->value_dim = ROUND_UP(s->value_dim, unit_elements((int32_t)v_dtype));
    int64_t pages = s->sequences, size = s->keys;
    if (s->keys && !one_in(3)) {
        size = some_size(min64(s->keys, 130));
        p->pages_per_sequence = CEIL_DIV(s->keys, size);
        p->page_table_stride = one_in(3) ? p->pages_per_sequence + 2 : 0;
        pages = max64(s->sequences * max64(p->pages_per_sequence, p->page_table_stride), 1);
        p->page_table = shuffled(pages);
        s->keys = p->pages_per_sequence * size;
    }
    p->has_cache = true;
    p->k = tensor(CACHE, dtype, pages, size, s->kv_heads, s->dim);
    p->v = tensor(CACHE, v_dtype, pages, size, s->kv_heads, s->value_dim);
    if (v_dtype == dtype && s->value_dim <= s->dim && one_in(4)) {
        memcpy(p->v.stride, p->k.stride, sizeof p->v.stride);
        call->views[0] = (View){&p->v, &p->k};
    }
    if (dtype == CATTN_F8_E4M3 || v_dtype == CATTN_F8_E4M3) {
        p->cache_scale_block = one_in(2) ? (int32_t)some_scale_block() : 0;
        int64_t first = p->cache_scale_block ? pages : s->sequences;
        int64_t blocks = p->cache_scale_block ? count_blocks(&p->k, p->cache_scale_block) : 1;
        p->k_scale = draw_scales(&p->k, first, blocks);
        p->v_scale = draw_scales(&p->v, first, blocks);
    }
}

/* For a problem that has its q, k, v and sequences. */
static void draw_outputs_and_options(Call *call, Sizes s, Side queries, Side keys,
                                     Role of_outputs) {
    cattn_attention *p = &call->problem;
    int64_t dtype = p->q.dtype, heads = p->q.shape[HEAD];
    call->has[PROBLEM] = call->has[PLAN] = true;
    if (dtype == CATTN_F8_E4M3)
        draw_fp8_scales(p, s.sequences);
    p->out = tensor(WRITTEN, dtype == CATTN_F8_E4M3 ? some_dtype() : or_fp32(dtype), queries.batch,
                    queries.tokens, heads, s.value_dim);
    if (dtype == CATTN_F8_E4M3 && one_in(2))
        p->wide_dtype = p->out.dtype == CATTN_F32 ? CATTN_F16 : p->out.dtype;
    if (of_outputs == READ || !one_in(4))
        p->lse = tensor(WRITTEN, CATTN_F32, queries.batch, heads, queries.tokens, 1);
    if (is_given(&p->lse) && !p->has_cache && dtype != CATTN_F8_E4M3) {
        if (p->out.dtype != CATTN_F32 && one_in(2))
            p->out_remainder = like(WRITTEN, CATTN_U8, &p->out);
        if (one_in(2))
            p->lse_remainder = like(WRITTEN, CATTN_F32, &p->lse);
    }
    draw_rules(p, &s);
    if (one_in(2))
        draw_terms(p, &s);
    if (p->has_cache)
        keys = side_of_cache(p, keys, s.sequences);
    if (one_in(2))
        draw_masks(p, &s, &queries, &keys);
    if (p->has_cache && one_in(4)) {
        int64_t drafts = some_size(CATTN_MAX_TREE);
        p->tree_mask = tensor(READ, CATTN_BOOL, or_one(s.sequences), 1, drafts, drafts);
    }
}

static void draw_problem(Call *call, int64_t dtype, bool has_cache, Role of_outputs) {
    cattn_attention *p = &call->problem;
    Sizes s = draw_sizes(call->work, CATTN_MAX_CACHE_DIM);
    int64_t heads = s.kv_heads * s.group;
    if (has_cache)
        draw_cache(call, dtype, &s);
    Side queries = draw_side(s.sequences, s.queries, true);
    Side keys = draw_side(s.sequences, s.keys, !has_cache);
    set_sequences(p, s.sequences, &queries, &keys);
    p->q = tensor(READ, dtype, queries.batch, queries.tokens, heads, s.dim);
    if (!has_cache) {
        int64_t kv_dtype = dtype == CATTN_F32 && one_in(2) ? some_dtype() : dtype;
        p->k = tensor(READ, kv_dtype, keys.batch, keys.tokens, s.kv_heads, s.dim);
        p->v = tensor(READ, kv_dtype, keys.batch, keys.tokens, s.kv_heads, s.value_dim);
    }
    draw_outputs_and_options(call, s, queries, keys, of_outputs);
}

static void set_outputs(Call *call, cattn_tensor *const outputs[MOST_OUTPUTS]) {
    memcpy(call->outputs, outputs, sizeof call->outputs);
}
#define SET_OUTPUTS(call, ...) set_outputs(call, (cattn_tensor *[MOST_OUTPUTS]){__VA_ARGS__})

static cattn_tensor per_query(const cattn_attention *p) {
    return tensor(WRITTEN, CATTN_F32, p->q.shape[BATCH], p->q.shape[HEAD], p->q.shape[TOKEN], 1);
}

void draw_forward(Call *call) {
    int64_t dtype = one_in(4) ? CATTN_F8_E4M3 : some_dtype();
    draw_problem(call, dtype, one_in(3), WRITTEN);
    cattn_attention *p = &call->problem;
    if (one_in(3))
        p->row_max = per_query(p);
    SET_OUTPUTS(call, &p->out, &p->lse, &p->out_remainder, &p->lse_remainder, &p->row_max);
}

static cattn_tensor some_tangent(const cattn_tensor *of) {
    return is_given(of) && !one_in(4) ? like(READ, of->dtype, of) : (cattn_tensor){0};
}

void draw_jvp(Call *call) {
    cattn_attention *p = &call->problem;
    cattn_tangents *t = &call->tangents;
    call->work /= 3;
    draw_problem(call, some_dtype(), false, WRITTEN);
    call->has[TANGENTS] = true;
    p->invariant = false;
    t->q = some_tangent(&p->q);
    t->k = some_tangent(&p->k);
    t->v = some_tangent(&p->v);
    t->bias = some_tangent(&p->bias);
    t->sinks = some_tangent(&p->sinks);
    t->out = like(WRITTEN, p->out.dtype, &p->out);
    if (one_in(2))
        t->lse = per_query(p);
    SET_OUTPUTS(call, &p->out, &p->lse, &p->out_remainder, &p->lse_remainder, &t->out, &t->lse);
}

void draw_weighing(Call *call) {
    const cattn_attention *p = &call->problem;
    cattn_weights *w = &call->weights;
    draw_problem(call, one_in(4) ? CATTN_F8_E4M3 : some_dtype(), one_in(2), READ);
    call->has[WEIGHTS] = true;
    const int64_t *q = p->q.shape, *k = p->k.shape;
    int64_t keys = k[TOKEN] * max64(p->pages_per_sequence, 1);
    int64_t sequences = p->sequences || p->has_sequences ? p->sequences : q[BATCH];
    if (!one_in(3))
        w->key_totals =
            tensor(WRITTEN, CATTN_F32, p->has_cache ? sequences : k[BATCH], k[HEAD], keys, 1);
    if (!one_in(3)) {
        w->first_query = between(0, q[TOKEN]);
        int64_t count = between(0, min64(q[TOKEN] - w->first_query, 70));
        w->rows = tensor(WRITTEN, CATTN_F32, q[BATCH], q[HEAD], count, keys);
    }
    SET_OUTPUTS(call, &w->key_totals, &w->rows);
}

void draw_backward(Call *call) {
    const cattn_attention *p = &call->problem;
    cattn_gradients *g = &call->gradients;
    call->work /= 3;
    draw_problem(call, some_dtype(), false, READ);
    call->has[GRADIENTS] = true;
    g->dout = like(READ, p->q.dtype, &p->out);
    if (one_in(3))
        g->dlse = like(READ, CATTN_F32, &p->lse);
    g->dq = like(WRITTEN, p->q.dtype, &p->q);
    g->dk = like(WRITTEN, p->k.dtype, &p->k);
    g->dv = like(WRITTEN, p->v.dtype, &p->v);
    g->deterministic = one_in(2);
    g->longest_keys = one_in(3);
    if (is_given(&p->bias) && !one_in(4))
        g->dbias = like(WRITTEN, p->bias.dtype, &p->bias);
    if (is_given(&p->sinks) && !one_in(4))
        g->dsinks = like(WRITTEN, p->sinks.dtype, &p->sinks);
    SET_OUTPUTS(call, &g->dq, &g->dk, &g->dv, &g->dbias, &g->dsinks);
}

/* For plans alone, which take NULL for data. Some of these are past the limits. */
void draw_vast_problem(Call *call) {
    cattn_attention *p = &call->problem;
    cattn_gradients *g = &call->gradients;
    int64_t size[5];
    for (size_t i = 0; i < COUNT(size); i++)
        size[i] = ONE_OF(0, 1, 1, 1, 1, 3, 3, 1000, 70000, CATTN_MAX_TOKENS, CATTN_MAX_TOKENS);
    int64_t batch = size[0], queries = size[1], keys = size[2], heads = size[3] * size[4];
    cattn_dtype dtype = (cattn_dtype)some_dtype();
    p->q = g->dq = cattn_dense(NULL, dtype, batch, queries, heads, some_size(CATTN_MAX_CACHE_DIM));
    p->k = g->dk = cattn_dense(NULL, dtype, batch, keys, size[3], p->q.shape[DIM]);
    p->v = g->dv = cattn_dense(NULL, dtype, batch, keys, size[3], some_size(CATTN_MAX_DIM));
    p->out = g->dout = cattn_dense(NULL, dtype, batch, queries, heads, p->v.shape[DIM]);
    p->lse = cattn_dense(NULL, CATTN_F32, batch, heads, queries, 1);
    if (one_in(3))
        p->bias = g->dbias =
            cattn_dense(NULL, dtype, or_one(batch), or_one(heads), or_one(queries), or_one(keys));
    else if (one_in(3))
        p->q.dtype = p->k.dtype = p->v.dtype = CATTN_F8_E4M3;
    p->has_cache = one_in(4);
    draw_rules(p, &(Sizes){.queries = queries, .keys = keys});
    call->where.threads = ONE_OF(1, 7, INT64_MAX);
    call->has[PROBLEM] = call->has[GRADIENTS] = call->has[PLAN] = call->is_spoilt = true;
}

/* ---- The other calls ------------------------------------------------------------------------- */

static void draw_rotation(Call *call, int64_t positions, int64_t heads) {
    cattn_attention *p = &call->problem;
    cattn_new_tokens *t = &call->tokens;
    const int64_t *shape = t->k.shape;
    int64_t pairs = between(1, shape[DIM] / 2), dtype = or_fp32(t->k.dtype);
    t->cos = tensor(READ, dtype, 1, positions, 1, pairs);
    t->sin = like(READ, dtype, &t->cos);
    t->rotary_column = between(0, shape[DIM] - 2 * pairs);
    t->interleaved = one_in(2);
    if (one_in(2)) {
        int32_t *given = new_integers(shape[BATCH] * shape[TOKEN]);
        for (int64_t i = 0; i < given[-1]; i++)
            given[i] = (int32_t)between(0, positions - 1);
        t->positions = given;
    }
    if (one_in(2))
        return;
    t->rotated_q = tensor(WRITTEN, t->k.dtype, shape[BATCH], shape[TOKEN], heads, shape[DIM]);
    p->q = one_in(2) ? like(READ, t->k.dtype, &t->rotated_q) : t->rotated_q;
    if (one_in(2))
        call->views[1] = (View){&t->rotated_q, &p->q};
}

/* With `attends`, they are the new_tokens of a forward pass. */
static void draw_new_tokens(Call *call, bool attends) {
    cattn_attention *p = &call->problem;
    cattn_new_tokens *t = &call->tokens;
    Sizes s = draw_sizes(call->work, CATTN_MAX_CACHE_DIM);
    int64_t dtype = some_dtype();
    draw_cache(call, dtype, &s);
    Side tokens =
        draw_side(s.sequences, !attends && one_in(2) ? s.keys : min64(s.queries, s.keys), true);
    Side keys = {.tokens = s.keys, .lengths = new_integers(s.sequences)};
    keys.starts = one_in(4) ? new_integers(s.sequences) : NULL;
    for (int64_t i = 0; i < s.sequences; i++) {
        keys.lengths[i] = (int32_t)between(tokens.used[i], s.keys);
        if (keys.starts)
            keys.starts[i] = (int32_t)between(0, keys.lengths[i] - tokens.used[i]);
        keys.used[i] = keys.lengths[i] - (keys.starts ? keys.starts[i] : 0);
    }
    set_sequences(p, s.sequences, &tokens, &keys);
    t->k = tensor(READ, dtype, tokens.batch, tokens.tokens, s.kv_heads, s.dim);
    if (!call->views[0].tensor)
        t->v = tensor(READ, dtype, tokens.batch, tokens.tokens, s.kv_heads, s.value_dim);
    if (one_in(3)) {
        int64_t rows = p->k.shape[BATCH] * p->k.shape[TOKEN];
        int32_t *slots = shuffled(max64(rows, tokens.batch * tokens.tokens));
        for (int64_t i = 0; i < slots[-1]; i++)
            slots[i] = slots[i] >= rows || one_in(8) ? -1 : slots[i];
        t->slots = slots;
    }
    if (s.dim >= 2 && one_in(2))
        draw_rotation(call, s.keys + 1, s.kv_heads * s.group);
    call->has[PROBLEM] = call->has[TOKENS] = true;
    if (p->k.dtype == CATTN_F8_E4M3 && p->cache_scale_block == 1 && one_in(2)) {
        t->finds_k_scale = true;
        p->k_scale =
            tensor(WRITTEN, CATTN_F32, p->k.shape[BATCH], s.kv_heads, p->k.shape[TOKEN], 1);
    }
    cattn_tensor *found_scales = t->finds_k_scale ? &p->k_scale : NULL;
    if (!attends) {
        SET_OUTPUTS(call, &p->k, &p->v, &t->rotated_q, found_scales);
        return;
    }
    if (!is_given(&p->q))
        p->q = tensor(READ, dtype, tokens.batch, tokens.tokens, s.kv_heads * s.group, s.dim);
    p->new_tokens = OWN_MEMORY;
    draw_outputs_and_options(call, s, tokens, keys, WRITTEN);
    SET_OUTPUTS(call, &p->out, &p->lse, &p->k, &p->v, &t->rotated_q, found_scales);
}

void draw_append(Call *call) {
    draw_new_tokens(call, false);
}

void draw_step(Call *call) {
    draw_new_tokens(call, true);
}

void draw_quantization(Call *call) {
    cattn_quantization *q = &call->quantization;
    Sizes s = draw_sizes(call->work, CATTN_MAX_CACHE_DIM);
    q->input = tensor(READ, some_dtype(), s.sequences, s.keys, s.kv_heads, s.dim);
    q->out = like(WRITTEN, CATTN_F8_E4M3, &q->input);
    q->scale_block = some_scale_block();
    q->scale = tensor(WRITTEN, CATTN_F32, s.sequences, s.kv_heads,
                      count_blocks(&q->input, q->scale_block), 1);
    q->rotate = s.dim % 2 == 0 && one_in(2);
    call->has[QUANTIZATION] = true;
    SET_OUTPUTS(call, &q->out, &q->scale);
}

void draw_merge(Call *call) {
    cattn_parts *parts = &call->parts;
    Sizes s = draw_sizes(call->work, CATTN_MAX_DIM);
    int64_t heads = s.kv_heads * s.group;
    parts->count = min64(some_size(CATTN_MAX_PARTS), max64(s.keys / 4, 2));
    parts->outs = call->outs;
    parts->lses = call->lses;
    for (int64_t i = 0; i < parts->count; i++) {
        Role role = i ? READ : WRITTEN;
        call->outs[i] = tensor(role, some_dtype(), s.sequences, s.queries, heads, s.value_dim);
        call->lses[i] = tensor(role, CATTN_F32, s.sequences, heads, s.queries, 1);
    }
    parts->out = like(WRITTEN, some_dtype(), call->outs);
    if (!one_in(4))
        parts->lse = like(WRITTEN, CATTN_F32, call->lses);
    if (one_in(4)) {
        parts->out = call->outs[0];
        parts->lse = call->lses[0];
        call->views[0] = (View){&parts->out, call->outs};
        call->views[1] = (View){&parts->lse, call->lses};
    }
    call->has[PARTS] = true;
    SET_OUTPUTS(call, &parts->out, &parts->lse);
}

/* The problem's mask and its summary stand for the arguments. */
void draw_summary(Call *call) {
    cattn_attention *p = &call->problem;
    Sizes s = draw_sizes(call->work, CATTN_MAX_DIM);
    p->mask = tensor(READ, one_in(2) ? CATTN_BOOL : some_dtype(), s.sequences, s.kv_heads * s.group,
                     s.queries, s.keys);
    p->mask_summary = OWN_MEMORY;
    call->has[PROBLEM] = true;
}
