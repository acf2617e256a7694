import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def compile_with(repository, execute, tmp_path_factory):
    """Builds the targets without CUDA, with warnings as errors, and returns the folder."""

    def compile_with(*options, targets=("all",), **variables):
        folder = tmp_path_factory.mktemp("port")
        strictly = ["-DCATTN_CUDA=OFF", "-DCATTN_STRICT=ON"]
        execute("cmake", "-S", repository, "-B", folder, *strictly, *options, **variables)
        execute("cmake", "--build", folder, "-j", os.cpu_count(), "-t", *targets, **variables)
        return folder

    return compile_with


@pytest.fixture(scope="session")
def compile_for_arm(repository, compile_with, tool):
    """The program and the named C tests, for Linux on Arm."""
    tool("aarch64-linux-gnu-gcc")
    options = [
        f"--toolchain={repository}/cmake/toolchains/aarch64-linux-gnu.cmake",
        "-DCATTN_TESTS=ON",
        f"-DCMOCKA_INCLUDE_DIR={Path(__file__).parent}",
        "-DCMOCKA_LIBRARY=m",  # that cmocka.h needs no library
    ]
    return lambda *tests: compile_with(*options, targets=["cattn_cli", *tests])


@pytest.fixture(scope="session")
def on_arm(execute, tool):
    """Runs a command on an emulated processor whose highest level is the given one."""
    processors = {"neon": "cortex-a53", "neon-bf16": "max,sve=off,pauth=off"}
    emulator = [tool("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", "-cpu"]

    def on_arm(level, *command, **variables):
        return execute(*emulator, processors[level], *command, CATTN_CPU_LEVEL="", **variables)

    return on_arm
