"""Each GPU kernel in turn, and each CPU level, on problems that keep every processor busy."""

import os
import pathlib
import subprocess
import sys

import pytest
import torch

import cattn
from harness.accuracy import check
from harness.busy import PROBLEMS, busy_case, read_kernel_name
from harness.c_call import Call
from harness.cases import Case

GPU_KERNELS = [name for name in cattn.kernels("cuda") if name.startswith("sm90_forward")]
CPU_LEVELS = ["portable", "avx2", "avx512", "avx512-bf16"]


def check_between_guards(case, inputs):
    check(case, inputs, Call(case, inputs).results())


@pytest.mark.gpu
@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("kernel", GPU_KERNELS)
def test_every_gpu_kernel(kernel, problem, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel)
    base, tile_queries, tile_keys = read_kernel_name(kernel)
    case = busy_case(problem, base, tile_queries, tile_keys)
    inputs = case.inputs()
    plan = case.plan(*inputs)
    assert (plan.kernel, plan.tile_queries, plan.tile_keys) == (kernel, tile_queries, tile_keys)
    check_between_guards(case, inputs)


@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_chosen_kernel(target, problem):
    base = Case(*target, value_dim=64)
    plan = base.plan(*base.inputs())
    assert plan.kernel in cattn.kernels(base.device)
    case = busy_case(problem, base, plan.tile_queries, plan.tile_keys)
    check_between_guards(case, case.inputs())


@pytest.mark.gpu
def test_a_forced_kernel_that_cannot_serve_is_refused(monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", next(name for name in GPU_KERNELS if "_bf16_" in name))
    case = Case("cuda", torch.float16)
    with pytest.raises(NotImplementedError):
        case.run(*case.inputs())


@pytest.mark.quick
def test_the_cpu_level_is_capped():
    cap = os.environ.get("CATTN_CPU_LEVEL", CPU_LEVELS[-1])
    assert cattn.describe("cpu").architecture in CPU_LEVELS[: CPU_LEVELS.index(cap) + 1]


@pytest.mark.parametrize("level", CPU_LEVELS[:-1])
def test_lower_cpu_levels(level):
    """A process reads its level once, so the tests marked `quick` run in another."""
    if CPU_LEVELS.index(level) >= CPU_LEVELS.index(cattn.describe("cpu").architecture):
        pytest.skip(f"{level} is not below this run's level")
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", "quick and not gpu"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *options, pathlib.Path(__file__).parent],
        env=os.environ | {"CATTN_CPU_LEVEL": level},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
