"""Runs the CUDA kernels' own sources on the CPU, under the library's own host code.

    def test_something(emulated_gpu):
        check(Case("cpu", torch.bfloat16))  # or any other call of cattn on host tensors
        assert emulated_gpu.has_run("sm90_forward")

While that fixture is in use, cattn's Python functions and harness.c_call go to a copy of the
library whose CPU back end is the CUDA one. Its driver (gpu/) pretends to be an H100 with
CATTN_TEST_MULTIPROCESSORS multiprocessors, by default 3, or the GPU that CATTN_TEST_GPU names.
g++ compiles each kernel at its first launch, with the build's settings, and with include/ in the
place of src/cuda/ptx. A new wrapper of PTX there needs its twin here. What the host splices
into a kernel for a user's function is translated by spliced.py.

docs/testing.md says what it can show, and what it cannot.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import re
import subprocess
import traceback
from pathlib import Path
from unittest import mock

import spliced

import cattn
from harness import c_call

HERE = Path(__file__).parent
SOURCES = [HERE / "include", HERE.parents[1] / "src"]
COMPILER = ["g++", "-std=c++17", "-xc++", "-w", "-fPIC", "-g1", "-Og", "-fno-strict-aliasing"]
CHECKS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
REWRITES = {
    r"extern\s+__shared__([^;]*);": r'extern\1 asm("gpu_shared_memory");',
    r"\b__shared__\b": 'static __attribute__((section("gpu_static")))',
    # All threads share the one copy, whose address the driver passes.
    r"\b__grid_constant__\s+(\w+)": r"\1 &",
}


class Program(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("variables", ctypes.c_void_p * 2),
        ("seed", ctypes.c_uint32),
        ("markers", ctypes.c_void_p),
    )


FindProgram = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.POINTER(Program))


def compile_with(*options, source=""):
    run = subprocess.run([*COMPILER, *options, "-"], input=source, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


class Emulator:
    """One for a process. `folder` is tests/emulator in the build."""

    def __init__(self, folder):
        self.folder, self.driver_path = folder, folder / "libcattn_emulator.so"
        lines = map(str.split, (folder / "kernels.txt").read_text().splitlines())
        self.recipes = {name: recipe for name, *recipe in lines}
        self.load_kernel = functools.cache(self.load_kernel)
        self.load_markers = functools.cache(self.load_markers)

        self.driver, self.finder = ctypes.CDLL(self.driver_path), FindProgram(self.find_program)
        hook = ctypes.c_void_p.in_dll(self.driver, "gpu_find_program")
        hook.value = ctypes.cast(self.finder, ctypes.c_void_p).value

        path = str(folder / "libcattn_on_emulator.so")
        loader = importlib.machinery.ExtensionFileLoader("emulated._native", path)
        self.native = loader.create_module(importlib.util.spec_from_loader(loader.name, loader))
        self.library = ctypes.CDLL(path)
        self.library.cattn_last_error.restype = ctypes.c_char_p

        os.environ.setdefault("CATTN_CUDA_KERNEL", "")  # or the library would not look again
        with mock.patch.dict(os.environ, {"CATTN_TEST_MULTIPROCESSORS": "3"} | dict(os.environ)):
            self.architecture = self.native.describe_device(0)[1]

    @contextlib.contextmanager
    def in_use(self):
        """Meanwhile a test may set `seed`, and `overlay`, a folder whose files hide those of src.
        `launched` gains the name of each kernel, and `spliced` the PTX of those that have it."""
        self.seed = int(os.environ.get("CATTN_TEST_SCHEDULE", "0"))
        self.overlay, self.launched, self.spliced = None, [], {}
        functions = {name: x for name, x in vars(self.native).items() if not name.startswith("_")}
        with (
            mock.patch.multiple(cattn._native, **functions),
            mock.patch.object(c_call, "LIBRARY", self.library),
        ):
            yield self

    def has_run(self, *patterns):
        """Whether each matches the start of a launched kernel's name."""
        return all(any(re.match(x, name) for name in self.launched) for x in patterns)

    def find_program(self, name, ptx, program):
        try:
            kernel = self.load_kernel(name.decode(), self.overlay)
            if ptx:
                self.spliced[ptx] = name.decode()
                program[0].markers = ctypes.cast(self.load_markers(ptx).markers, ctypes.c_void_p)
        except Exception:  # it could not pass through the driver
            traceback.print_exc()
            return
        program[0].entry = ctypes.cast(kernel[name.decode()], ctypes.c_void_p)
        program[0].variables = (ctypes.c_void_p * 2).in_dll(kernel, "gpu_variables")
        program[0].seed = self.seed << 16 | len(self.launched) % 2**16
        self.launched.append(name.decode())

    def preprocess(self, name, overlay):
        source, *options = self.recipes[name]
        path = Path("cuda/kernels", source)
        is_hopper = self.architecture == "sm_90" and any("sm_90a" in word for word in options)
        text = compile_with(
            *("-E", "-D__CUDACC__", f"-D__CUDA_ARCH__={900 if is_hopper else 800}"),
            *(word for word in options if word.startswith("-D")),
            *(f"-I{folder}" for folder in [overlay, *SOURCES] if folder),
            source=f'#include "builtins.cuh"\n#include "{path}"\n',
        )
        for pattern, replacement in REWRITES.items():
            text = re.sub(pattern, replacement, text)
        return text

    def load_kernel(self, name, overlay):
        text = self.preprocess(name, overlay)
        return self.load(name, text, [*CHECKS, "-fpreprocessed"], overlay)

    def load_markers(self, ptx):
        options = ["-xc", "-O0", "-g0", "-ffp-contract=off", f"-I{HERE}"]
        return self.load("markers", spliced.translate(ptx.decode()), options, None)

    def load(self, name, text, options, overlay):
        options += ["-fwrapv", "-shared", f"-L{self.folder}"]
        options += ["-Wl,--no-as-needed,-Bsymbolic", "-lcattn_emulator"]
        digest = hashlib.sha256(repr((COMPILER, options, text)).encode()).hexdigest()[:16]
        path = (overlay or self.folder) / "kernels" / f"{name}.{digest}.so"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            unfinished = path.with_suffix(f".{os.getpid()}")  # others may be at it too
            compile_with(*options, "-o", unfinished, source=text)
            unfinished.replace(path)
        return ctypes.CDLL(path)
