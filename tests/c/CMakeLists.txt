find_path(CMOCKA_INCLUDE_DIR cmocka.h REQUIRED)
find_library(CMOCKA_LIBRARY cmocka REQUIRED)

# Each file is one program. The static library lets it reach what the shared one hides.
file(GLOB test_sources CONFIGURE_DEPENDS test_*.c)
if(NOT (CATTN_X86_64 AND CMAKE_SYSTEM_NAME STREQUAL Linux))
  list(FILTER test_sources EXCLUDE REGEX test_cpu_amx)
endif()
if(APPLE) # whose linker cannot wrap
  list(FILTER test_sources EXCLUDE REGEX test_shortages)
endif()
foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src ${CMOCKA_INCLUDE_DIR})
  target_link_libraries(${name} PRIVATE cattn_static ${CMOCKA_LIBRARY} Threads::Threads m)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endforeach()

if(TARGET test_shortages)
  target_link_options(test_shortages PRIVATE
    LINKER:--wrap=malloc,--wrap=calloc,--wrap=aligned_alloc,--wrap=realloc
    LINKER:--wrap=fopen,--wrap=pthread_create,--wrap=pthread_atfork)
endif()

set(cli ${PROJECT_SOURCE_DIR}/cli)
target_sources(test_traffic PRIVATE ${cli}/options.c ${cli}/shape.c ${cli}/text.c ${cli}/traffic_model.c)
