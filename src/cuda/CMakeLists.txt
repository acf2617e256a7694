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

set(images)
function(add_kernel name source)
  set(image ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
  set(flags -fatbin -compress-mode=size -Xfatbin=-compress-all -O3 -Xptxas=-v
      -gencode=arch=compute_90a,code=sm_90a -I${PROJECT_SOURCE_DIR}/src -DKERNEL=${name} ${ARGN}
      -MD -MF ${image}.d)
  set(script ${PROJECT_SOURCE_DIR}/cmake/compile_kernel.cmake)
  add_custom_command(OUTPUT ${image}
    COMMAND ${CMAKE_COMMAND} -DNVCC=${CATTN_NVCC} "-DFLAGS=${flags}" -DSTRICT=${CATTN_STRICT}
            -DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/kernels/${source} -DIMAGE=${image} -P ${script}
    DEPENDS kernels/${source} ${script}
    DEPFILE ${image}.d
    COMMENT "Building CUDA kernel ${name}"
    VERBATIM)
  set(images ${images} ${image} PARENT_SCOPE)
endfunction()

add_kernel(planner planner.cu)
add_kernel(copy copy.cu)
add_kernel(summarize summarize.cu)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS abi/variants.def)
file(STRINGS abi/variants.def variants REGEX "^VARIANT")
foreach(dtype bf16 fp16)
  string(REPLACE fp f ptx_dtype ${dtype})
  add_kernel(prepare_${dtype} prepare.cu -DDTYPE=${ptx_dtype})
  add_kernel(gather_${dtype} gather.cu -DDTYPE=${ptx_dtype})
  add_kernel(dsinks_${dtype} dsinks.cu -DDTYPE=${ptx_dtype})
  add_kernel(add_splits_${dtype} add_splits.cu -DDTYPE=${ptx_dtype})
  add_kernel(sm90_dbias_${dtype} sm90/dbias.cu -DDTYPE=${ptx_dtype})
  foreach(variant IN LISTS variants)
    string(REGEX MATCHALL "[a-z_0-9]+" fields "${variant}")
    list(POP_FRONT fields part features dim value_dim queries keys)
    string(REGEX MATCH "^[a-z]+" pass ${part})
    string(TOUPPER ${part} PART)
    string(TOUPPER ${features} FEATURES)
    string(REPLACE _plain "" suffix _${features})
    if(part MATCHES "forward|dq$")
      set(tile -DTILE_ROWS=${queries} -DTILE_COLUMNS=${keys})
    else()
      set(tile -DTILE_ROWS=${keys} -DTILE_COLUMNS=${queries})
    endif()
    add_kernel(sm90_${part}_${dtype}_d${dim}_v${value_dim}_q${queries}_k${keys}${suffix}
      sm90/${pass}.cu -DPART=${PART} -DFEATURES=${FEATURES} -DDTYPE=${ptx_dtype}
      -DQK_DIM=${dim} -DVALUE_DIM=${value_dim} ${tile})
  endforeach()
endforeach()

add_library(cattn_cuda OBJECT
  host/backend.c host/choose.c host/driver.c host/enqueue.c host/job.c host/kernels.c
  host/modifier_gradients.c host/modifiers.c host/tensor_map.c host/validate.c ${images})
target_include_directories(cattn_cuda PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(cattn_cuda SYSTEM PRIVATE ${CATTN_CUDA_INCLUDE})
set_source_files_properties(host/kernels.c PROPERTIES
  OBJECT_DEPENDS "${images}" COMPILE_DEFINITIONS IMAGE_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
target_sources(cattn PRIVATE $<TARGET_OBJECTS:cattn_cuda>)
target_sources(cattn_static PRIVATE $<TARGET_OBJECTS:cattn_cuda>)
