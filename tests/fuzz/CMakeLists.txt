add_executable(fuzz
  chance.c draw.c functions.c furnish.c judge.c main.c memory.c operations.c scalars.c spoil.c)
target_compile_definitions(fuzz PRIVATE _DEFAULT_SOURCE)
target_include_directories(fuzz PRIVATE ../c ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fuzz PRIVATE cattn_static m)
add_test(NAME fuzz COMMAND fuzz 0 1500)

if(CATTN_SANITIZE)
  add_executable(misuse misuse.c)
  target_link_libraries(misuse PRIVATE cattn_static Threads::Threads)
endif()
