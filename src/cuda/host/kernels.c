#include "cuda/host/kernels.h"

#include "cuda/abi/fp8.h"

/* The assembler reads IMAGE_FOLDER/name.fatbin, which the build made, into cattn_image_name. */
#define EMBED_AS_IS(name)                                                                          \
    __asm__(".pushsection .rodata\n.balign 16\n"                                                   \
            "cattn_image_" #name ": .incbin \"" IMAGE_FOLDER "/" #name ".fatbin\"\n.popsection");  \
    extern const char cattn_image_##name[] __attribute__((visibility("hidden")));
#define EMBED(name) EMBED_AS_IS(name)
#define IMAGE_AS_IS(kernel) .name = #kernel, .image = cattn_image_##kernel
#define IMAGE(kernel) IMAGE_AS_IS(kernel)
#define PLAIN_NAME(family, part, dtype, dim, value_dim, queries, keys, ...)                        \
    family##_##part##_##dtype##_d##dim##_v##value_dim##_q##queries##_k##keys
#define JOIN_AS_IS(a, b) a##b
#define JOIN(a, b) JOIN_AS_IS(a, b)
#define NAME_plain(...) PLAIN_NAME(__VA_ARGS__)
#define NAME_masked(...) JOIN(PLAIN_NAME(__VA_ARGS__), _masked)
#define NAME_modified(...) JOIN(PLAIN_NAME(__VA_ARGS__), _modified)
#define NAME_paged(...) JOIN(PLAIN_NAME(__VA_ARGS__), _paged)
#define NAME_fp8(...) JOIN(PLAIN_NAME(__VA_ARGS__), _fp8)
#define NAME_fp8_paged(...) JOIN(PLAIN_NAME(__VA_ARGS__), _fp8_paged)
#define NAME_biased(...) JOIN(PLAIN_NAME(__VA_ARGS__), _biased)
#define NAME(family, dtype, part, features, ...) NAME_##features(family, part, dtype, __VA_ARGS__)

#if WITH_HOPPER
#define IF_HOPPER(...) __VA_ARGS__
#else
#define IF_HOPPER(...)
#endif

/* Each line of abi/variants.def becomes a VARIANT for each of its dtypes. */
#define SM90(...) IF_HOPPER(VARIANT(sm90, bf16, __VA_ARGS__) VARIANT(sm90, fp16, __VA_ARGS__))
#define SM80(...) VARIANT(sm80, bf16, __VA_ARGS__) VARIANT(sm80, fp16, __VA_ARGS__)
#define SM80_FP32(...) VARIANT(sm80, fp32, __VA_ARGS__)

#define EMBED_EACH(name) EMBED(name##_bf16) EMBED(name##_fp16) EMBED(name##_fp32)
EMBED(planner)
EMBED(fill)
EMBED(copy)
EMBED(summarize)
EMBED(append)
EMBED(merge)
EMBED(quantize)
EMBED(widen_bf16)
EMBED(widen_fp16)
EMBED_EACH(join)
EMBED_EACH(prepare)
EMBED_EACH(gather)
EMBED_EACH(dsinks)
EMBED_EACH(add_splits)
EMBED_EACH(sm80_dbias)
IF_HOPPER(EMBED(sm90_dbias_bf16) EMBED(sm90_dbias_fp16))
#define VARIANT(...) EMBED(NAME(__VA_ARGS__))
#include "cuda/abi/variants.def"
#undef VARIANT

#define BOTH(index, name, ...)                                                                     \
    [index] = {IMAGE(name##_bf16), __VA_ARGS__}, [(index) + 1] = {IMAGE(name##_fp16), __VA_ARGS__}
#define EACH(index, name, ...)                                                                     \
    BOTH(index, name, __VA_ARGS__), [(index) + 2] = {IMAGE(name##_fp32), __VA_ARGS__}
Kernel cattn_helper_kernels[HELPERS] = {
    [PLANNER] = {IMAGE(planner), .threads = PLANNER_THREADS},
    [FILL] = {IMAGE(fill), .threads = FILL_THREADS},
    [COPY] = {IMAGE(copy), .threads = COPY_THREADS},
    [SUMMARIZE] = {IMAGE(summarize), .threads = SUMMARIZE_THREADS},
    [APPEND] = {IMAGE(append), .threads = APPEND_THREADS},
    [MERGE] = {IMAGE(merge), .threads = MERGE_THREADS},
    [QUANTIZE] = {IMAGE(quantize), .threads = QUANTIZE_THREADS},
    BOTH(WIDEN, widen, .threads = WIDEN_THREADS),
    EACH(JOIN_PARTIALS, join, .threads = JOIN_THREADS),
    EACH(PREPARE, prepare, .threads = PREPARE_THREADS),
    EACH(GATHER, gather, .threads = GATHER_THREADS),
    EACH(DSINKS, dsinks, .threads = DSINKS_THREADS),
    EACH(ADD_SPLITS, add_splits, .threads = ADD_SPLITS_THREADS),
    EACH(SM80_DBIAS, sm80_dbias, .family = SM80, .threads = SM80_DBIAS_THREADS,
         .shared_bytes = SM80_DBIAS_BYTES),
    IF_HOPPER(BOTH(SM90_DBIAS, sm90_dbias, .family = SM90, .threads = SM90_DBIAS_THREADS,
                   .shared_bytes = SM90_SHARED_BYTES))};

#define FEATURES_plain PLAIN
#define FEATURES_masked MASKED
#define FEATURES_modified MODIFIED
#define FEATURES_biased BIASED
#define FEATURES_paged PAGED
#define FEATURES_fp8 FP8
#define FEATURES_fp8_paged FP8_PAGED
#define PART_decode DECODE
#define PART_forward FORWARD
#define PART_backward_dq BACKWARD_DQ
#define PART_backward_dkv BACKWARD_DKV
#define PART_backward_dk BACKWARD_DK
#define PART_backward_dv BACKWARD_DV
#define PART_backward_dqkv BACKWARD_DQKV
#define DTYPE_bf16 CATTN_BF16
#define DTYPE_fp16 CATTN_F16
#define DTYPE_fp32 CATTN_F32
#define ROWS(part, queries, keys) (ROWS_ARE_KEYS(part) * (keys) + !ROWS_ARE_KEYS(part) * (queries))

#define LAUNCH_sm90(part, features, dtype, dim, value_dim, queries, keys, ...)                     \
    .family = SM90,                                                                                \
    .threads = (part) == DECODE                                                                    \
                   ? SM90_DECODE_THREADS                                                           \
                   : SM90_WARPGROUPS(features, ROWS(part, queries, keys)) * GROUP_THREADS,         \
    .shared_bytes = SM90_SHARED_BYTES, .blocks = 1
#define BYTES(dtype) ((dtype) == CATTN_F32 ? 4 : 2)
#define LAUNCH_sm80(part, features, dtype, dim, value_dim, queries, keys, block_cost, tile_cost,   \
                    strips, partners, held, stages, most_blocks)                                   \
    .family = (part) == DECODE ? EITHER : SM80,                                                    \
    .threads = ROWS(part, queries, keys) / (16 * (strips)) * (partners)*32,                        \
    .shared_bytes = (part) == DECODE                                                               \
                        ? DECODE_SHARED_BYTES(BYTES(dtype), dim, keys, partners, stages)           \
                        : SM80_SHARED_BYTES(part, BYTES(dtype), dim, ROWS(part, queries, keys),    \
                                            ROWS(part, keys, queries), partners, held, stages),    \
    .blocks = (most_blocks)
#define FEATURES_sm90(part, features) ((part) == DECODE ? (features) | PAGED : (features))
#define FEATURES_sm80(part, features)                                                              \
    ((part) <= FORWARD && (features) == MODIFIED ? CACHED : (features))
#define FIRST_SIX(a, b, c, d, e, f, ...) a, b, c, d, e, f
#define VARIANT(family, dtype, part, features, ...)                                                \
    {IMAGE(NAME(family, dtype, part, features, __VA_ARGS__)),                                      \
     LAUNCH_##family(PART_##part, FEATURES_##features, DTYPE_##dtype, __VA_ARGS__),                \
     .variant = {PART_##part, FEATURES_##family(PART_##part, FEATURES_##features), DTYPE_##dtype,  \
                 FIRST_SIX(__VA_ARGS__, 0)}},
Kernel cattn_attention_kernels[] = {
#include "cuda/abi/variants.def"
};
const int cattn_attention_kernel_count = sizeof cattn_attention_kernels / sizeof(Kernel);
