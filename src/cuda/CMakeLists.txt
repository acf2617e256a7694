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

# Every GPU runs the portable family from the same PTX. Only Hopper's own family, and the short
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

function(add_kernel name source)
  if(name MATCHES "^sm90" AND NOT with_hopper)
    return()
  elseif(name MATCHES "^sm90")
    set(targets ${for_hopper})
  elseif(name MATCHES "^sm80" AND NOT name MATCHES decode)
    set(targets ${for_portable})
  else()
    set(targets ${for_helpers})
  endif()
  set(image ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
  set(flags -fatbin -compress-mode=size -Xfatbin=-compress-all -O3 -Xptxas=-v ${targets}
      -I${PROJECT_SOURCE_DIR}/src -DKERNEL=${name} ${ARGN} ${for_racecheck} -MD -MF ${image}.d)
  set(script ${PROJECT_SOURCE_DIR}/cmake/compile_kernel.cmake)
  add_custom_command(OUTPUT ${image}
    COMMAND ${CMAKE_COMMAND} -DNVCC=${CATTN_NVCC} "-DFLAGS=${flags}" -DSTRICT=${CATTN_STRICT}
            -DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/kernels/${source} -DIMAGE=${image} -P ${script}
    DEPENDS kernels/${source} ${script}
    DEPFILE ${image}.d
    COMMENT "Building CUDA kernel ${name}"
    VERBATIM)
  set_property(DIRECTORY APPEND PROPERTY images ${image})
  string(JOIN " " recipe ${name} ${source} ${targets} -DKERNEL=${name} ${ARGN})
  set_property(GLOBAL APPEND PROPERTY cattn_kernels "${recipe}") # for tests/emulator
endfunction()

# A line of abi/variants.def.
function(add_variant family dtype line)
  string(REGEX REPLACE "^.*\\(" "" line "${line}")
  string(REGEX MATCHALL "[a-z_0-9]+" fields "${line}")
  list(POP_FRONT fields part features dim value_dim queries keys block_cost tile_cost)
  string(REGEX MATCH "^[a-z]+" pass ${part})
  if(family STREQUAL sm90 AND part STREQUAL backward_dkv AND keys EQUAL 64)
    set(pass paired)
  endif()
  string(TOUPPER ${part} PART)
  string(TOUPPER ${features} FEATURES)
  string(REPLACE _plain "" suffix _${features})
  string(REPLACE fp f ptx_dtype ${dtype})
  if(part MATCHES "forward|decode|dq$")
    set(tile -DTILE_ROWS=${queries} -DTILE_COLUMNS=${keys})
  else()
    set(tile -DTILE_ROWS=${keys} -DTILE_COLUMNS=${queries})
  endif()
  if(family STREQUAL sm80)
    foreach(setting STRIPS PARTNERS HELD STAGES BLOCKS)
      list(POP_FRONT fields value)
      list(APPEND tile -D${setting}=${value})
    endforeach()
  endif()
  add_kernel(${family}_${part}_${dtype}_d${dim}_v${value_dim}_q${queries}_k${keys}${suffix}
    ${family}/${pass}.cu -DPART=${PART} -DFEATURES=${FEATURES} -DDTYPE=${ptx_dtype}
    -DQK_DIM=${dim} -DVALUE_DIM=${value_dim} ${tile})
endfunction()

add_kernel(planner planner.cu)
add_kernel(fill fill.cu)
add_kernel(copy copy.cu)
add_kernel(summarize summarize.cu)
add_kernel(append append.cu)
add_kernel(merge merge.cu)
add_kernel(quantize quantize.cu)
add_kernel(widen_bf16 widen.cu -DDTYPE=bf16)
add_kernel(widen_fp16 widen.cu -DDTYPE=f16)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS abi/variants.def)
foreach(dtype bf16 fp16 fp32)
  string(REPLACE fp f ptx_dtype ${dtype})
  foreach(helper prepare gather dsinks add_splits join)
    add_kernel(${helper}_${dtype} ${helper}.cu -DDTYPE=${ptx_dtype})
  endforeach()
  if(dtype STREQUAL fp32)
    set(lists SM80_FP32)
  else()
    set(lists SM80 SM90)
  endif()
  foreach(list IN LISTS lists)
    string(REGEX REPLACE "SM(..).*" "sm\\1" family ${list})
    add_kernel(${family}_dbias_${dtype} ${family}/dbias.cu -DDTYPE=${ptx_dtype})
    file(STRINGS abi/variants.def lines REGEX "^${list}\\(")
    foreach(line IN LISTS lines)
      add_variant(${family} ${dtype} "${line}")
    endforeach()
  endforeach()
endforeach()
get_property(images DIRECTORY PROPERTY images)

add_library(cattn_cuda OBJECT
  host/backend.c host/cache.c host/choose.c host/decode.c host/driver.c host/enqueue.c host/fill.c host/fp8.c
  host/forced.c host/job.c host/kernels.c host/launch.c host/merge.c host/modifier_gradients.c
  host/modifiers.c host/parts.c host/tensor_map.c host/validate.c ${images})
target_include_directories(cattn_cuda PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(cattn_cuda SYSTEM PRIVATE ${CATTN_CUDA_INCLUDE})
target_compile_definitions(cattn_cuda PRIVATE WITH_HOPPER=${with_hopper})
set_source_files_properties(host/kernels.c PROPERTIES
  OBJECT_DEPENDS "${images}" COMPILE_DEFINITIONS IMAGE_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
target_sources(cattn PRIVATE $<TARGET_OBJECTS:cattn_cuda>)
target_sources(cattn_static PRIVATE $<TARGET_OBJECTS:cattn_cuda>)
