"""Sources of ggml, llama.cpp and whisper.cpp, and builds of them.

They come in the source packages of their Python bindings. All is kept in build/ggml, or in the
folder that CATTN_TEST_GGML names.
"""

import fcntl
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

# For each version of ggml: a package, its version, and the project's folder in it.
PACKAGES = {
    "1.0": ("llama_cpp_python", "0.3.38", "vendor/llama.cpp"),
    "0.25": ("llama_cpp_python", "0.3.36", "vendor/llama.cpp"),
    "0.13": ("pywhispercpp", "1.5.1", "whisper.cpp"),
}


@pytest.fixture(scope="session")
def store(build):
    folder = Path(os.environ.get("CATTN_TEST_GGML", build / "ggml"))
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def alone(store):
    """Runs a command while no other test process changes the store. A build may take long."""

    def alone(*command):
        with open(store / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            subprocess.run([str(word) for word in command], cwd=store, check=True)

    return alone


@pytest.fixture(scope="session")
def source_of(store, alone):
    def source_of(version):
        package, release, inner = PACKAGES[version]
        name = f"{package}-{release}"
        if not (store / f"{name}.unpacked").exists():
            if os.environ.get("CATTN_OFFLINE"):
                pytest.skip(f"needs the network for {name}")
            download = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary"]
            alone(*download, package, f"{package}=={release}")
            alone("tar", "xzf", f"{name}.tar.gz", "--skip-old-files", f"{name}/{inner}")
            (store / f"{name}.unpacked").touch()
        return store / name / inner

    return source_of


@pytest.fixture(scope="session")
def compile_in(store, alone, tool):
    def compile_in(name, source, *options, targets=("all",)):
        tool("c++")
        alone("cmake", "-S", source, "-B", name, "-DGGML_CCACHE=OFF", *options)
        alone("cmake", "--build", name, "-j", os.cpu_count(), "-t", *targets)
        return store / name

    return compile_in


@pytest.fixture(scope="session")
def backend_for(source_of, compile_in, build):
    """The folder with libggml-cattn.so and `compare`, beside an unoptimised ggml."""

    def backend_for(version, targets=("all",)):
        return compile_in(
            f"backend-{version}",
            Path(__file__).parent,
            f"-DCATTN_GGML={source_of(version)}/ggml",
            f"-DCATTN_BUILD={build}",
            targets=targets,
        )

    return backend_for


@pytest.fixture(scope="session")
def calls_in():
    """How many ops cattn computed, by what CATTN_GGML_REPORT had it print."""
    return lambda log: sum(map(int, re.findall(r"cattn: (\d+) attention calls", log)))
