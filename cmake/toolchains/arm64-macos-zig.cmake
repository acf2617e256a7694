# macOS on Arm, from any system, with `zig` on the path or named by the environment variable ZIG.
find_program(zig NAMES $ENV{ZIG} zig REQUIRED)
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_C_COMPILER ${zig} cc --target=aarch64-macos)
set(CMAKE_C_ARCHIVE_CREATE "\"${zig}\" ar --format=darwin qcs <TARGET> <OBJECTS>")
set(CMAKE_C_ARCHIVE_FINISH "")

# zig has no install_name_tool, so libraries get their final names when they are linked.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_BUILD_WITH_INSTALL_NAME_DIR ON)
set(CMAKE_INSTALL_NAME_TOOL unused)
