# A project of its own: a real ggml from CATTN_GGML, the back end for it, and compare.c. It takes
# cattn itself from the finished build in CATTN_BUILD.
cmake_minimum_required(VERSION 3.22)
project(cattn_ggml_tests C CXX)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Unoptimised and without vector instructions, ggml compiles in seconds.
set(CMAKE_BUILD_TYPE None CACHE STRING "" FORCE)
foreach(option NATIVE SSE42 AVX AVX2 BMI2 F16C FMA CPU_REPACK)
  set(GGML_${option} OFF CACHE BOOL "")
endforeach()
add_subdirectory(${CATTN_GGML} engine EXCLUDE_FROM_ALL)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
add_compile_options(-O2 -Wall -Wextra -Wpedantic -Werror)
add_library(cattn::cattn_static STATIC IMPORTED)
set_target_properties(cattn::cattn_static PROPERTIES
  IMPORTED_LOCATION ${CATTN_BUILD}/libcattn.a
  INTERFACE_INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/../../include
  INTERFACE_LINK_LIBRARIES m)
add_subdirectory(../../integrations/ggml backend)

add_executable(compare compare.c)
target_link_libraries(compare PRIVATE ggml m)
file(STRINGS ${CATTN_GGML}/include/ggml.h has_rows REGEX ggml_flash_attn_ext_rows)
file(STRINGS ${CATTN_GGML}/include/ggml.h has_sparse_masks REGEX ggml_flash_attn_ext_set_n_kv_max)
target_compile_definitions(compare PRIVATE
  HAS_ROWS=$<BOOL:${has_rows}> HAS_SPARSE_MASKS=$<BOOL:${has_sparse_masks}>)
