"""No variant of the GPU's kernels is built without a test that forces it.

A forced kernel is launched or the call fails. tests/fuzz does the like for the CPU's levels.
"""

import runpy
from pathlib import Path

import pytest

import cattn
from harness import kernels

# Each of these judges the results of the kernels that are its parameters.
FORCING = {
    "test_kernels.py": ["test_every_gpu_kernel"],
    "test_gradient_kernels.py": ["test_every_gpu_kernel"],
    "test_cache_kernels.py": ["test_every_kernel_that_takes_pages"],
    "test_fp8.py": ["test_every_fp8_kernel"],
}


def forced_kernels():
    for file, tests in FORCING.items():
        module = runpy.run_path(str(Path(__file__).with_name(file)))
        for test in tests:
            (mark,) = [x for x in module[test].pytestmark if x.name == "parametrize"]
            yield from (kernel.name for kernel, _ in mark.args[1])


@pytest.mark.gpu
def test_every_kernel_that_this_gpu_can_run_is_forced():
    usable = {name for name in cattn.kernels("cuda") if kernels.Kernel.named(name).is_usable}
    assert usable
    assert set(forced_kernels()) == usable


def test_hopper_would_be_given_every_kernel(monkeypatch, need):
    built = need(cattn.kernels("cuda"), "a build with CUDA")
    monkeypatch.setattr(kernels, "ARCHITECTURE", "sm_90")
    monkeypatch.setattr(kernels, "USABLE", kernels.BUILT)
    assert set(forced_kernels()) == set(built)
