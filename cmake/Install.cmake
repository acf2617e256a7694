# The header, both libraries, the program, the CMake package and the pkg-config file.
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/cattn)

install(FILES include/cattn.h TYPE INCLUDE)
install(TARGETS cattn_cli)
install(TARGETS cattn cattn_static EXPORT cattn_targets)
install(EXPORT cattn_targets NAMESPACE cattn:: FILE cattn-targets.cmake DESTINATION ${package_dir})

# The interface only grows, so any later release will do.
write_basic_package_version_file(cattn-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/cattn-config.cmake ${PROJECT_BINARY_DIR}/cattn-config-version.cmake
  DESTINATION ${package_dir})

# Paths are relative to the file, so that `cmake --install --prefix` and a moved tree both work.
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(TRANSFORM CMAKE_DL_LIBS PREPEND -l OUTPUT_VARIABLE dl_flags)
configure_file(cmake/cattn.pc.in cattn.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/cattn.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
