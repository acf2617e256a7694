/* Operand lists for inline PTX whose accumulator has n columns, n / 2 registers. The preprocessor
 * cannot count, so the numbers are spelled out, eight registers to 16 columns. */
#ifndef CATTN_CUDA_PTX_OPERANDS_CUH
#define CATTN_CUDA_PTX_OPERANDS_CUH

#define OPERANDS_FROM_0 0, 1, 2, 3, 4, 5, 6, 7
#define OPERANDS_FROM_16 8, 9, 10, 11, 12, 13, 14, 15
#define OPERANDS_FROM_32 16, 17, 18, 19, 20, 21, 22, 23
#define OPERANDS_FROM_48 24, 25, 26, 27, 28, 29, 30, 31
#define OPERANDS_FROM_64 32, 33, 34, 35, 36, 37, 38, 39
#define OPERANDS_FROM_80 40, 41, 42, 43, 44, 45, 46, 47
#define OPERANDS_FROM_96 48, 49, 50, 51, 52, 53, 54, 55
#define OPERANDS_FROM_112 56, 57, 58, 59, 60, 61, 62, 63
#define OPERANDS_FROM_128 64, 65, 66, 67, 68, 69, 70, 71
#define OPERANDS_FROM_144 72, 73, 74, 75, 76, 77, 78, 79
#define OPERANDS_FROM_160 80, 81, 82, 83, 84, 85, 86, 87
#define OPERANDS_FROM_176 88, 89, 90, 91, 92, 93, 94, 95
#define OPERANDS_FROM_192 96, 97, 98, 99, 100, 101, 102, 103
#define OPERANDS_FROM_208 104, 105, 106, 107, 108, 109, 110, 111
#define OPERANDS_FROM_224 112, 113, 114, 115, 116, 117, 118, 119
#define OPERANDS_FROM_240 120, 121, 122, 123, 124, 125, 126, 127
#define OPERANDS_FROM_256 128, 129, 130, 131, 132, 133, 134, 135

#define COLUMNS_16(F, JOIN, d) F(d, OPERANDS_FROM_0)
#define COLUMNS_32(F, JOIN, d) COLUMNS_16(F, JOIN, d) JOIN() F(d, OPERANDS_FROM_16)
#define COLUMNS_48(F, JOIN, d) COLUMNS_32(F, JOIN, d) JOIN() F(d, OPERANDS_FROM_32)
#define COLUMNS_64(F, JOIN, d) COLUMNS_48(F, JOIN, d) JOIN() F(d, OPERANDS_FROM_48)
#define COLUMNS_80(F, JOIN, d) COLUMNS_64(F, JOIN, d) JOIN() F(d, OPERANDS_FROM_64)
#define COLUMNS_96(F, JOIN, d) COLUMNS_80(F, JOIN, d) JOIN() F(d, OPERANDS_FROM_80)
#define COLUMNS_112(F, JOIN, d) COLUMNS_96(F, JOIN, d) JOIN() F(d, OPERANDS_FROM_96)
#define COLUMNS_128(F, JOIN, d) COLUMNS_112(F, JOIN, d) JOIN() F(d, OPERANDS_FROM_112)
#define COLUMNS_144(F, JOIN, d) COLUMNS_128(F, JOIN, d) JOIN() F(d, OPERANDS_FROM_128)
#define COLUMNS_160(F, JOIN, d) COLUMNS_144(F, JOIN, d) JOIN() F(d, OPERANDS_FROM_144)
#define COLUMNS_176(F, JOIN, d) COLUMNS_160(F, JOIN, d) JOIN() F(d, OPERANDS_FROM_160)
#define COLUMNS_192(F, JOIN, d) COLUMNS_176(F, JOIN, d) JOIN() F(d, OPERANDS_FROM_176)
#define COLUMNS_208(F, JOIN, d) COLUMNS_192(F, JOIN, d) JOIN() F(d, OPERANDS_FROM_192)
#define COLUMNS_224(F, JOIN, d) COLUMNS_208(F, JOIN, d) JOIN() F(d, OPERANDS_FROM_208)
#define COLUMNS_240(F, JOIN, d) COLUMNS_224(F, JOIN, d) JOIN() F(d, OPERANDS_FROM_224)
#define COLUMNS_256(F, JOIN, d) COLUMNS_240(F, JOIN, d) JOIN() F(d, OPERANDS_FROM_240)

#define APPLY(F, ...) F(__VA_ARGS__)
#define COMMA() ,
#define QUOTED_COMMA() ", "
#define NAME_8(a, b, c, d, e, f, g, h)                                                             \
    "%" #a ", %" #b ", %" #c ", %" #d ", %" #e ", %" #f ", %" #g ", %" #h
#define BIND_8(x, a, b, c, d, e, f, g, h)                                                          \
    "+f"(x[a]), "+f"(x[b]), "+f"(x[c]), "+f"(x[d]), "+f"(x[e]), "+f"(x[f]), "+f"(x[g]), "+f"(x[h])
#define NAME_GROUP(unused, ...) NAME_8(__VA_ARGS__)
#define BIND_GROUP(x, ...) BIND_8(x, __VA_ARGS__)

/* "{%0, %1, ...}", the matching constraints, and F applied to the eight numbers that follow. */
#define ACCUMULATOR_NAMES(n) "{" COLUMNS_##n(NAME_GROUP, QUOTED_COMMA, _) "}"
#define ACCUMULATOR_OPERANDS(n, d) COLUMNS_##n(BIND_GROUP, COMMA, d)
#define WITH_INPUT_NUMBERS(n, F) APPLY(F, OPERANDS_FROM_##n)

#endif
