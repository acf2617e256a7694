# find_package(cattn) gives cattn::cattn, the shared library, and cattn::cattn_static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/cattn-targets.cmake)
