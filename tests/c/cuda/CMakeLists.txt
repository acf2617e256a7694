# The choice of a GPU kernel depends on shapes alone, so it can be tested without a GPU.
add_executable(test_choice test_choice.c)
target_include_directories(test_choice PRIVATE .. ${PROJECT_SOURCE_DIR}/src ${CMOCKA_INCLUDE_DIR})
target_include_directories(test_choice SYSTEM PRIVATE ${CATTN_CUDA_INCLUDE})
target_compile_definitions(test_choice PRIVATE $<TARGET_PROPERTY:cattn_cuda,COMPILE_DEFINITIONS>)
target_link_libraries(test_choice PRIVATE cattn_static ${CMOCKA_LIBRARY} Threads::Threads m)
add_test(NAME test_choice COMMAND test_choice)
