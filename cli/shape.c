#include "shape.h"

#include <inttypes.h>
#include <math.h>

Shape complete_shape(Shape shape) {
    shape.batch = shape.batch ? shape.batch : 1;
    shape.heads = shape.heads ? shape.heads : 1;
    shape.keys = shape.keys ? shape.keys : shape.queries;
    shape.kv_heads = shape.kv_heads ? shape.kv_heads : shape.heads;
    shape.value_dim = shape.value_dim ? shape.value_dim : shape.dim;
    return shape;
}

Shape parse_shape(Usage usage, char **arguments) {
    Shape shape = {.queries = 4096, .heads = 16, .dim = 128, .dtype = CATTN_BF16};
    cattn_attention *rules = &shape.options;
#define SIZE(field, largest) .integer = &(field), .least = 1, .most = (largest)
    const Option options[] = {
        {"--length", "N", "queries in a sequence (4096)", SIZE(shape.queries, CATTN_MAX_TOKENS)},
        {"--keys", "N", "keys in a sequence (as --length)", SIZE(shape.keys, CATTN_MAX_TOKENS)},
        {"--batch", "N", "sequences (1)", SIZE(shape.batch, CATTN_MAX_TOKENS)},
        {"--heads", "N", "query heads (16)", SIZE(shape.heads, CATTN_MAX_TOKENS)},
        {"--kv-heads", "N", "key and value heads (as --heads)",
         SIZE(shape.kv_heads, CATTN_MAX_TOKENS)},
        {"--dim", "N", "head dimension (128)", SIZE(shape.dim, CATTN_MAX_CACHE_DIM)},
        {"--value-dim", "N", "head dimension of V (as --dim)",
         SIZE(shape.value_dim, CATTN_MAX_DIM)},
        {"--dtype", "NAME", "fp32, bf16 or fp16 (bf16)", .dtype = &shape.dtype},
        {"--causal", NULL, "a query sees no later key", .given = &rules->causal},
        {"--window-left", "N", "a query sees at most N keys before its own",
         .integer = &rules->window_left, .most = CATTN_MAX_TOKENS,
         .given = &rules->has_window_left},
        {"--window-right", "N", "a query sees at most N keys after its own",
         .integer = &rules->window_right, .most = CATTN_MAX_TOKENS,
         .given = &rules->has_window_right},
        {"--chunk", "N", "a query sees only its own chunk of N keys",
         SIZE(rules->chunk, CATTN_MAX_TOKENS)},
        {0},
    };
#undef SIZE
    usage.tables[0] = options;
    parse_options(&usage, arguments);
    shape = complete_shape(shape);
    if (shape.heads % shape.kv_heads)
        quit(EXIT_USAGE, "--kv-heads is %" PRId64 "; it must divide --heads, which is %" PRId64,
             shape.kv_heads, shape.heads);
    return shape;
}

static bool has_left(const cattn_attention *options) {
    return options->window_left || options->has_window_left;
}

static bool has_right(const cattn_attention *options) {
    return options->window_right || options->has_window_right;
}

static bool has_position(const cattn_attention *options) {
    return options->query_position || options->has_query_position;
}

Text shape_text(const Shape *shape) {
    const cattn_attention *options = &shape->options;
    Text result =
        text("%s, batch %" PRId64 ", %s queries x %s keys, heads %" PRId64,
             cattn_dtype_name(shape->dtype), shape->batch, count_text((double)shape->queries).chars,
             count_text((double)shape->keys).chars, shape->heads);
    if (shape->kv_heads != shape->heads)
        append(&result, " on %" PRId64, shape->kv_heads);
    append(&result, ", dim %" PRId64, shape->dim);
    if (shape->value_dim != shape->dim)
        append(&result, ", value dim %" PRId64, shape->value_dim);
    if (options->causal)
        append(&result, ", causal");
    if (has_left(options))
        append(&result, ", window left %" PRId64, options->window_left);
    if (has_right(options))
        append(&result, ", window right %" PRId64, options->window_right);
    if (options->chunk)
        append(&result, ", chunk %" PRId64, options->chunk);
    if (has_position(options))
        append(&result, ", query position %" PRId64, options->query_position);
    if (options->has_scale)
        append(&result, ", scale %g", options->scale);
    return result;
}

double scale_of(const Shape *shape) {
    return shape->options.has_scale ? shape->options.scale : 1 / sqrt((double)shape->dim);
}

int64_t position_of(const cattn_attention *options, int64_t query, int64_t queries, int64_t keys) {
    return query + (has_position(options) ? options->query_position : keys - queries);
}

Interval keys_seen(const cattn_attention *options, int64_t position, int64_t keys) {
    int64_t begin = 0, end = keys;
    if (options->causal)
        end = smaller(end, position + 1);
    if (has_left(options))
        begin = larger(begin, position - options->window_left);
    if (has_right(options))
        end = smaller(end, position + options->window_right + 1);
    if (options->chunk) {
        int64_t start = position < 0 ? -options->chunk : position - position % options->chunk;
        begin = larger(begin, start);
        end = smaller(end, start + options->chunk);
    }
    return (Interval){smaller(begin, keys), larger(end, 0)};
}

static double all_heads(const Shape *shape) {
    return (double)(shape->batch * shape->heads);
}

/* A row of Q with one of the output, or a row of K with one of V. */
static double row_pair_bytes(const Shape *shape) {
    return (double)(shape->dim + shape->value_dim) * (double)cattn_dtype_bytes(shape->dtype);
}

double flop_of_pairs(const Shape *shape, double pairs) {
    return all_heads(shape) * pairs * 2 * (double)(shape->dim + shape->value_dim);
}

double query_side_bytes(const Shape *shape) {
    return all_heads(shape) * (double)shape->queries * row_pair_bytes(shape);
}

double bytes_per_key(const Shape *shape) {
    return (double)(shape->batch * shape->kv_heads) * row_pair_bytes(shape);
}

double tensor_bytes(const Shape *shape) {
    return query_side_bytes(shape) + (double)shape->keys * bytes_per_key(shape);
}

double score_bytes(const Shape *shape) {
    return all_heads(shape) * (double)(shape->queries * shape->keys) *
           (double)cattn_dtype_bytes(shape->dtype);
}
