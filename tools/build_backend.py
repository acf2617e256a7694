"""What pip calls to build cattn: scikit-build-core, with two additions.

Before the build, a machine without a CUDA toolkit gets NVIDIA's compiler from PyPI. After it, the
wheel gets the manylinux tag that its binaries have earned.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from scikit_build_core import build as scikit
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

# A later compiler writes PTX that the oldest supported driver, 580, refuses. cudart has cuda.h.
COMPILER = "cuda-toolkit[crt,cudart,nvcc,nvvm]==13.0.*"
TAGGER = ["auditwheel>=6.4", "patchelf"]
PLATFORMS_WITH_CUDA = [("Linux", "x86_64"), ("Linux", "aarch64")]
USUAL_TOOLKIT = "/usr/local/cuda"


def wants_cuda(settings):
    usual = "ON" if (platform.system(), platform.machine()) in PLATFORMS_WITH_CUDA else "OFF"
    choice = (settings or {}).get("cmake.define.CATTN_CUDA") or os.getenv("CATTN_CUDA") or usual
    if choice.upper() not in ("ON", "OFF"):
        sys.exit(f"cattn: CATTN_CUDA is {choice!r}; it must be ON, or OFF to build for CPUs alone")
    return choice.upper() == "ON"


def is_recent(nvcc):
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)", banner)
    return release is not None and int(release[1]) >= 13


def find_nvcc():
    """The first from CUDA 13.0 or later: in a toolkit, or else among Python's packages."""
    toolkits = filter(None, map(os.getenv, ["CUDA_HOME", "CUDA_PATH"]))
    folders = [f"{toolkit}/bin" for toolkit in toolkits]
    folders += [*os.get_exec_path(), f"{USUAL_TOOLKIT}/bin"]
    folders += [f"{packages}/nvidia/cu13/bin" for packages in sys.path]
    compilers = filter(None, (shutil.which("nvcc", path=folder) for folder in folders))
    return next(filter(is_recent, compilers), None)


def choose_nvcc(settings):
    return (settings or {}).get("cmake.define.CATTN_NVCC") or find_nvcc()


def compiler_requirements(settings):
    return [COMPILER] if wants_cuda(settings) and not choose_nvcc(settings) else []


def with_compiler(settings):
    """The settings, with the choice made for CMake. pip hides a build's messages unless it fails,
    so a missing compiler is an error: a wheel without kernels would go unnoticed."""
    settings = settings or {}
    if not wants_cuda(settings):
        return settings | {"cmake.define.CATTN_CUDA": "OFF"}
    nvcc = choose_nvcc(settings)
    if not nvcc:
        sys.exit(
            "cattn: nvcc from CUDA 13.0 or later was not found, and a build without isolation "
            f"fetches nothing. Run `pip install '{COMPILER}'`, or set CATTN_CUDA=OFF to build for "
            "CPUs alone."
        )
    return settings | {"cmake.define.CATTN_CUDA": "ON", "cmake.define.CATTN_NVCC": nvcc}


def tagged(wheel):
    """The wheel with the widest tag that its symbols allow. If auditwheel is absent or knows no
    such tag, the wheel still serves this machine, which is all that its first tag claims."""
    if find_spec("auditwheel"):
        folder = wheel.parent / "tagged"
        command = [sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", folder, wheel]
        if subprocess.run(command).returncode == 0:
            return next(folder.iterdir())
    print(f"cattn: auditwheel did not tag {wheel.name}, so it is for this machine", file=sys.stderr)
    return wheel


def get_requires_for_build_wheel(config_settings=None):
    usual = scikit.get_requires_for_build_wheel(config_settings)
    return usual + compiler_requirements(config_settings) + TAGGER


def get_requires_for_build_editable(config_settings=None):
    usual = scikit.get_requires_for_build_editable(config_settings)
    return usual + compiler_requirements(config_settings)


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    with tempfile.TemporaryDirectory() as folder:
        name = scikit.build_wheel(folder, with_compiler(config_settings), metadata_directory)
        wheel = tagged(Path(folder, name))
        os.makedirs(wheel_directory, exist_ok=True)
        shutil.copy(wheel, wheel_directory)
    return wheel.name


def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    settings = with_compiler(config_settings)
    return scikit.build_editable(wheel_directory, settings, metadata_directory)
