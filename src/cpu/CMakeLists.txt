target_sources(cattn_objects PRIVATE
  append.c backend.c backward.c bias_sums.c captured_sums.c decode.c dequantize.c dsinks.c
  evaluator.c forward.c functions.c intervals.c jvp.c key_sums.c levels.c mask_summary.c merge.c
  modifiers.c overflow.c partition.c pool.c quantize.c results.c schedule.c scratch.c split_kv.c
  summarize.c system.c tiles.c tokens.c weights.c kernels/portable.c)

# Only these files get instruction-set flags, so the rest of the library runs on any processor.
function(cattn_add_cpu_level source)
  target_sources(cattn_objects PRIVATE ${source})
  set_source_files_properties(${source} TARGET_DIRECTORY cattn_objects
    PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

include(CheckSymbolExists)
check_symbol_exists(__x86_64__ stddef.h CATTN_X86_64)
if(CATTN_X86_64)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  cattn_add_cpu_level(kernels/avx2.c ${avx2})
  cattn_add_cpu_level(kernels/avx2_backward.c ${avx2})
  cattn_add_cpu_level(kernels/avx512.c ${avx512})
  cattn_add_cpu_level(kernels/avx512_bf16.c ${avx512} -mavx512bf16)
  cattn_add_cpu_level(kernels/amx.c ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
endif()

check_symbol_exists(__aarch64__ stddef.h CATTN_AARCH64)
if(CATTN_AARCH64)
  cattn_add_cpu_level(kernels/neon.c)
  if(CMAKE_C_COMPILER_ID MATCHES Clang) # zig's clang reads -march in a way of its own
    cattn_add_cpu_level(kernels/neon_bf16.c -Xclang -target-feature -Xclang +bf16)
  else()
    cattn_add_cpu_level(kernels/neon_bf16.c -march=armv8.2-a+bf16)
  endif()
endif()
