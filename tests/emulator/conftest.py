import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "python"))  # for its harness
pytest.register_assert_rewrite("harness")


@pytest.fixture(scope="session")
def emulator(build, need, tool):
    from emulator import Emulator

    folder = build / "tests/emulator"
    need((folder / "libcattn_on_emulator.so").exists(), "a build with nvcc, Python and the tests")
    tool("g++")
    return Emulator(folder)


@pytest.fixture
def emulated_gpu(emulator):
    """Meanwhile, what cattn is asked to do on the CPU is done by its CUDA kernels."""
    with emulator.in_use():
        yield emulator
