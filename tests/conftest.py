"""Settings for all tests, and fixtures for those that run what CMake built."""

import ctypes
import gc
import os
import shutil
import subprocess
from pathlib import Path

import pytest

# Spinning OpenMP threads make small operators many times slower on a machine that has other work.
# This must be set before anything imports torch.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# Processes that run side by side share the cores, but each keeps two threads, for races to show.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    cores = len(os.sched_getaffinity(0))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(2, cores // int(workers))))

# JAX would take most of a GPU that it shares. Its CPU devices are for the tests of sharding.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"

# glibc would map each large tensor afresh, and the references would spend a third of their time on
# page faults.
if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
    M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
    mallopt(M_MMAP_THRESHOLD, 2**28)
    mallopt(M_TRIM_THRESHOLD, 2**30)


def pytest_collection_finish():
    """Spares the collector its walks through all that PyTorch and the tests have defined."""
    gc.freeze()


def pytest_runtest_setup(item):
    is_slow = item.get_closest_marker("sweep") and not item.get_closest_marker("gpu")
    if is_slow and int(os.environ.get("CATTN_TEST_SWEEP", "1")) == 1:
        pytest.skip("slow: runs if CATTN_TEST_SWEEP is above 1")


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def need():
    """Returns what is needed. Without it the test is skipped, or in CI fails."""

    def need(found, what):
        if not found:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
        return found

    return need


@pytest.fixture(scope="session")
def tool(need):
    return lambda name: need(shutil.which(name), name)


@pytest.fixture(scope="session")
def build(repository, need):
    folder = Path(os.environ.get("CATTN_BUILD", repository / "build")).resolve()
    need((folder / "bin/cattn").exists(), f"a build in {folder} (run make, or set CATTN_BUILD)")
    return folder


@pytest.fixture(scope="session")
def execute():
    """Runs a command with more environment variables, and asserts its exit status."""

    def execute(*command, status=0, cwd=None, **variables):
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        result = subprocess.run(
            [str(word) for word in command],
            env=environment,
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return execute


@pytest.fixture(scope="session")
def program(build, execute):
    return lambda line, **options: execute(build / "bin/cattn", *line.split(), **options)


@pytest.fixture(scope="session")
def has_usable_gpu(program):
    devices = program("info").stdout
    return devices.count("\n  cuda:") > devices.count("not usable:")
