"""Other compilers and systems. These take too long for `make test`; `make test-ports` runs them."""

import importlib.util
import shutil
from pathlib import Path

import pytest

# Each program, and a part of the names of the tests to run in it.
C_TESTS = {
    "test_cpu_levels": "",
    "test_cpu_backward": "every_size",
    "test_cpu_modifiers": "any_mix",
    "test_cpu_cache": "",
    "test_cpu_append": "",
    "test_cpu_merge": "",
}

# The cases that are hardest on bfdot's rounding, and those with other layouts.
HARD_CASES = ["offset", "peaked", "huge-scores", "dim-512", "window-of-one", "unaligned", "sinks"]


def test_clang_builds_a_library_that_is_right(compile_with, execute, tool):
    folder = compile_with(f"-DCMAKE_C_COMPILER={tool('clang')}")
    assert execute(folder / "bin/cattn", "check").stdout.endswith(" passed, 0 failed\n")


def test_zig_builds_for_macos(repository, compile_with, need):
    package = importlib.util.find_spec("ziglang")
    zig = need(Path(package.origin).with_name("zig") if package else shutil.which("zig"), "zig")
    toolchain = repository / "cmake/toolchains/arm64-macos-zig.cmake"
    folder = compile_with(f"--toolchain={toolchain}", ZIG=zig)
    for name in ["bin/cattn", "libcattn.dylib"]:
        image = (folder / name).read_bytes()
        assert image.startswith(bytes.fromhex("cffaedfe 0c000001"))  # Mach-O, for arm64
        assert b"neon_bf16_forward" in image


@pytest.fixture(scope="module")
def arm(compile_for_arm):
    return compile_for_arm(*C_TESTS)


@pytest.mark.parametrize("name", C_TESTS)
def test_the_c_tests_pass_at_every_arm_level(arm, on_arm, name):
    on_arm("neon-bf16", arm / "tests/c" / name, CATTN_ONLY=C_TESTS[name])


@pytest.mark.parametrize("case", HARD_CASES)
def test_bfdot_keeps_the_accuracy(arm, on_arm, case):
    options = ["--dtype=bf16", f"--case={case}", "--rows=32"]
    output = on_arm("neon-bf16", arm / "bin/cattn", "check", *options).stdout
    assert output.endswith("1 passed, 0 failed\n")
