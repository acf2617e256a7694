#include "cuda/host/kernels.h"

#include "cuda/abi/fp8.h"
#include "cuda/abi/functions.h"
#include "cuda/abi/short.h"

/* The build writes kernels.def from variants.cmake: an EMBED for each kernel, and a VARIANT_SM80 or
 * VARIANT_SM90 for each attention kernel. The assembler reads each image into cattn_image_<name>,
 * unless an earlier kernel has the same file. PTX needs the 0 at its end. */
#define EMBED(name, file)                                                                          \
    __asm__(".ifndef cattn_file_" file "\n.pushsection .rodata\n.balign 16\n"                      \
            "cattn_file_" file ": .incbin \"" IMAGE_FOLDER "/" file "\"\n.byte 0\n"                \
            ".popsection\n.endif\n.set cattn_image_" #name ", cattn_file_" file);                  \
    extern const char cattn_image_##name[] __attribute__((visibility("hidden")));
#define VARIANT_SM80(...)
#define VARIANT_SM90(...)
#include "kernels.def"
#undef EMBED
#undef VARIANT_SM80
#undef VARIANT_SM90

#define IMAGE(kernel) .name = #kernel, .image = cattn_image_##kernel
#define BOTH(index, name, ...)                                                                     \
    [index] = {IMAGE(name##_bf16), __VA_ARGS__}, [(index) + 1] = {IMAGE(name##_fp16), __VA_ARGS__}
#define EACH(index, name, ...)                                                                     \
    BOTH(index, name, __VA_ARGS__), [(index) + 2] = {IMAGE(name##_fp32), __VA_ARGS__}
#define DBIAS_IN(place, name, type)                                                                \
    [PROGRAMMED_DBIAS +                                                                            \
        (place)] = {IMAGE(sm80_dbias_##name##_programmed), .threads = SM80_DBIAS_THREADS,          \
                    .shared_bytes = SM80_DBIAS_BYTES,                                              \
                    .variant = {.features = MODIFIED | PROGRAMMED, .dtype = (type)}}
Kernel cattn_helper_kernels[HELPERS] = {
    [SCHEDULER] = {IMAGE(scheduler), .threads = SCHEDULER_THREADS},
    [FILL] = {IMAGE(fill), .threads = FILL_THREADS},
    [COPY] = {IMAGE(copy), .threads = COPY_THREADS},
    [SUMMARIZE] = {IMAGE(summarize), .threads = SUMMARIZE_THREADS},
    [APPEND] = {IMAGE(append), .threads = APPEND_THREADS},
    [MERGE] = {IMAGE(merge), .threads = MERGE_THREADS},
    [QUANTIZE] = {IMAGE(quantize), .threads = QUANTIZE_THREADS},
    [DSINKS] = {IMAGE(dsinks), .threads = DSINKS_THREADS},
    [ADD_SPLITS] = {IMAGE(add_splits), .threads = ADD_SPLITS_THREADS},
    [SCALE_DSCORES] = {IMAGE(dscore_scale), .threads = DSCORE_SCALE_THREADS},
    [CLASSIFY] = {IMAGE(classify), .threads = CLASSIFY_THREADS, .variant.features = HAS_MASK_MOD},
    [ADD_COPIES] = {IMAGE(add_copies), .threads = ADD_COPIES_THREADS},
    DBIAS_IN(0, bf16, CATTN_BF16),
    DBIAS_IN(1, fp16, CATTN_F16),
    DBIAS_IN(2, fp32, CATTN_F32),
    BOTH(DEQUANTIZE, dequantize, .threads = DEQUANTIZE_THREADS),
    EACH(COMBINE, combine, .threads = COMBINE_THREADS),
    EACH(PREPARE, prepare, .threads = PREPARE_THREADS),
    EACH(GATHER, gather, .threads = GATHER_THREADS),
    EACH(SM80_DBIAS, sm80_dbias, .family = SM80, .threads = SM80_DBIAS_THREADS,
         .shared_bytes = SM80_DBIAS_BYTES),
#if WITH_HOPPER
    BOTH(SM90_DBIAS, sm90_dbias, .family = SM90, .threads = SM90_DBIAS_THREADS,
         .shared_bytes = SM90_SHARED_BYTES),
#endif
};

const char *const cattn_routines = cattn_image_routines;

#define ROWS(part, queries, keys) (ROWS_ARE_KEYS(part) * (keys) + !ROWS_ARE_KEYS(part) * (queries))
#define BYTES(dtype) ((dtype) == CATTN_F32 ? 4 : 2)

#define EMBED(name, file)
#define VARIANT_SM90(name, part, features, dtype, dim, value_dim, queries, keys, ...)              \
    {IMAGE(name),                                                                                  \
     .family = SM90,                                                                               \
     .threads = (part) == DECODE                                                                   \
                    ? SM90_DECODE_THREADS                                                          \
                    : SM90_WARPGROUPS(features, ROWS(part, queries, keys)) * GROUP_THREADS,        \
     .shared_bytes = SM90_SHARED_BYTES,                                                            \
     .blocks = 1,                                                                                  \
     .variant = {part, features, dtype, dim, value_dim, queries, keys, __VA_ARGS__}},
#define VARIANT_SM80(name, part, features, dtype, dim, value_dim, queries, keys, block_cost,       \
                     tile_cost, strips, partners, held, stages, most_blocks)                       \
    {IMAGE(name),                                                                                  \
     .family = (part) == DECODE || IS_FOR_SHORT(part) ? EITHER : SM80,                             \
     .threads = ROWS(part, queries, keys) / (16 * (strips)) * (partners)*32,                       \
     .shared_bytes = (part) == DECODE                                                              \
                         ? DECODE_SHARED_BYTES(BYTES(dtype), dim, keys, partners, stages)          \
                     : IS_FOR_SHORT(part)                                                          \
                         ? SHORT_SHARED_BYTES(part, dim)                                           \
                         : SM80_SHARED_BYTES(part, BYTES(dtype), dim, ROWS(part, queries, keys),   \
                                             ROWS(part, keys, queries), partners, held, stages),   \
     .blocks = (most_blocks),                                                                      \
     .variant = {part, features, dtype, dim, value_dim, queries, keys, block_cost, tile_cost}},
Kernel cattn_attention_kernels[] = {
#include "kernels.def"
};
const int cattn_programmed_kernel_count = PROGRAMMED_VARIANTS;
const int cattn_attention_kernel_count =
    sizeof cattn_attention_kernels / sizeof(Kernel) - PROGRAMMED_VARIANTS;
