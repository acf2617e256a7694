/* Most lengths span several tiles of any kernel and end inside one. */
#include "cases.h"

#define SIZES(queries_, keys_, dim_) .queries = (queries_), .keys = (keys_), .dim = (dim_)
#define CAUSAL .options.causal = true
#define SCALE(value) .options.scale = (value), .options.has_scale = true
#define POSITION(value) .options.query_position = (value), .options.has_query_position = true

const Case conformance_cases[] = {
    {"one-token", .shape = {SIZES(1, 1, 64), .heads = 2}},
    {"whole-tiles", .shape = {SIZES(384, 384, 128), .batch = 2, .heads = 2}},
    {"partial-tiles", .shape = {SIZES(257, 385, 64), .batch = 2, .heads = 3}},
    {"one-query", .shape = {SIZES(1, 2051, 128), .batch = 2, .heads = 8, .kv_heads = 2}},
    {"few-keys", .shape = {SIZES(700, 3, 64), .heads = 2}},
    {"long-rows", .shape = {SIZES(70, 9001, 64)}},
    {"many-tiles", .shape = {SIZES(650, 650, 64), .batch = 5, .heads = 16, .kv_heads = 4, CAUSAL}},
    {"many-sequences", .shape = {SIZES(2, 3, 8), .batch = 66000}},
    {"no-lse", .shape = {SIZES(200, 300, 128), .heads = 2}, .no_lse = true},
    {"fp32-output", .shape = {SIZES(200, 300, 128), .heads = 2, CAUSAL}, .fp32_out = true},
    {"lse-gradient", .shape = {SIZES(200, 300, 64), .batch = 2, .heads = 2, CAUSAL}, .dlse = true},

    {"causal", .shape = {SIZES(515, 515, 128), .heads = 2, CAUSAL}},
    {"causal-more-keys", .shape = {SIZES(150, 600, 64), .heads = 2, CAUSAL}},
    {"causal-more-queries", .shape = {SIZES(600, 150, 64), .heads = 2, CAUSAL}},
    {"causal-top-left", .shape = {SIZES(300, 450, 64), .heads = 2, CAUSAL, POSITION(0)}},
    {"window", .shape = {SIZES(900, 900, 128), CAUSAL, .options.window_left = 300}},
    {"window-both-sides",
     .shape = {SIZES(600, 700, 64), .options.window_left = 37, .options.window_right = 150}},
    {"window-of-one", .shape = {SIZES(300, 300, 64), CAUSAL, .options.has_window_left = true}},
    {"window-past-the-keys",
     .shape = {SIZES(500, 400, 64), POSITION(250), .options.window_left = 70}},
    {"chunks", .shape = {SIZES(700, 650, 64), .options.chunk = 100}},
    {"causal-chunks", .shape = {SIZES(700, 800, 128), CAUSAL, .options.chunk = 256}},

    {"multi-query", .shape = {SIZES(140, 270, 64), .batch = 2, .heads = 5, .kv_heads = 1}},
    {"grouped-query", .shape = {SIZES(270, 270, 128), .heads = 6, .kv_heads = 2, CAUSAL}},

    {"dim-1", .shape = {SIZES(200, 300, 1), .heads = 2}},
    {"dim-7", .shape = {SIZES(200, 300, 7), .heads = 3, CAUSAL}},
    {"dim-40", .shape = {SIZES(200, 300, 40), .heads = 2}},
    {"dim-96", .shape = {SIZES(300, 400, 96), .heads = 2, CAUSAL}},
    {"dim-131", .shape = {SIZES(200, 300, 131), .heads = 2}},
    {"dim-160", .shape = {SIZES(200, 300, 160), .heads = 2}},
    {"dim-192-value-128", .shape = {SIZES(300, 300, 192), .value_dim = 128, .heads = 2, CAUSAL}},
    {"dim-32-value-200", .shape = {SIZES(200, 300, 32), .value_dim = 200, .heads = 2}},
    {"dim-256", .shape = {SIZES(300, 300, 256), .heads = 2, CAUSAL}},
    {"dim-512", .shape = {SIZES(150, 200, 512)}},

    {"packed", .shape = {.batch = 7, .heads = 4, .kv_heads = 2, .dim = 128, CAUSAL},
     .q = {PACKED, {0, 300, 1, 0, 129, 64, 0}}, .k = {PACKED, {0, 300, 1, 0, 129, 64, 0}}},
    {"packed-cross", .shape = {.batch = 5, .heads = 2, .dim = 64},
     .q = {PACKED, {77, 0, 260, 5, 30}}, .k = {PACKED, {300, 40, 9, 0, 131}}},
    {"packed-with-gaps", .shape = {.batch = 4, .heads = 2, .dim = 64, .options.window_left = 90},
     .q = {PACKED_WITH_GAPS, {200, 0, 33, 140}}, .k = {PACKED_WITH_GAPS, {280, 7, 20, 140}}},
    {"padded", .shape = {.batch = 4, .heads = 2, .dim = 128, CAUSAL},
     .q = {PADDED, {270, 0, 100, 17}}, .k = {PADDED, {270, 50, 201, 0}}},
    {"padded-keys", .shape = {.queries = 150, .batch = 3, .heads = 2, .dim = 64},
     .k = {PADDED, {1, 333, 128}}},
    {"packed-on-padded", .shape = {.batch = 3, .heads = 4, .kv_heads = 1, .dim = 128, CAUSAL},
     .q = {PACKED, {1, 140, 3}}, .k = {PADDED, {400, 140, 259}}},

    {"heads-first", .shape = {SIZES(150, 270, 64), .batch = 2, .heads = 3}, .layout = HEADS_FIRST},
    {"sliced", .shape = {SIZES(150, 270, 80), .batch = 2, .heads = 3}, .layout = SLICED},
    {"unaligned", .shape = {SIZES(150, 270, 64), .batch = 2, .heads = 3}, .layout = UNALIGNED},
    {"tokens-last", .shape = {SIZES(150, 270, 64), .batch = 2, .heads = 3}, .layout = TOKENS_LAST},
    {"reversed", .shape = {SIZES(150, 270, 64), .batch = 2, .heads = 3}, .layout = REVERSED},
    {"broadcast", .shape = {SIZES(150, 270, 64), .batch = 3, .heads = 2}, .layout = BROADCAST_KV},

    {"scale-one", .shape = {SIZES(200, 300, 64), SCALE(1)}},
    {"scale-negative", .shape = {SIZES(200, 300, 64), CAUSAL, SCALE(-0.3)}},
    {"scale-zero", .shape = {SIZES(200, 300, 64), CAUSAL, SCALE(0)}},

    {"peaked", .shape = {SIZES(200, 500, 128)}, .inputs = PEAKED},
    {"sink", .shape = {SIZES(500, 500, 64), CAUSAL}, .inputs = SINK},
    {"rising", .shape = {SIZES(200, 900, 64)}, .inputs = RISING},
    {"offset", .shape = {SIZES(200, 500, 64)}, .inputs = OFFSET},
    {"huge-scores", .shape = {SIZES(200, 300, 64), CAUSAL}, .inputs = HUGE_SCORES},
    {"large-values", .shape = {SIZES(100, 2000, 64)}, .inputs = LARGE_VALUES},
};

const size_t conformance_case_count = COUNT(conformance_cases);
