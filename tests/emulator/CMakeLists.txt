# The emulated GPU and its driver. emulator.py says what they are for.
add_library(cattn_emulator SHARED
  gpu/barriers.c gpu/copies.c gpu/driver.c gpu/memory.c gpu/numbers.c gpu/products.c gpu/threads.c
  gpu/tma.c gpu/trace.c gpu/warp.c ../cli/fake_device.c ../cli/fake_remainder.c)
target_include_directories(cattn_emulator PRIVATE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(cattn_emulator SYSTEM PRIVATE ${CATTN_CUDA_INCLUDE})
target_compile_options(cattn_emulator PRIVATE
  -fno-strict-aliasing -fno-trapping-math -fno-semantic-interposition)
target_link_libraries(cattn_emulator PRIVATE Threads::Threads m ${CMAKE_DL_LIBS})
target_link_options(cattn_emulator PRIVATE LINKER:-Bsymbolic)
set_target_properties(cattn_emulator PROPERTIES C_VISIBILITY_PRESET default)

# The Python extension and the library again, from the same objects, with the CUDA back end in the
# place of the CPU's.
add_library(cattn_on_emulator MODULE open_driver.c $<TARGET_OBJECTS:cattn_extension>)
target_compile_definitions(cattn_on_emulator PRIVATE EMULATOR="$<TARGET_FILE:cattn_emulator>")
target_link_libraries(cattn_on_emulator PRIVATE
  -Wl,--whole-archive cattn_static -Wl,--no-whole-archive)
target_link_options(cattn_on_emulator PRIVATE LINKER:-Bsymbolic,--wrap=dlopen
  LINKER:--wrap=cattn_cpu_backend,--defsym=__wrap_cattn_cpu_backend=cattn_cuda_backend)
add_dependencies(cattn_on_emulator cattn_emulator cattn_extension)

# A line for each kernel: its name, its source, and nvcc's options.
get_property(kernels GLOBAL PROPERTY cattn_kernels)
list(JOIN kernels "\n" kernels)
file(CONFIGURE OUTPUT kernels.txt CONTENT "${kernels}\n")
