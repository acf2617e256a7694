# A project of its own, over an installed cattn:
#
#     cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=<where cattn is installed>
#     cmake --build build-examples
cmake_minimum_required(VERSION 3.22)
project(cattn_examples LANGUAGES C)

find_package(cattn REQUIRED)

add_executable(attention_cpu attention_cpu.c)
target_link_libraries(attention_cpu PRIVATE cattn::cattn) # or cattn::cattn_static

add_executable(score_mod score_mod.c)
target_link_libraries(score_mod PRIVATE cattn::cattn)

add_executable(online_softmax online_softmax.c)
target_link_libraries(online_softmax PRIVATE cattn::cattn m)

find_package(CUDAToolkit)
if(CUDAToolkit_FOUND)
  add_executable(attention_gpu attention_gpu.c)
  target_link_libraries(attention_gpu PRIVATE cattn::cattn CUDA::cudart)

  add_executable(paged_decode paged_decode.c)
  target_link_libraries(paged_decode PRIVATE cattn::cattn CUDA::cudart m)
endif()
