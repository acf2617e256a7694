# Each kernel variant is compiled to a compressed fat binary, which host/kernels.c embeds. Nothing
# links against CUDA: the toolkit gives only nvcc and cuda.h.
if(CATTN_CUDA)
  find_program(CATTN_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
endif()
set(nvcc_version 0)
if(CATTN_CUDA AND CATTN_NVCC)
  execute_process(COMMAND ${CATTN_NVCC} --version OUTPUT_VARIABLE banner)
  string(REGEX REPLACE ".*release ([0-9.]+).*" "\\1" nvcc_version "${banner}")
endif()
if(NOT nvcc_version VERSION_GREATER_EQUAL 13.0)
  if(CATTN_CUDA AND NOT CATTN_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "CATTN_CUDA is on, but nvcc from CUDA 13.0 or later was not found")
  elseif(CATTN_CUDA)
    message(STATUS "cattn: building without CUDA, since nvcc from CUDA 13.0 or later was not found")
  endif()
  target_sources(cattn_objects PRIVATE host/absent.c)
  return()
endif()

file(REAL_PATH ${CATTN_NVCC} nvcc_path)
cmake_path(GET nvcc_path PARENT_PATH nvcc_folder)
find_path(CATTN_CUDA_INCLUDE cuda.h HINTS ${nvcc_folder}/../include REQUIRED)

set(CATTN_CUDA_ARCHITECTURES 80 90 120 CACHE STRING
    "Compute capabilities that get machine code. Any other from 80 on runs PTX that its driver compiles")

option(CATTN_RACECHECK "Slower kernels that compute-sanitizer's racecheck can follow" OFF)
if(CATTN_RACECHECK)
  set(for_racecheck -DFOR_RACECHECK=1 -lineinfo)
endif()

# Every GPU runs the portable family from the same PTX. Only Hopper's own family, and the brief
# kernels that overlap their neighbours there, need more.
set(for_hopper -gencode=arch=compute_90a,code=sm_90a)
set(for_portable -gencode=arch=compute_80,code=compute_80)
set(for_helpers ${for_portable})
set(with_hopper 0)
foreach(architecture IN LISTS CATTN_CUDA_ARCHITECTURES)
  if(NOT architecture MATCHES "^[0-9]+$" OR architecture LESS 80)
    message(FATAL_ERROR "CATTN_CUDA_ARCHITECTURES has ${architecture}; each must be a number from 80 on")
  endif()
  set(cubin -gencode=arch=compute_80,code=sm_${architecture})
  list(APPEND for_portable ${cubin})
  if(architecture EQUAL 90)
    set(cubin ${for_hopper})
    set(with_hopper 1)
  endif()
  list(APPEND for_helpers ${cubin})
endforeach()

function(find_targets name)
  if(name MATCHES "^sm90")
    set(targets ${for_hopper} PARENT_SCOPE)
  elseif(name MATCHES "^sm80" AND NOT name MATCHES "decode|short")
    set(targets ${for_portable} PARENT_SCOPE)
  else()
    set(targets ${for_helpers} PARENT_SCOPE)
  endif()
endfunction()

# The remaining arguments are nvcc's. With a `dtype`, the source is PTX that lacks one.
function(run_nvcc output source dtype)
  cmake_path(GET output FILENAME file)
  set(flags -Xfatbin=-compress-all -O3 -Xptxas=-v ${for_racecheck} ${ARGN})
  if(NOT dtype)
    # Every kernel parses CUDA's headers again, and those are shorter in C++14.
    list(APPEND flags -std=c++14 -I${PROJECT_SOURCE_DIR}/src -Xcompiler=-MMD,-MF,${output}.d,-MT,${output})
    set(headers DEPFILE ${output}.d)
  endif()
  set(script ${PROJECT_SOURCE_DIR}/cmake/compile_kernel.cmake)
  add_custom_command(OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DNVCC=${CATTN_NVCC} "-DFLAGS=${flags}" -DSTRICT=${CATTN_STRICT}
            -DSOURCE=${source} -DDTYPE=${dtype} -DIMAGE=${output} -P ${script}
    DEPENDS ${source} ${script} ${headers}
    COMMENT "Building CUDA kernel ${file}"
    VERBATIM)
endfunction()

# The remaining arguments are the kernel's source and settings, for tests/emulator.
function(embed name file)
  set_property(DIRECTORY APPEND PROPERTY images ${CMAKE_CURRENT_BINARY_DIR}/${file})
  set_property(DIRECTORY APPEND_STRING PROPERTY table "EMBED(${name}, \"${file}\")\n")
  string(JOIN " " recipe ${name} ${ARGN})
  set_property(GLOBAL APPEND PROPERTY cattn_kernels "${recipe}")
endfunction()

# A kernel for each of the `dtypes`, which stand for DTYPE in its `pattern` of a name. The remaining
# arguments are its -D settings. Two thirds of a kernel's time go into making its PTX, so bf16 and
# fp16 share that, unless Hopper needs PTX of its own.
function(add_kernels pattern source dtypes)
  if(pattern MATCHES "^sm90" AND NOT with_hopper)
    return()
  endif()
  find_targets(${pattern})
  set(path ${CMAKE_CURRENT_SOURCE_DIR}/kernels/${source})
  set(ptx "")
  if(dtypes STREQUAL "bf16;fp16" AND pattern MATCHES "^sm90|^sm80" AND NOT pattern MATCHES "^sm80_(decode|short)")
    string(REPLACE _DTYPE "" ptx ${pattern}.ptx)
    string(PREPEND ptx ${CMAKE_CURRENT_BINARY_DIR}/)
    list(GET targets 0 first_target)
    # nvcc would have ptxas check PTX that is not valid yet, unless that is asked something else.
    run_nvcc(${ptx} ${path} "" -ptx -Xptxas=--version ${first_target} ${ARGN})
  endif()

  foreach(dtype IN LISTS dtypes)
    string(REPLACE DTYPE ${dtype} name ${pattern})
    string(REPLACE fp f ptx_dtype ${dtype})
    set(settings -DKERNEL=${name} ${ARGN})
    if(pattern MATCHES DTYPE)
      list(APPEND settings -DDTYPE=${ptx_dtype})
    endif()
    set(image ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
    if(ptx)
      run_nvcc(${image} ${ptx} ${ptx_dtype} -fatbin ${targets})
    else()
      run_nvcc(${image} ${path} "" -fatbin ${targets} ${settings})
    endif()
    embed(${name} ${name}.fatbin ${source} ${targets} ${settings})
  endforeach()
endfunction()

# Likewise for kernels that stay PTX, until the host has spliced a user's functions into them. The
# `dtypes` are fp32, both of the others, or any.
function(add_programmed_kernels pattern source dtypes)
  if(pattern MATCHES "^sm90" AND NOT with_hopper)
    return()
  elseif(pattern MATCHES "^sm90")
    set(target ${for_hopper})
  else()
    list(GET for_portable 0 target)
  endif()
  list(GET dtypes 0 first)
  string(REPLACE DTYPE ${first} file ${pattern}.ptx)
  set(settings ${ARGN})
  if(first STREQUAL fp32)
    list(APPEND settings -DDTYPE=f32)
  endif()
  run_nvcc(${CMAKE_CURRENT_BINARY_DIR}/${file} ${CMAKE_CURRENT_SOURCE_DIR}/kernels/${source} ""
           -ptx -Xptxas=--version ${target} ${settings})
  foreach(dtype IN LISTS dtypes)
    string(REPLACE DTYPE ${dtype} name ${pattern})
    string(REPLACE fp f ptx_dtype ${dtype})
    string(REPLACE any bf16 ptx_dtype ${ptx_dtype})
    embed(${name} ${file} ${source} ${target} -DKERNEL=${name} ${ARGN} -DDTYPE=${ptx_dtype})
  endforeach()
endfunction()

# A line of variants.cmake, for each of the dtypes.
function(add_variants family dtypes part)
  cmake_parse_arguments(PARSE_ARGV 3 the "" SOURCE "DIMS;TILE;COSTS;WARPS;WITH")
  if(family STREQUAL sm90 AND NOT with_hopper)
    return()
  endif()
  if(NOT the_SOURCE)
    string(REGEX MATCH "^[a-z]+" the_SOURCE ${part})
  endif()
  set(source ${family}/${the_SOURCE}.cu)
  if(part MATCHES "^short_(.*)")
    set(source short/${CMAKE_MATCH_1}.cu)
  endif()
  list(JOIN the_DIMS _v dims)
  list(JOIN the_TILE _k tile)
  string(JOIN _ shape d${dims} q${tile} ${the_WITH})
  string(JOIN + features plain ${the_WITH})
  if(part MATCHES "^forward|weigh" AND NOT "packed" IN_LIST the_WITH AND (the_WITH OR family STREQUAL sm80))
    string(APPEND features +packed)
  endif()
  if(part MATCHES "forward|decode" AND the_WITH MATCHES "modified|biased")
    string(APPEND features +maxima)
  endif()
  string(TOUPPER "${part};${features};${family}" upper)
  list(POP_FRONT upper PART FEATURES FAMILY)

  set(sides TILE_ROWS TILE_COLUMNS)
  if(NOT part MATCHES "forward|decode|short|jvp|weigh|dq$")
    list(REVERSE sides)
  endif()
  set(names QK_DIM VALUE_DIM ${sides} STRIPS PARTNERS HELD STAGES BLOCKS)
  set(values ${the_DIMS} ${the_TILE} ${the_WARPS})
  set(settings -DPART=${PART} -DFEATURES=${FEATURES})
  foreach(name value IN ZIP_LISTS names values)
    if(DEFINED value)
      list(APPEND settings -D${name}=${value})
    endif()
  endforeach()

  if(NOT the_COSTS)
    set(the_COSTS 0 0)
  endif()
  string(JOIN ", " numbers ${the_DIMS} ${the_TILE} ${the_COSTS} ${the_WARPS})
  if("programmed" IN_LIST the_WITH)
    add_programmed_kernels(${family}_${part}_DTYPE_${shape} ${source} "${dtypes}" ${settings})
    set_property(DIRECTORY APPEND PROPERTY programmed ${dtypes})
  else()
    add_kernels(${family}_${part}_DTYPE_${shape} ${source} "${dtypes}" ${settings})
  endif()
  foreach(dtype IN LISTS dtypes)
    set(name ${family}_${part}_${dtype}_${shape})
    string(REPLACE fp f ptx_dtype ${dtype})
    string(TOUPPER CATTN_${ptx_dtype} DTYPE)
    set_property(DIRECTORY APPEND_STRING PROPERTY table
      "VARIANT_${FAMILY}(${name}, ${PART}, (${FEATURES}), ${DTYPE}, ${numbers})\n")
  endforeach()
endfunction()

function(sm90)
  add_variants(sm90 "bf16;fp16" ${ARGV})
endfunction()
function(sm80)
  add_variants(sm80 "bf16;fp16" ${ARGV})
endfunction()
function(sm80_fp32)
  add_variants(sm80 fp32 ${ARGV})
endfunction()
include(variants.cmake)

foreach(helper scheduler fill copy summarize append merge quantize dsinks add_splits dscore_scale
        add_copies)
  add_kernels(${helper} helpers/${helper}.cu any)
endforeach()
foreach(helper prepare gather combine)
  add_kernels(${helper}_DTYPE helpers/${helper}.cu "bf16;fp16;fp32")
endforeach()
add_kernels(dequantize_DTYPE helpers/dequantize.cu "bf16;fp16")
add_kernels(sm80_dbias_DTYPE sm80/dbias.cu "bf16;fp16;fp32")
add_kernels(sm90_dbias_DTYPE sm90/dbias.cu "bf16;fp16")
foreach(dtypes "bf16;fp16" fp32)
  add_programmed_kernels(sm80_dbias_DTYPE_programmed sm80/dbias.cu "${dtypes}"
                         -DFEATURES=MODIFIED+PROGRAMMED)
endforeach()
add_programmed_kernels(classify helpers/classify.cu any)
add_programmed_kernels(routines score/routines.cu any)

get_property(programmed DIRECTORY PROPERTY programmed)
list(LENGTH programmed programmed)
get_property(table DIRECTORY PROPERTY table)
file(CONFIGURE OUTPUT kernels.def CONTENT "${table}")
get_property(images DIRECTORY PROPERTY images)

add_library(cattn_cuda OBJECT
  host/attention.c host/backend.c host/cache.c host/choose.c host/decode.c host/driver.c host/enqueue.c
  host/estimate.c host/features.c host/fill.c host/fp8.c host/forced.c host/job.c host/kernels.c host/launch.c host/merge.c
  host/modifier_gradients.c host/modifiers.c host/row_stats.c host/short.c host/split_kv.c
  host/staging.c host/tensor_map.c host/validate.c host/workspace_bound.c
  host/expansion.c host/functions.c host/instructions.c host/markers.c host/splice.c host/spliced.c
  host/text.c
  ${images})
target_include_directories(cattn_cuda PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src
  ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(cattn_cuda SYSTEM PRIVATE ${CATTN_CUDA_INCLUDE})
target_compile_definitions(cattn_cuda PRIVATE WITH_HOPPER=${with_hopper} PROGRAMMED_VARIANTS=${programmed})
set_source_files_properties(host/kernels.c PROPERTIES
  OBJECT_DEPENDS "${images}" COMPILE_DEFINITIONS IMAGE_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
target_sources(cattn PRIVATE $<TARGET_OBJECTS:cattn_cuda>)
target_sources(cattn_static PRIVATE $<TARGET_OBJECTS:cattn_cuda>)
