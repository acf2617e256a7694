"""No variant of the GPU's kernels is built without a test that forces it, and so launches it.

tests/fuzz does the like for the CPU's levels.
"""

import os
import re
import runpy
from pathlib import Path

import pytest
import torch

import cattn
from harness import functions, kernels
from harness.caches import BATCHES, Step, check_step
from harness.cases import KINDS, Case
from harness.fp8 import check_fp8
from harness.layouts import LAYOUTS, lay_out
from harness.modifiers import Pattern
from harness.passes import check_forward, check_passes
from harness.quantizing import check_quantize
from test_append import Appending
from test_merge import check_merge, draw_parts
from visit_kernels import visit, visit_all

# Each of these judges the results of the kernels that are its parameters.
FORCING = {
    "test_kernels.py": ["test_every_gpu_kernel"],
    "test_gradient_kernels.py": ["test_every_gpu_kernel"],
    "test_cache_kernels.py": ["test_every_kernel_that_takes_pages"],
    "test_short_sequences.py": ["test_every_kernel"],
    "test_transform_kernels.py": ["test_every_jvp_kernel", "test_every_kernel_for_weights"],
    "test_fp8.py": ["test_every_fp8_kernel"],
}


def forced_kernels():
    for file, tests in FORCING.items():
        module = runpy.run_path(str(Path(__file__).with_name(file)))
        for test in tests:
            (mark,) = [x for x in module[test].pytestmark if x.name == "parametrize"]
            yield from (kernel.name for kernel, _ in mark.args[1])


def helper_kernels(repository, with_hoppers=True):
    """The library does not list them."""
    source = re.sub("#define.*", "", (repository / "src/cuda/host/kernels.c").read_text())
    names = set(re.findall(r"\] = {IMAGE\((\w+)\)", source))
    for macro, name in re.findall(r"^ +(BOTH|EACH)\([A-Z0-9_]+, (\w+)", source, re.M):
        names |= {f"{name}_{x}" for x in kernels.DTYPES if macro == "EACH" or x != "fp32"}
    assert {"scheduler", "combine_fp32"} <= names
    return {name for name in names if with_hoppers or not name.startswith(kernels.HOPPER)}


def check_helpers(device, monkeypatch):
    """Judges a result of each."""
    bias, sinks = Pattern(axes="k"), Pattern(axes="h")
    for name, dtype in kernels.DTYPES.items():
        case, step = Case(device, dtype, keys=60), Step(device, dtype, **BATCHES["decode"])
        check_step(step)
        check_passes(case.but(**KINDS["packed"], sinks=sinks))
        check_passes(case.but(bias=bias))
        with monkeypatch.context() as portable:
            (dq,) = [x for x in cattn.kernels("cuda") if f"sm80_backward_dq_{name}_d64_" in x]
            portable.setenv("CATTN_CUDA_KERNEL", dq)
            check_passes(case.but(bias=bias))
        if dtype != torch.float32:
            check_fp8(case.but(softcap=5.0))
    check_forward(case, [lay_out(x, LAYOUTS["odd_strides"]) for x in case.inputs()])
    check_merge(*draw_parts(device, dtype, 3, (2, 19, 3, 64)))
    check_quantize(device, dtype, 64, 1, False, "dense")
    inputs = functions.draw(device, torch.bfloat16)
    functions.check_passes(inputs, *functions.table_and_documents(device))
    appending = Appending(step)
    appending.append()
    appending.expect_stored()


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


@pytest.mark.gpu
@pytest.mark.patience(300)
def test_helpers(monkeypatch):
    """For compute-sanitizer, which cannot run beside the profiler."""
    check_helpers("cuda", monkeypatch)


@pytest.mark.gpu
@pytest.mark.patience(120)
def test_the_gpu_saw_each_helper_launched(monkeypatch, repository):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        check_helpers("cuda", monkeypatch)
    launched = {event.name for event in profile.events()}
    with_hoppers = any(kernel.family == kernels.HOPPER for kernel in kernels.USABLE)
    assert helper_kernels(repository, with_hoppers) - launched == set()


def test_the_sanitizers_filter_passes_every_helper(repository):
    (pattern,) = re.findall("'regex=(.*)'", (repository / "tools/sanitize_gpu.sh").read_text())
    assert [x for x in helper_kernels(repository) if not re.search(pattern, x)] == []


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
