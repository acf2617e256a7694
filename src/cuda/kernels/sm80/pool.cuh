/* All three gradients in a kernel whose rows are keys, which saves computing the weights a second
 * time. dQ sums over the keys of all warps, so they pool their dscores in shared memory, and their
 * weights with them. Each warp then takes whatever patches of the products need the fewest loads:
 * one of dK or dV, which it keeps, and one of the block's dQ, which it adds to dq_sums. */
#ifndef CATTN_CUDA_KERNELS_SM80_POOL_CUH
#define CATTN_CUDA_KERNELS_SM80_POOL_CUH

#include "cuda/kernels/gradients.cuh"
#include "cuda/kernels/sm80/outputs.cuh"

#define KEPT_DIM 64
#define KEPT_ACROSS (2 * QK_DIM / KEPT_DIM) /* patches, of dK and dV side by side */
#define KEPT_ROWS (TILE_ROWS * KEPT_ACROSS / WARPS)

/* A patch of dQ is found transposed, K^T dscores, since then an instruction adds to whole sectors.
 */
#define DQ_QUERIES 32
#define DQ_DIM (QK_DIM * TILE_COLUMNS / WARPS / DQ_QUERIES)
#define DQ_FLOATS(rows) ((rows) / 16 * DQ_QUERIES / 2)

/* With one stage, half of it is kept back, to give the next block's loads some time. */
#define EARLY_DIM (STAGES == 2 ? DQ_DIM : DQ_DIM / 32 * 16)

static_assert(!SHARES_DSCORES || (DQ_DIM % 16 == 0 && PANEL_COLUMNS % DQ_DIM == 0 && !IS_HELD(0) &&
                                  WARPS % KEPT_ACROSS == 0 && UNITS(TILE_COLUMNS) <= BOX_COLUMNS),
              "not provided for");

/* With the column's box moved into the tile's address, where it costs nothing in a loop. */
INLINE Matrix matrix_at(uint32_t tile, int tile_rows, int row, uint32_t column) {
    const uint32_t in_box = BOX_ROW_BYTES / ELEMENT_BYTES;
    return Matrix{tile + column / in_box * TILE_BYTES(tile_rows, BOX_COLUMNS), tile_rows, row,
                  (int)(column % in_box)};
}

/* The pool has the factors FOR_SCORES, which are the dscores, and then those FOR_DWEIGHTS. */
INLINE Matrix pool_at(const Warp *w, int which, int row, int query) {
    return matrix_at(boxes_of(w) + POOL_AT, TILE_ROWS, row, which * TILE_COLUMNS + query);
}

INLINE void pool_factors(const Warp *w, int strip, const Factors *factors) {
    UNROLLED_FOR (int which = 0; which < 2; which++) {
        UNROLLED_FOR (int word = 0; word < WEIGHT_WORDS; word++) {
            int i = DTYPE_IS_FP32 ? word : 2 * word;
            Matrix pool = pool_at(w, which, row_of_strip(w, strip) + 8 * side_of(i), i / 4 * 8);
            store_word(address_of(pool, row_of_side(0), column_in_block(w) + lane_column() + i % 2),
                       (which == FOR_SCORES ? factors->dscores : factors->weights)[word]);
        }
    }
}

/* Rows of a patch of dQ, on their way to dq_sums. */
typedef struct Outgoing {
    float terms[DQ_FLOATS(DQ_DIM + 15)];
    char *to[2]; /* for even and for odd queries */
} Outgoing;

/* A warp that sent them all at once would stall for a fifth of its time. So they go a few at each
 * of the `steps` of another product. */
INLINE void send_some(const Outgoing *outgoing, int rows, int step, int steps) {
    if (rows > 0 && step > 0)
        __syncwarp(); /* or ptxas would move them all to the start */
    UNROLLED_FOR (int term = 0; term < DQ_FLOATS(rows); term++) {
        int i = term % DQ_FLOATS(16), piece = term / DQ_FLOATS(16) * 2 + side_of(i);
        if (term * steps / DQ_FLOATS(rows) == step)
            add_float(outgoing->to[i % 2] + interleaved_offset(piece, i / 4 * 8),
                      outgoing->terms[term]);
    }
}

/* patch [rows / 16][16, columns] += left right, over `depth` terms. */
INLINE void add_to_patch(float *patch, int rows, int columns, int depth, Matrix left,
                         bool is_transposed, Matrix right, const Outgoing *meanwhile,
                         int its_rows) {
    const int span = DTYPE_IS_FP32 ? MOST_AT_ONCE : columns; /* that there are registers for */
    int step = 0, steps = depth / 16 * (columns / span) * (rows / 16);
    UNROLLED_FOR (int k = 0; k < depth; k += 16) {
        UNROLLED_FOR (int first = 0; first < columns; first += span) {
            Operand rights[KEPT_DIM / 8];
            UNROLLED_FOR (int i = 0; i < span; i += 16)
                load_right_across(rights + i / 8, moved(right, k, first + i));
            UNROLLED_FOR (int row = 0; row < rows; row += 16) {
                Operand strip = load_as_left(
                    is_transposed ? moved(left, k, row) : moved(left, row, k), is_transposed);
                UNROLLED_FOR (int i = 0; i < span; i += MOST_AT_ONCE)
                    multiply_add(patch + (row / 16 * columns + first + i) / 2, &strip,
                                 rights + i / 8, MOST_AT_ONCE);
                send_some(meanwhile, its_rows, step++, steps);
            }
        }
    }
}

/* The patch that a warp keeps. */
typedef struct Kept {
    uint32_t which, row, column;
} Kept;

INLINE Kept kept_patch(const Warp *w) {
    uint32_t index = w->index, across = KEPT_ACROSS / 2;
    return Kept{index / across % 2, index / KEPT_ACROSS * KEPT_ROWS, index % across * KEPT_DIM};
}

INLINE void write_kept(const Warp *w, const float *sums, float scale) {
    Kept kept = kept_patch(w);
    float factor = kept.which == 0 ? scale : 1;
    const float of_sides[2] = {factor, factor};
    UNROLLED_FOR (int row = 0; row < KEPT_ROWS; row += 16)
        write_output(w, kept.which, kept.row + row, kept.column, sums + row / 16 * KEPT_DIM / 2,
                     KEPT_DIM, of_sides);
}

/* Finds `rows` of the warp's patch, from `row` on. Queries past the sequence's end get zeros, which
 * is faster than leaving them out. */
INLINE void find_dq(const Warp *w, Outgoing *found, int row, int rows, const Outgoing *meanwhile,
                    int its_rows) {
    const uint32_t across = CEIL_DIV(TILE_COLUMNS, DQ_QUERIES);
    uint32_t query = w->index % across * DQ_QUERIES, dim = w->index / across * DQ_DIM + row;
    *found = Outgoing{};
    add_to_patch(found->terms, rows, DQ_QUERIES, TILE_ROWS,
                 matrix_at(boxes_of(w), TILE_ROWS, 0, dim), true, pool_at(w, FOR_SCORES, 0, query),
                 meanwhile, its_rows);

    query += w->info.column - column_in_block(w) + lane_column();
    int count = w->info.site.grid.columns - query;
    UNROLLED_FOR (int i = 0; i < DQ_FLOATS(rows); i++)
        found->terms[i] = column_of(i % DQ_FLOATS(16)) < count ? found->terms[i] : 0;

    const View *sums = &w->params->attention.backward.dq_sums;
    const Span *queries = &w->tile->columns;
    char *strip = view_row(sums, queries->batch, 0, w->info.site.head) +
                  dim / PANEL_COLUMNS * sums->dim_stride + row_of_side(0) * sizeof(float);
    UNROLLED_FOR (int odd = 0; odd < 2; odd++)
        found->to[odd] = strip + interleaved_offset(dim % PANEL_COLUMNS / PIECE_COLUMNS,
                                                    queries->start + query + odd);
}

/* Once all warps have pooled the current block: dK += dscores Q, or dV += weights dout. */
INLINE void add_pooled(const Warp *w, float *sums) {
    Outgoing dq;
    find_dq(w, &dq, 0, EARLY_DIM, NULL, 0);
    Kept kept = kept_patch(w);
    Matrix block =
        matrix_at(boxes_of(w) + STREAMED_AT(w->stage, kept.which), TILE_COLUMNS, 0, kept.column);
    add_to_patch(sums, KEPT_ROWS, KEPT_DIM, TILE_COLUMNS, pool_at(w, kept.which, kept.row, 0),
                 false, block, &dq, EARLY_DIM);
}

INLINE void add_late_dq(const Warp *w) {
    const int strips = (DQ_DIM - EARLY_DIM) / 16;
    Outgoing dq[2];
    UNROLLED_FOR (int strip = 0; strip < strips; strip++)
        find_dq(w, &dq[strip % 2], EARLY_DIM + 16 * strip, 16, &dq[(strip + 1) % 2],
                strip ? 16 : 0);
    send_some(&dq[(strips + 1) % 2], strips ? 16 : 0, 0, 1);
}

#endif
