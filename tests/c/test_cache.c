/* Attention over a KV cache, against attention over the same keys in an ordinary batch. */
#define _DEFAULT_SOURCE
#include "base/freestanding.h"
#include "random_cache.h"

#include <sys/mman.h>
#include <unistd.h>

static void choose_options(cattn_attention *p) {
    int64_t heads = p->q.shape[HEAD], drafts = ONE_OF(1, 4, 5, CATTN_MAX_TREE);
    p->causal = !SOMETIMES;
    if ((p->has_window_left = SOMETIMES))
        p->window_left = random_between(0, 70);
    if (!random_between(0, 5))
        p->chunk = random_between(1, 40);
    if (!random_between(0, 5))
        p->query_position = random_between(-5, 60);
    if (SOMETIMES)
        p->softcap = 2;
    if (SOMETIMES) {
        p->alibi = new_tensor(CATTN_F32, 1, heads, 1, 1);
        FOR_EACH (at, &p->alibi)
            set(&p->alibi, at, fabsf(random_value()) / 16);
    }
    if (SOMETIMES)
        p->sinks = randomized(new_tensor(CATTN_F32, 1, heads, 1, 1));
    if (SOMETIMES)
        p->tree_mask =
            randomized(new_tensor(CATTN_BOOL, SOMETIMES ? 1 : p->sequences, 1, drafts, drafts));
    p->invariant = SOMETIMES;
    if (p->v.shape[DIM] <= p->k.shape[DIM] && SOMETIMES) { /* latent attention */
        p->v.data = p->k.data;
        memcpy(p->v.stride, p->k.stride, sizeof p->v.stride);
    }
}

/* Its last axis is as short as the lengths allow, or longer than the cache. */
static cattn_tensor random_over_scores(const Batch *b, int32_t dtype, int64_t cell_queries,
                                       int64_t cell_keys) {
    const cattn_attention *p = &b->problem;
    int64_t keys = p->k_lengths ? 1 : b->capacity;
    for (int32_t s = 0; s < p->sequences; s++)
        keys = max64(keys, b->sequences[s].keys);
    if ((p->k_lengths || p->page_table) && SOMETIMES)
        keys = b->capacity + 70;
    cattn_tensor tensor = randomized(
        new_tensor(dtype, SOMETIMES ? 1 : p->sequences, SOMETIMES ? p->q.shape[HEAD] : 1,
                   CEIL_DIV(p->q.shape[TOKEN], cell_queries), CEIL_DIV(keys, cell_keys)));
    int64_t hidden_cell = random_between(0, 3);
    FOR_EACH (at, &tensor)
        if (at[3] * cell_keys / 64 == hidden_cell)
            set(&tensor, at, dtype == CATTN_BOOL ? 0 : -INFINITY);
    return tensor;
}

static void choose_masks(Batch *b) {
    cattn_attention *p = &b->problem;
    if (SOMETIMES)
        p->mask = random_over_scores(b, CATTN_BOOL, 1, 1);
    if (SOMETIMES)
        p->bias = random_over_scores(b, ONE_OF(CATTN_F32, CATTN_BF16, CATTN_F16), 1, 1);
    if (SOMETIMES) {
        p->block_queries = ONE_OF(1, 3, 64);
        p->block_keys = ONE_OF(1, 7, 32);
        p->block_mask = random_over_scores(b, CATTN_BOOL, p->block_queries, p->block_keys);
    }
}

static bool is_seen(const cattn_attention *p, Sequence own, int32_t j) {
    for (int32_t i = 0; i < own.queries; i++) {
        int64_t at = i + (p->query_position ? p->query_position : own.keys - own.queries);
        if ((!p->causal || j <= at) && (!p->has_window_left || j >= at - p->window_left) &&
            (!p->chunk || (at >= 0 && j / p->chunk == at / p->chunk)))
            return true;
    }
    return false;
}

static void fill_row(const cattn_tensor *cache, int32_t slot) {
    cattn_tensor row = *cache;
    row.data = row_at(cache, slot / cache->shape[TOKEN], slot % cache->shape[TOKEN], 0);
    row.shape[BATCH] = row.shape[TOKEN] = 1;
    randomized(row);
}

/* Fills only the rows that some query sees. Returns which pages hold any. */
static bool *fill_cache(const Batch *b) {
    bool *needed = none_needed(b);
    for (int32_t s = 0; s < b->problem.sequences; s++) {
        for (int32_t j = 0; j < b->sequences[s].keys; j++) {
            if (!is_seen(&b->problem, b->sequences[s], j))
                continue;
            fill_row(&b->problem.k, slot_of(b, s, j));
            fill_row(&b->problem.v, slot_of(b, s, j));
            needed[slot_of(b, s, j) / b->problem.k.shape[TOKEN]] = true;
        }
    }
    return needed;
}

/* [sequences, capacity, kv_heads, dim] in fp32, with each sequence's keys from row 0. */
static cattn_tensor gathered(const Batch *b, const cattn_tensor *cache,
                             const cattn_tensor *scales) {
    int64_t size = cache->shape[TOKEN];
    cattn_tensor dense = new_tensor(CATTN_F32, b->problem.sequences, b->capacity,
                                    cache->shape[HEAD], cache->shape[DIM]);
    FOR_EACH (at, &dense) {
        int32_t s = (int32_t)at[BATCH], j = (int32_t)at[TOKEN];
        if (j >= b->sequences[s].keys)
            continue;
        int32_t slot = slot_of(b, s, j);
        set(&dense, at,
            get(cache, AT(slot / size, slot % size, at[HEAD], at[DIM])) *
                scale_at(scales, s, at[HEAD]));
    }
    return dense;
}

/* With as many cells along the keys as the gathered ones need. */
static cattn_tensor resized(const Batch *b, const cattn_tensor *tensor, int64_t cell_keys) {
    if (!is_given(tensor) || tensor->shape[3] == 1)
        return *tensor;
    cattn_tensor copy = new_tensor(tensor->dtype, tensor->shape[0], tensor->shape[1],
                                   tensor->shape[2], CEIL_DIV(b->capacity, cell_keys));
    FOR_EACH (at, &copy)
        if (at[3] < tensor->shape[3])
            set(&copy, at, get(tensor, at));
    return copy;
}

/* True where both the tree and the problem's own mask are. */
static cattn_tensor tree_as_mask(const Batch *b) {
    const cattn_attention *p = &b->problem;
    cattn_tensor mask =
        new_tensor(CATTN_BOOL, p->sequences, p->q.shape[HEAD], p->q.shape[TOKEN], b->capacity);
    FOR_EACH (at, &mask) {
        Sequence own = b->sequences[at[0]];
        int64_t draft = at[3] - (own.keys - own.queries);
        if (own.queries <= p->tree_mask.shape[2] && at[2] < own.queries && draft >= 0 &&
            at[3] < own.keys)
            set(&mask, at, get(&p->tree_mask, AT(at[0], 0, at[2], draft)));
        if (is_given(&p->mask) && at[3] < own.keys && get(&p->mask, at) == 0)
            set(&mask, at, 0);
    }
    return mask;
}

static void attend(cattn_attention *p, const cattn_where *where) {
    const int64_t *q = p->q.shape;
    p->out = new_tensor(CATTN_F32, q[BATCH], q[TOKEN], q[HEAD], p->v.shape[DIM]);
    p->lse = new_tensor(CATTN_F32, q[BATCH], q[HEAD], q[TOKEN], 1);
    assert_succeeds(cattn_forward(p, where));
}

/* The same problem with no cache, solved by the reference. */
static cattn_attention solve_gathered(const Batch *b) {
    const cattn_attention *cached = &b->problem;
    cattn_attention p = {0};
    memcpy(&p, cached, offsetof(cattn_attention, k_starts));
    int32_t *lengths = new_integers(p.sequences);
    for (int32_t s = 0; s < p.sequences; s++)
        lengths[s] = b->sequences[s].keys;
    p.k_lengths = lengths;
    p.q = converted(&cached->q, CATTN_F32);
    p.k = gathered(b, &cached->k, &cached->k_scale);
    p.v = gathered(b, &cached->v, &cached->v_scale);
    p.mask = is_given(&cached->tree_mask) ? tree_as_mask(b) : resized(b, &cached->mask, 1);
    p.bias = resized(b, &cached->bias, 1);
    p.block_mask = resized(b, &cached->block_mask, p.block_keys);
    attend(&p, &on_reference);
    return p;
}

/* Every row that no query sees is NaN, and every table entry without such a row is out of range. */
static void compare_with_gathered_keys(const cattn_where *where) {
    for (int trial = 0; trial < 400; trial++) {
        Batch b = random_batch(false);
        cattn_attention *p = &b.problem;
        choose_options(p);
        choose_masks(&b);
        const bool *needed = fill_cache(&b);
        cattn_attention expected = solve_gathered(&b);
        spoil_table(&b, needed);
        attend(p, where);
        bool rounds_weights = where == &on_cpu && p->q.dtype == CATTN_BF16;
        assert_close("out", &p->out, &expected.out, rounds_weights ? 0x1p-6F : 1e-5F);
        assert_close("lse", &p->lse, &expected.lse, 1e-5F);
        free_all();
    }
}

TEST(the_reference_reads_a_cache_as_it_would_the_gathered_keys) {
    compare_with_gathered_keys(&on_reference);
}

TEST(the_cpu_reads_a_cache_as_the_reference_would_the_gathered_keys) {
    compare_with_gathered_keys(&on_cpu);
}

/* A page of the cache is one of the system's, and touching one that no query sees is a fault. */
TEST(pages_behind_the_window_and_past_the_length_may_be_unmapped) {
    enum { PAGES = 40, WIDTH = 256, QUERIES = 3, FIRST = 21, END = 30 };
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    int32_t size = (int32_t)(page_bytes / (WIDTH * sizeof(float))), table[PAGES];
    char *memory =
        mmap(NULL, PAGES * page_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(memory, MAP_FAILED);
    cattn_tensor flat = randomized(cattn_dense(memory, CATTN_F32, 1, PAGES * size, 1, WIDTH));
    cattn_attention expected = {.size = sizeof expected,
                                .q = randomized(new_tensor(CATTN_F32, 1, QUERIES, 4, WIDTH)),
                                .k = flat,
                                .v = flat,
                                .k_lengths = INTEGERS(END * size),
                                .causal = true,
                                .window_left = (END - FIRST) * size - QUERIES};
    attend(&expected, &on_reference);
    assert_int_equal(mprotect(memory, FIRST * page_bytes, PROT_NONE), 0);
    assert_int_equal(mprotect(memory + END * page_bytes, (PAGES - END) * page_bytes, PROT_NONE), 0);
    for (int32_t page = 0; page < PAGES; page++)
        table[page] = page;

    for (int variant = 0; variant < 8; variant++) {
        cattn_attention p = expected;
        p.has_cache = true;
        p.invariant = variant & 2;
        if (variant & 4) {
            p.k = p.v = cattn_dense(memory, CATTN_F32, PAGES, size, 1, WIDTH);
            p.page_table = table;
            p.pages_per_sequence = PAGES;
        }
        attend(&p, hosts[variant & 1]);
        assert_close("out", &p.out, &expected.out, 1e-5F);
    }
    assert_int_equal(munmap(memory, PAGES * page_bytes), 0);
    free_all();
}

TEST(a_table_over_an_empty_cache_gives_no_keys) {
    for (int variant = 0; variant < 4; variant++) {
        cattn_tensor cache = new_tensor(CATTN_F32, variant & 2, 2 - (variant & 2), 1, 8);
        cattn_attention p = {.size = sizeof p,
                             .q = randomized(new_tensor(CATTN_F32, 3, 1, 1, 8)),
                             .k = cache,
                             .v = cache,
                             .has_cache = true,
                             .page_table = INTEGERS(7, 8, 9),
                             .pages_per_sequence = 1};
        attend(&p, hosts[variant & 1]);
        FOR_EACH (at, &p.out)
            assert_true(get(&p.out, at) == 0 && get(&p.lse, AT(at[BATCH])) == -INFINITY);
        p.k_lengths = INTEGERS(0, 1, 0);
        assert_refused(cattn_forward(&p, hosts[variant & 1]), CATTN_INVALID, "k_lengths[1] is 1");
    }
    free_all();
}

TEST(invariant_steps_over_pages_have_the_bits_of_one_pass_without_a_cache) {
    enum { TOKENS = 600, WIDTH = 32, HEADS = 4 };
    for (int32_t round = 0; round < 6; round++) {
        int32_t dtype = CATTN_F32 + round % 3;
        bool has_masks = round >= 3;
        cattn_attention whole = {.size = sizeof whole,
                                 .q = randomized(new_tensor(dtype, 1, TOKENS, HEADS, WIDTH)),
                                 .k = randomized(new_tensor(dtype, 1, TOKENS, 2, WIDTH)),
                                 .v = randomized(new_tensor(dtype, 1, TOKENS, 2, WIDTH)),
                                 .causal = true,
                                 .invariant = true};
        cattn_tensor mask = randomized(new_tensor(CATTN_BOOL, 1, 1, TOKENS, TOKENS));
        cattn_tensor bias = randomized(new_tensor(CATTN_BF16, 1, HEADS, 1, TOKENS));
        FOR_EACH (at, &mask)
            if ((at[2] / 64 + at[3] / 64) % 3 == 1)
                set(&mask, at, 0);
        if (has_masks) {
            whole.mask = mask;
            whole.bias = bias;
        }
        attend(&whole, &on_cpu);
        for (int step = 0; step < 20; step++) {
            int32_t size = ONE_OF(1, 3, 20, TOKENS), count = ONE_OF(1, 1, 4, 70);
            int32_t end = (int32_t)random_between(count, TOKENS), *table = new_integers(TOKENS);
            for (int32_t page = 0; page < TOKENS; page++)
                table[page] = page;
            cattn_attention p = whole;
            p.q = cattn_dense(row_at(&whole.q, 0, end - count, 0), dtype, 1, count, HEADS, WIDTH);
            p.k = cattn_dense(whole.k.data, dtype, TOKENS / size, size, 2, WIDTH);
            p.v = cattn_dense(whole.v.data, dtype, TOKENS / size, size, 2, WIDTH);
            if (has_masks)
                p.mask =
                    cattn_dense(row_at(&mask, 0, 0, end - count), CATTN_BOOL, 1, 1, count, TOKENS);
            p.k_lengths = &end;
            p.has_cache = true;
            p.page_table = table;
            p.pages_per_sequence = TOKENS / size;
            attend(&p, &on_cpu);
            assert_memory_equal(p.out.data, row_at(&whole.out, 0, end - count, 0),
                                (size_t)element_count(&p.out) * sizeof(float));
        }
        free_all();
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_reference_reads_a_cache_as_it_would_the_gathered_keys),
        cmocka_unit_test(the_cpu_reads_a_cache_as_the_reference_would_the_gathered_keys),
        cmocka_unit_test(pages_behind_the_window_and_past_the_length_may_be_unmapped),
        cmocka_unit_test(a_table_over_an_empty_cache_gives_no_keys),
        cmocka_unit_test(invariant_steps_over_pages_have_the_bits_of_one_pass_without_a_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
