/* The tensor cores: mma.sync, and wgmma, of which each warp does its own 16 rows. A wgmma's sums
 * change only when it is awaited. What has changed in shared memory by then, or was not fenced,
 * counts as NaN. That is no fault in itself, since a kernel may throw a product away. */
#include "block.h"

#include "base/dtype.h"

#include <math.h>

/* Every shape here sums over 32 bytes of each operand. */
enum { ROWS = 16, DEPTH_BYTES = 32, MOST_COLUMNS = 256, MOST_PRODUCTS = 64 };

typedef float Left[ROWS][DEPTH_BYTES], Right[DEPTH_BYTES][MOST_COLUMNS];

static int per_word(GpuType type) {
    return type == GPU_f32 ? 1 : type == GPU_e4m3 ? 4 : 2;
}

static float element_of(GpuType type, uint32_t word, int index) {
    switch (type) {
    case GPU_bf16:
        return bf16_to_float((uint16_t)(word >> 16 * index));
    case GPU_f16:
        return f16_to_float((uint16_t)(word >> 16 * index));
    case GPU_e4m3:
        return f8_to_float((uint8_t)(word >> 8 * index));
    default:
        return float_of_bits(word & 0xffffe000);
    }
}

/* Lane 4 g + t has word t of row g, then of row g + 8, and then word t + 4 of both. */
static void place_left(Left left, GpuType type, int lane, const uint32_t registers[4]) {
    int count = per_word(type);
    for (int r = 0; r < 4; r++)
        for (int i = 0; i < count; i++)
            left[lane / 4 + r % 2 * 8][(lane % 4 + r / 2 * 4) * count + i] =
                element_of(type, registers[r], i);
}

/* Of each eight columns, lane 4 g + t has 2 t and 2 t + 1 in row g, and then in row g + 8. */
static float *sum_of(float *const sums[LANES], int row, int column) {
    return &sums[row % 8 * 4 + column % 8 / 2][column / 8 * 4 + row / 8 * 2 + column % 2];
}

static void add_row(float *restrict sums, const float *left, Right right, int depth, int columns) {
    float dots[MOST_COLUMNS];
    memset(dots, 0, columns * sizeof *dots);
    for (int k = 0; k < depth; k++)
        for (int column = 0; column < columns; column++)
            dots[column] += left[k] * right[k][column];
    for (int column = 0; column < columns; column++)
        sums[column] += dots[column];
}

/* The power of two that a number's exponent stands for. */
static float power_of(float x) {
    return float_of_bits(bits_of_float(x) & 0x7f800000);
}

static float larger(float a, float b) {
    return a > b ? a : b;
}

static float power_of_e4m3(float x) {
    return larger(power_of(x), x != 0 ? 0x1p-6F : 0);
}

/* Hopper keeps 13 fraction bits in a sum of FP8 products. The products and the addend are cut to
 * that many below the largest of their exponents, and so is the result below its own. */
static void add_row_coarsely(float *restrict sums, const float *left, Right right, int columns) {
    float scales[MOST_COLUMNS], totals[MOST_COLUMNS];
    for (int column = 0; column < columns; column++)
        scales[column] = larger(power_of(sums[column]), 0x1p-100F);
    for (int k = 0; k < DEPTH_BYTES; k++)
        for (int column = 0; column < columns; column++)
            scales[column] =
                larger(scales[column], power_of_e4m3(left[k]) * power_of_e4m3(right[k][column]));
    for (int column = 0; column < columns; column++) {
        scales[column] = 0x1p13F / scales[column];
        totals[column] = truncf(sums[column] * scales[column]);
    }
    for (int k = 0; k < DEPTH_BYTES; k++)
        for (int column = 0; column < columns; column++)
            totals[column] += truncf(left[k] * right[k][column] * scales[column]);
    for (int column = 0; column < columns; column++)
        sums[column] = isfinite(sums[column])
                           ? float_of_bits(bits_of_float(totals[column] / scales[column]) & ~0x3ffU)
                           : sums[column];
}

static void multiply(GpuType type, int columns, float *const sums[LANES], Left left, Right right,
                     bool adds) {
    for (int row = 0; row < ROWS; row++) {
        float line[MOST_COLUMNS];
        for (int column = 0; column < columns; column++)
            line[column] = adds ? *sum_of(sums, row, column) : 0;
        if (type == GPU_e4m3)
            add_row_coarsely(line, left[row], right, columns);
        else
            add_row(line, left[row], right, DEPTH_BYTES / 4 * per_word(type), columns);
        for (int column = 0; column < columns; column++)
            *sum_of(sums, row, column) = line[column];
    }
}

/* ---- mma.sync -------------------------------------------------------------------------------- */

typedef struct Fragments {
    GpuType type;
    float *sums;
    const uint32_t *a, *b;
} Fragments;

/* Of b, lane 4 g + t has words t and t + 4 of column g. */
static void multiply_fragments(void *const operands[LANES]) {
    static Left left;
    static Right right;
    float *sums[LANES];
    GpuType type = ((Fragments *)operands[0])->type;
    for (int lane = 0, count = per_word(type); lane < LANES; lane++) {
        const Fragments *own = operands[lane];
        sums[lane] = own->sums;
        place_left(left, type, lane, own->a);
        for (int r = 0; r < 2; r++)
            for (int i = 0; i < count; i++)
                right[(lane % 4 + 4 * r) * count + i][lane / 4] = element_of(type, own->b[r], i);
    }
    multiply(type, 8, sums, left, right, true);
}

void gpu_mma(GpuType type, float sums[4], const uint32_t a[4], const uint32_t b[2]) {
    meet_whole_warp("mma.sync", multiply_fragments, &(Fragments){type, sums, a, b});
}

/* ---- wgmma ----------------------------------------------------------------------------------- */

typedef struct Request {
    GpuType type;
    int columns;
    float *sums;
    const uint32_t *registers;
    uint64_t a, b;
    bool transposed, adds;
} Request;

/* `lines` rows of a, or columns of b, as they were when the product started. */
typedef struct Operand {
    uint64_t descriptor;
    int first_line, lines;
    bool transposed;
    uint32_t pieces[2 * MOST_COLUMNS][4];
} Operand;

typedef struct Product {
    Request request;
    uint32_t group;
    float *sums[LANES];
    Left left;
    Operand a, b;
} Product;

typedef struct Queue {
    uint32_t started, finished, groups;
} Queue;

static Product products[MOST_WARPS][MOST_PRODUCTS];
static Queue queues[MOST_WARPS];

void reset_products(void) {
    memset(queues, 0, sizeof queues);
}

/* Where an operand's piece of 16 bytes starts. It runs along k, or if transposed along the lines.
 */
static int line_of(const Operand *operand, int piece) {
    return operand->transposed ? piece / 16 * 8 : piece / 2;
}

static int depth_of(const Operand *operand, int piece, GpuType type) {
    return operand->transposed ? piece % 16 : piece % 2 * 4 * per_word(type);
}

/* The canonical layouts of the PTX manual. Memory has rows as wide as the swizzle, in groups of
 * eight that lie `stride` apart. A transposed operand goes on `leading` bytes further. */
static uint32_t address_of(const Operand *operand, int piece) {
    uint64_t descriptor = operand->descriptor;
    uint32_t start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4,
             stride = (descriptor >> 32 & 0x3fff) << 4, width = 256 >> (descriptor >> 62);
    uint32_t line = operand->first_line + line_of(operand, piece);
    uint32_t row = operand->transposed ? (uint32_t)piece % 16 : line;
    uint32_t byte = operand->transposed ? 2 * line % width + 2 * line / width * leading
                                        : (uint32_t)piece % 2 * PIECE_BYTES;
    return swizzled(start + row / 8 * stride + row % 8 * width + byte, width);
}

static void spoil(uint32_t piece[4], const char *what, uint32_t address) {
    suspect(what, address);
    memset(piece, GARBAGE, PIECE_BYTES);
}

static void read_operand(Operand *operand, uint64_t descriptor, int first_line, int lines,
                         bool transposed) {
    if (lines && (descriptor >> 62 == 0 || descriptor & 0x3fffc000c000c000))
        fail("the descriptor %#llx has stray bits, or no swizzle", (unsigned long long)descriptor);
    operand->descriptor = descriptor;
    operand->first_line = first_line;
    operand->lines = lines;
    operand->transposed = transposed;
    for (int piece = 0; piece < 2 * lines; piece++) {
        uint32_t address = address_of(operand, piece);
        memcpy(operand->pieces[piece], shared_bytes(address, PIECE_BYTES, 1), PIECE_BYTES);
        if (!is_fenced(address))
            spoil(operand->pieces[piece], "reaches a wgmma with no fence.proxy.async", address);
    }
}

static void unpack_operand(Operand *operand, GpuType type, float *to, int line_step,
                           int depth_step) {
    int count = per_word(type), step = operand->transposed ? line_step : depth_step;
    for (int piece = 0; piece < 2 * operand->lines; piece++) {
        uint32_t address = address_of(operand, piece);
        if (memcmp(operand->pieces[piece], shared_bytes(address, PIECE_BYTES, 1), PIECE_BYTES) != 0)
            spoil(operand->pieces[piece], "changed while a wgmma was reading it", address);
        float *first =
            to + line_of(operand, piece) * line_step + depth_of(operand, piece, type) * depth_step;
        for (int word = 0; word < 4; word++)
            for (int i = 0; i < count; i++)
                first[(word * count + i) * step] =
                    element_of(type, operand->pieces[piece][word], i);
    }
}

static Product *oldest_product(void) {
    return &products[own_warp()][queues[own_warp()].finished % MOST_PRODUCTS];
}

static void finish_oldest(void) {
    static Right right;
    Product *product = oldest_product();
    const Request *request = &product->request;
    unpack_operand(&product->a, request->type, (float *)product->left, DEPTH_BYTES, 1);
    unpack_operand(&product->b, request->type, (float *)right, 1, MOST_COLUMNS);
    multiply(request->type, request->columns, product->sums, product->left, right, request->adds);
    queues[own_warp()].finished++;
}

static void start_product(void *const operands[LANES]) {
    Queue *queue = &queues[own_warp()];
    if (queue->started - queue->finished == MOST_PRODUCTS)
        finish_oldest();
    Product *product = &products[own_warp()][queue->started++ % MOST_PRODUCTS];
    const Request *first = operands[0];
    product->request = *first;
    product->group = queue->groups;
    for (int lane = 0; lane < LANES; lane++) {
        const Request *own = operands[lane];
        if (own->a != first->a || own->b != first->b || own->adds != first->adds ||
            own->columns != first->columns)
            fail("lanes 0 and %d differ on the operands of a wgmma", lane);
        product->sums[lane] = own->sums;
        if (own->registers)
            place_left(product->left, own->type, lane, own->registers);
    }
    read_operand(&product->a, first->a, own_warp() % 4 * ROWS, first->registers ? 0 : ROWS,
                 first->transposed);
    read_operand(&product->b, first->b, 0, first->columns, first->transposed);
}

void gpu_wgmma(GpuType type, int columns, float *sums, const uint32_t *registers, uint64_t a,
               uint64_t b, bool transposed, bool adds) {
    if (columns < 8 || columns > MOST_COLUMNS || columns % 8)
        fail("no wgmma has %d columns", columns);
    meet_whole_warp("wgmma.mma_async", start_product,
                    &(Request){type, columns, sums, registers, a, b, transposed, adds});
}

static void commit(void *const operands[LANES]) {
    (void)operands;
    queues[own_warp()].groups++;
}

void gpu_commit_products(void) {
    meet_whole_warp("wgmma.commit_group", commit, NULL);
}

static void await(void *const operands[LANES]) {
    const Queue *queue = &queues[own_warp()];
    dawdle();
    while (queue->finished < queue->started &&
           oldest_product()->group + *(int *)operands[0] < queue->groups)
        finish_oldest();
}

void gpu_await_products(int pending) {
    meet_whole_warp("wgmma.wait_group", await, &pending);
}
