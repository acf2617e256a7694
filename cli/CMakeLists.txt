add_library(cattn_cli_objects OBJECT
  accuracy.c bench.c cases.c check.c device.c exact.c fp8.c gpu.c info.c inputs.c main.c
  modifiers.c options.c plain.c rows.c serving.c shape.c strip.c tally.c text.c traffic.c
  traffic_model.c trial.c)
target_compile_definitions(cattn_cli_objects PRIVATE _POSIX_C_SOURCE=200809L)
target_include_directories(cattn_cli_objects PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(cattn_cli_objects PUBLIC m ${CMAKE_DL_LIBS})

# Linked statically, so that the program is one file to copy to the machine that it should check.
add_executable(cattn_cli)
target_link_libraries(cattn_cli PRIVATE cattn_cli_objects cattn_static)
set_target_properties(cattn_cli PROPERTIES
  OUTPUT_NAME cattn RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
