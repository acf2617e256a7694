# libggml-cattn.so, for the ggml whose source is in CATTN_GGML. That may also be the source of
# llama.cpp or whisper.cpp. ggml's symbols are left to the program that loads the back end.
find_path(ggml src/ggml-backend-impl.h PATHS ${CATTN_GGML} ${CATTN_GGML}/ggml
  NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
if(NOT ggml)
  message(FATAL_ERROR "${CATTN_GGML} is not the source of ggml, llama.cpp or whisper.cpp: "
    "it has neither src/ggml-backend-impl.h nor ggml/src/ggml-backend-impl.h")
endif()
get_filename_component(ggml ${ggml} ABSOLUTE)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  ${ggml}/CMakeLists.txt ${ggml}/src/ggml-backend-impl.h)

file(STRINGS ${ggml}/CMakeLists.txt lines REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" parts "${lines}")
list(JOIN parts . ggml_version)
file(STRINGS ${ggml}/src/ggml-backend-impl.h line REGEX "#define GGML_BACKEND_API_VERSION")
string(REGEX MATCH "[0-9]+" ggml_api "${line}")

set(known "ggml 0.13 to 1.0, whose back-end interface has version 2 or 3")
if(NOT ggml_version OR NOT ggml_api MATCHES "^[23]$")
  message(FATAL_ERROR "${ggml} is ggml '${ggml_version}' with interface version '${ggml_api}', "
    "which is unknown. cattn knows ${known}.")
elseif(ggml_version VERSION_LESS 0.13 OR ggml_version VERSION_GREATER_EQUAL 1.1)
  message(WARNING "${ggml} is ggml ${ggml_version}, which is untested. cattn knows ${known}. "
    "Check the back end with ggml's test-backend-ops -b cattn -o FLASH_ATTN_EXT.")
endif()

add_library(ggml-cattn MODULE attend.c backend.c mask.c op.c runner.c)
set_target_properties(ggml-cattn PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} SUFFIX .so)
target_include_directories(ggml-cattn SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
target_compile_definitions(ggml-cattn PRIVATE BUILT_FOR_GGML="${ggml_version}")
target_link_libraries(ggml-cattn PRIVATE cattn::cattn_static)
target_link_options(ggml-cattn PRIVATE
  $<IF:$<PLATFORM_ID:Darwin>,LINKER:-undefined$<COMMA>dynamic_lookup,LINKER:--exclude-libs=ALL>)

# ggml's threads are OpenMP's wherever this same search finds it.
find_package(OpenMP COMPONENTS C)
target_link_libraries(ggml-cattn PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_C>)
