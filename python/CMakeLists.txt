# Leaves a package in <build>/python/cattn that can be imported there or copied elsewhere. The
# extension and the program share the one copy of the library that lies beside them.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
set(package ${CMAKE_CURRENT_BINARY_DIR}/cattn)

# DLPack's makers publish dlpack.h in apache-tvm-ffi. PyTorch carries the same file, which lets an
# environment without a network build.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "from importlib.util import find_spec; specs = map(find_spec, ['tvm_ffi', 'torch']); print(*(s.submodule_search_locations[0] for s in specs if s), sep=';', end='')"
  OUTPUT_VARIABLE dlpack_hints)
find_path(CATTN_DLPACK_DIR dlpack.h HINTS ${dlpack_hints}
  PATH_SUFFIXES include/dlpack include/ATen dlpack NO_CACHE)
if(NOT CATTN_DLPACK_DIR)
  message(FATAL_ERROR "The Python extension needs dlpack.h 1.2 or later. Run "
    "`${Python_EXECUTABLE} -m pip install apache-tvm-ffi`, or set CATTN_DLPACK_DIR to its folder.")
endif()

add_library(cattn_extension MODULE
  extension/arrays.c extension/calls.c extension/errors.c extension/fields.c
  extension/functions.c extension/helpers.c extension/kinds.c extension/module.c
  extension/statistics.c extension/threads.c extension/xla.c)
target_compile_definitions(cattn_extension PRIVATE Py_LIMITED_API=0x030A0000)
target_include_directories(cattn_extension SYSTEM PRIVATE ${CATTN_DLPACK_DIR})
target_link_libraries(cattn_extension PRIVATE cattn Python::Module Threads::Threads)
set_target_properties(cattn_extension PROPERTIES
  C_VISIBILITY_PRESET hidden
  PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${package})
set(binaries cattn_extension)

# The program again, linked to find the library in its own folder.
if(TARGET cattn_cli_objects)
  add_executable(cattn_packaged_cli)
  target_link_libraries(cattn_packaged_cli PRIVATE cattn_cli_objects cattn)
  set_target_properties(cattn_packaged_cli PROPERTIES
    OUTPUT_NAME cattn RUNTIME_OUTPUT_DIRECTORY ${package})
  list(APPEND binaries cattn_packaged_cli)
endif()

foreach(binary ${binaries})
  set_target_properties(${binary} PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
  # Unlike a RUNPATH, an RPATH outranks another cattn on LD_LIBRARY_PATH.
  target_link_options(${binary} PRIVATE LINKER:--disable-new-dtags)
endforeach()

# A module that has moved must not be importable from where it was.
set(source ${CMAKE_CURRENT_SOURCE_DIR}/cattn)
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${source} ${source}/*.py)
file(GLOB_RECURSE copies RELATIVE ${package} ${package}/*.py)
foreach(copy IN LISTS copies)
  if(NOT copy IN_LIST modules)
    file(REMOVE ${package}/${copy})
  endif()
endforeach()

set(library ${package}/$<TARGET_SONAME_FILE_NAME:cattn>)
add_custom_target(cattn_python ALL
  COMMAND ${CMAKE_COMMAND} -E copy_directory ${source} ${package}
  COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:cattn> ${library}
  VERBATIM)
add_dependencies(cattn_python ${binaries})

if(SKBUILD)
  install(TARGETS ${binaries} DESTINATION cattn COMPONENT python)
  install(PROGRAMS ${library} DESTINATION cattn COMPONENT python)
endif()
