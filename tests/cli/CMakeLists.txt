# The program over a library with faults to order and a pretended GPU, for the tests in this folder.
add_executable(cattn_faulty faults.c)
target_link_libraries(cattn_faulty PRIVATE cattn_cli_objects cattn_static)
foreach(function forward plan_forward backward plan_backward plan_summary summarize
    append quantize merge count_devices describe_device)
  target_link_options(cattn_faulty PRIVATE LINKER:--wrap=cattn_${function})
endforeach()

# Preloaded, it makes the program's allocations fail.
add_library(cattn_shortage MODULE shortage.c)
set_target_properties(cattn_shortage PROPERTIES C_VISIBILITY_PRESET default)
target_link_libraries(cattn_shortage PRIVATE ${CMAKE_DL_LIBS})

# The pretended GPU's driver. The real cuda.h fixes its names and signatures.
find_package(CUDAToolkit 13 QUIET)
if(CUDAToolkit_FOUND)
  add_library(cattn_fake_driver SHARED fake_driver.c fake_device.c fake_remainder.c)
  target_include_directories(cattn_fake_driver PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(cattn_fake_driver SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  set_target_properties(cattn_fake_driver PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET default)
endif()
