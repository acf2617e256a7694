#include "cpu/scratch.h"

#include "cpu/schedule.h"

/* A strip's queries and output are revisited for each block of keys, so they should stay in L2. */
enum { STRIP_ROWS = 1024, STRIP_BYTES = 512 * 1024 };

static void *take(Scratch *scratch, char *memory, size_t count, size_t size) {
    size_t offset = scratch->bytes;
    scratch->bytes += ROUND_UP(count * size, CACHE_LINE);
    return memory ? memory + offset : NULL;
}

/* An odd number of cache lines, so that a column's words spread over all the sets of the cache. */
static int32_t padded_stride(int32_t words) {
    return (CEIL_DIV(words, LINE_WORDS) | 1) * LINE_WORDS;
}

Scratch cattn_lay_out_scratch(const Problem *problem, const Kernels *kernels, void *memory) {
    int32_t key_words = CEIL_DIV(problem->dim, kernels->word_elements);
    size_t rows = kernels->tile_rows, keys = kernels->block_keys;
    size_t query_words = rows * ROUND_UP(key_words, LINE_WORDS);
    size_t output_words = rows * ROUND_UP(problem->value_dim, LINE_WORDS);
    int64_t tiles_that_fit = STRIP_BYTES / (int64_t)((query_words + output_words) * sizeof(Word));
    int64_t most_rows = min64((int64_t)problem->queries.tokens * group_size(problem), STRIP_ROWS);

    Scratch scratch = {
        .strip_tiles = (int32_t)min64(tiles_that_fit, CEIL_DIV(most_rows, kernels->tile_rows)),
        .block = {.key_words = key_words,
                  .key_stride = padded_stride(key_words),
                  .value_dim = problem->value_dim,
                  .value_stride = padded_stride(problem->value_dim)},
    };
    KeyBlock *block = &scratch.block;
    scratch.scores = take(&scratch, memory, keys * rows, sizeof(float));
    block->keys = take(&scratch, memory, keys * block->key_stride, sizeof(Word));
    block->values =
        take(&scratch, memory, keys / kernels->word_elements * block->value_stride, sizeof(Word));
    scratch.tiles = take(&scratch, memory, scratch.strip_tiles, sizeof(QueryTile));
    for (int32_t i = 0; i < scratch.strip_tiles; i++) {
        Word *queries = take(&scratch, memory, query_words, sizeof(Word));
        float *output = take(&scratch, memory, output_words, sizeof(float));
        if (memory) {
            scratch.tiles[i].queries = queries;
            scratch.tiles[i].output = output;
        }
    }
    return scratch;
}
