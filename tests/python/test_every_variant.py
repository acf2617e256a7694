"""No variant of the GPU's kernels is built without a test that forces it, and so launches it.

tests/fuzz does the like for the CPU's levels.
"""

import os
import runpy
from pathlib import Path

import pytest
import torch

import cattn
from harness import kernels
from visit_kernels import visit, visit_all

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


@pytest.mark.gpu
@pytest.mark.patience(120)
def test_the_gpu_saw_each_forced_kernel_launched(monkeypatch, spare):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", "")  # so that it is restored, as the spare ones are
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        visited = set(filter(visit, cattn.kernels("cuda")))
    assert visited and visited - {event.name for event in profile.events()} == set()
    if kernels.ARCHITECTURE == "sm_90":
        assert visited == set(cattn.kernels("cuda"))


def test_hopper_would_be_given_every_kernel(monkeypatch, need):
    built = need(cattn.kernels("cuda"), "a build with CUDA")
    monkeypatch.setattr(kernels, "ARCHITECTURE", "sm_90")
    monkeypatch.setattr(kernels, "USABLE", kernels.BUILT)
    assert set(forced_kernels()) == set(built)


def test_a_visit_goes_on_after_a_kernel_ends_its_process(monkeypatch):
    def visit_or_end(name):
        if name == "ends":
            os._exit(1)
        return name == "runs"

    monkeypatch.setattr("visit_kernels.visit", visit_or_end)
    assert visit_all(["ends", "ends", "runs", "absent", "ends", "runs"], processes=2) == (2, 3)
