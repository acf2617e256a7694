/* The gradients of a score function's captured tensors, from a warp's block [16, WARP_COLUMNS].
 *
 * Each read adds a term for every score to the element that it read. The host knows which scores
 * share an element, such as those on a diagonal in a table by distance. The warp adds those up, in
 * a fixed order, and only their totals take atomic additions. */
#ifndef CATTN_CUDA_KERNELS_SCORE_CAPTURED_SUMS_CUH
#define CATTN_CUDA_KERNELS_SCORE_CAPTURED_SUMS_CUH

#include "cuda/kernels/score/functions.cuh"
#include "cuda/ptx/arithmetic.cuh"

INLINE void add_to_element(const CapturedSums *sums, int element, float term) {
    int has_limbs;
    GET_CONSTANT(has_limbs, has_limbs);
    int64_t index = (blockIdx.x & (sums->copies - 1)) * sums->elements + element;
    if (!has_limbs) {
        add_float_unless_0((float *)sums->data + index, term);
        return;
    }
    uint32_t bits = __float_as_uint(term), exponent = bits >> 23 & 255;
    int64_t size = exponent ? (int64_t)(bits & 0x7fffff | 0x800000) << exponent % LIMB_BITS : 0;
    uint32_t limb = exponent / LIMB_BITS;
    int64_t addend = term < 0 ? -size : size;
    add_integer_unless_0((int64_t *)sums->data + index * LIMBS + limb,
                         limb == LIMBS - 1 ? 1 : addend);
}

/* Where a table is clamped, whole blocks have one element. */
INLINE void add_to_elements(const CapturedSums *sums, const int *elements, const float *terms,
                            int count) {
    const int first = uniform(elements[0]);
    bool differ = false;
    UNROLLED_FOR (int i = 0; i < count; i++)
        differ |= elements[i] != first;
    if (any_lane(differ)) {
        UNROLLED_FOR (int i = 0; i < count; i++)
            add_to_element(sums, elements[i], terms[i]);
        return;
    }
    float total = terms[0];
    UNROLLED_FOR (int i = 1; i < count; i++)
        total += terms[i];
    UNROLLED_FOR (int distance = 1; distance < 32; distance *= 2)
        total += __shfl_xor_sync(ALL_LANES, total, distance);
    add_to_element(sums, first, lane_index() == 0 ? total : 0);
}

/* The element that is read at this place, counted from the corner of the warp's block. */
INLINE int element_at(WarpBlock block, int row, int column) {
    const Site *site = &block.info->site;
    int element;
    put_arguments(site, 0, OwnRow{site->row + block.row + row, site->head},
                  block.info->column + column);
    MARKER(ONE_ELEMENT, 1, ROWS_ARE_KEYS(PART), 0);
    GET_INT(element, 0, element);
    return element;
}

INLINE void add_by_rows(const CapturedSums *sums, const float *terms, WarpBlock block) {
    float of_sides[2] = {};
    UNROLLED_FOR (int i = 0; i < ELEMENTS; i++)
        of_sides[side_of(i)] += terms[i];
    const bool is_odd = lane_index() % 2;
    float total = of_sides[0], other = of_sides[1];
    total = (is_odd ? other : total) + __shfl_xor_sync(ALL_LANES, is_odd ? total : other, 1);
    int element = element_at(block, row_of_side(is_odd), 0);
    add_to_elements(sums, &element, &total, 1);
}

/* Eight floats of a lane stand for 32 columns. Each quad has a row of them. */
#define MOST_SPANS CEIL_DIV(WARP_COLUMNS + 16, 32)

/* In each of three rounds a lane hands half of its columns to another quad, and adds up the other
 * half. The first column stands for the block's column `first`, in its first row. */
INLINE void add_by_columns(const CapturedSums *sums, float *row, int spans, int first,
                           WarpBlock block) {
    float totals[MOST_SPANS];
    int elements[MOST_SPANS];
    UNROLLED_FOR (int span = 0; span < spans; span++) {
        float *own = row + 8 * span;
        UNROLLED_FOR (int half = 4; half >= 1; half /= 2) {
            bool is_upper = lane_index() & 4 * half;
            UNROLLED_FOR (int i = 0; i < half; i++)
                own[i] = (is_upper ? own[half + i] : own[i]) +
                         __shfl_xor_sync(ALL_LANES, is_upper ? own[i] : own[half + i], 4 * half);
        }
        int quad = row_of_side(0);
        totals[span] = own[0];
        elements[span] =
            element_at(block, 0, first + 32 * span + quad / 2 * 8 + lane_column() + quad % 2);
    }
    add_to_elements(sums, elements, totals, spans);
}

/* Moves each quad's row left by that row's number, so that diagonals become columns. The row must
 * begin and end with zeros. */
INLINE void straighten(float *row, int count) {
    const int quad = row_of_side(0);
    UNROLLED_FOR (int i = 0; i < count; i += 2) {
        float first = row[i];
        row[i] = quad % 2 ? row[i + 1] : first;
        row[i + 1] = quad % 2 ? first : row[i + 1];
    }
    UNROLLED_FOR (int i = 0; i < count; i++) {
        bool wraps = lane_column() + (i + quad) % 2 < quad;
        float sent = !wraps ? row[i] : i + 2 < count ? row[i + 2] : 0;
        row[i] = __shfl_sync(ALL_LANES, sent, 4 * quad + (lane_column() + i % 2 + quad) % 8 / 2);
    }
}

INLINE void add_terms_of_read(const CapturedSums *sums, int sharing, const float *terms,
                              WarpBlock block) {
    float row[8 * MOST_SPANS] = {};
    if (sharing == SHARED_BY_COLUMN) {
        UNROLLED_FOR (int i = 0; i < ELEMENTS; i += 4) {
            row[i / 2] = terms[i] + terms[i + 2];
            row[i / 2 + 1] = terms[i + 1] + terms[i + 3];
        }
        add_by_columns(sums, row, CEIL_DIV(WARP_COLUMNS, 32), 0, block);
    } else if (sharing == SHARED_BY_DIAGONAL) {
        UNROLLED_FOR (int i = 0; i < ELEMENTS; i++) {
            float *to = &row[i / 4 * 2 + i % 2 + (side_of(i) ? 2 : 4)];
            *to = side_of(i) && i >= 4 ? *to + terms[i] : terms[i];
        }
        straighten(row, ELEMENTS / 2 + 4);
        add_by_columns(sums, row, MOST_SPANS, -16, block);
    } else if (sharing == SHARED_BY_NONE) {
        int elements[ELEMENTS];
        CALL(EACH_ELEMENT);
        MOVE_BLOCK(GET_INT, element, elements);
        add_to_elements(sums, elements, terms, ELEMENTS);
    } else {
        add_by_rows(sums, terms, block);
    }
}

/* Once the weights are masked. score_mod has left its inputs and dP - delta in their registers.
 * Rows outside the sequence, whose sums are otherwise just dropped, lose their weights. */
INLINE void add_captured_gradients(float *weights, WarpBlock block) {
    const Site *site = &block.info->site;
    const int rows = site->row + block.row < 0 ? 0 : site->rows - site->row - block.row;
    if (count_terms() == 0)
        return;
    if (!SHARES_DSCORES && any_lane(rows < 16)) {
        UNROLLED_FOR (int i = 0; i < ELEMENTS; i++)
            weights[i] = row_of_side(side_of(i)) < rows ? weights[i] : 0;
    }
    ROLLED_FOR (int read = 0;; read++) {
        float terms[ELEMENTS];
        int tensor, sharing;
        put_arguments_of(block);
        PUT_INT(read, 0, read);
        MOVE_BLOCK(PUT_FLOAT, value, weights);
        CALL(TERMS);
        MOVE_BLOCK(GET_FLOAT, value, terms);
        GET_INT(tensor, 0, tensor);
        GET_INT(sharing, 0, sharing);
        CapturedSums sums;
        read_function_params(&sums, offsetof(FunctionParams, sums) + tensor * sizeof sums,
                             sizeof sums);
        add_terms_of_read(&sums, sharing, terms, block);
        if (count_terms() == 1 || read == count_terms() - 1) /* so ptxas sees when it is no loop */
            break;
    }
}

/* The derivative at a pair that is hidden may be NaN, which its weight of 0 would not cancel. */
INLINE void clear_hidden_gradients(float *dp_minus_delta, const float *weights) {
    if (has_slope()) {
        UNROLLED_FOR (int i = 0; i < ELEMENTS; i++)
            dp_minus_delta[i] = weights[i] == 0 ? 0 : dp_minus_delta[i];
    }
}

#endif
