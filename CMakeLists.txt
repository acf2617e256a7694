cmake_minimum_required(VERSION 3.22)

file(STRINGS include/cattn.h version_lines REGEX "^#define CATTN_VERSION_")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts . version)
project(cattn VERSION ${version} LANGUAGES C)

set(CATTN_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (if nvcc is found)")
option(CATTN_STRICT "Fail on compiler warnings and on spills in CUDA kernels" OFF)
option(CATTN_PYTHON "Build the Python package, importable from <build>/python" OFF)
option(CATTN_TESTS "Build the C tests, which need cmocka" OFF)
set(CATTN_GGML "" CACHE PATH "Build libggml-cattn.so for the ggml in this source folder")
set(CATTN_SANITIZE "" CACHE STRING "Sanitizers for the host code, as -fsanitize takes them")

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
else()
  set(SKBUILD OFF) # any wheel that is being built is the enclosing project's
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND NOT CMAKE_C_FLAGS MATCHES "-O")
    message(WARNING "cattn's CPU kernels will be very slow, since CMAKE_BUILD_TYPE is not set")
  endif()
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wpedantic $<$<BOOL:${CATTN_STRICT}>:-Werror>)
if(CATTN_SANITIZE)
  add_compile_options(-fsanitize=${CATTN_SANITIZE} -fno-sanitize-recover=all -g1)
  add_compile_definitions(CATTN_SANITIZED)
  add_link_options(-fsanitize=${CATTN_SANITIZE})
endif()

include(GNUInstallDirs)
find_package(Threads REQUIRED)

# The code is compiled once. Each back end's folder adds its sources to cattn_objects, and any
# object libraries of its own to both libraries.
add_library(cattn_objects OBJECT
  src/api/append.c src/api/attention.c src/api/batch.c src/api/cache.c src/api/captured.c
  src/api/check.c src/api/functions.c src/api/indices.c src/api/library.c src/api/memory.c
  src/api/merge.c src/api/modifiers.c src/api/overlap.c src/api/quantize.c src/api/scales.c
  src/api/sized.c src/api/summarize.c src/api/tangents.c src/api/views.c src/api/weights.c
  src/api/where.c
  src/base/arguments.c src/base/contents.c src/base/derivative.c src/base/dtype.c src/base/error.c
  src/base/lower.c src/base/nodes.c src/base/problem.c src/base/quant_blocks.c src/base/summary.c
  src/base/tensor.c
  src/ref/append.c src/ref/backend.c src/ref/functions.c src/ref/merge.c src/ref/quantize.c
  src/ref/reference.c)
target_include_directories(cattn_objects PRIVATE include src)

add_library(cattn SHARED $<TARGET_OBJECTS:cattn_objects>)
add_library(cattn_static STATIC $<TARGET_OBJECTS:cattn_objects>)
# The interface only grows, so the soname never changes, whatever the version.
set_target_properties(cattn PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
foreach(library cattn cattn_static)
  add_library(cattn::${library} ALIAS ${library})
  set_target_properties(${library} PROPERTIES OUTPUT_NAME cattn)
  target_include_directories(${library} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${library} PRIVATE Threads::Threads m ${CMAKE_DL_LIBS})
endforeach()

add_subdirectory(src/cpu)
add_subdirectory(src/cuda)
add_subdirectory(cli)

if(SKBUILD OR CATTN_PYTHON)
  add_subdirectory(python)
endif()
if(CATTN_GGML)
  add_subdirectory(integrations/ggml)
endif()
if(NOT SKBUILD) # a wheel holds the Python package and nothing else
  include(cmake/Install.cmake)
endif()
if(CATTN_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
  if(TARGET cattn_cuda)
    add_subdirectory(tests/c/cuda)
  endif()
  add_subdirectory(tests/cli)
  if(TARGET cattn_cuda AND TARGET cattn_extension)
    add_subdirectory(tests/emulator)
  endif()
  add_subdirectory(tests/fuzz)
endif()
