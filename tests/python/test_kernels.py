"""Each GPU kernel in turn, and each CPU level, on problems that keep every processor busy."""

import os
import pathlib
import platform
import subprocess
import sys

import pytest
import torch

import cattn
from harness.accuracy import check
from harness.busy import PROBLEMS, busy_case
from harness.c_call import Call
from harness.cases import Case
from harness.kernels import USABLE, force, name_of, with_problems

GPU_KERNELS = [kernel for kernel in USABLE if not kernel.is_backward]
CPU_LEVELS = ["portable", "avx2", "avx512", "avx512-bf16", "amx"]
if platform.machine() in ("aarch64", "arm64"):
    CPU_LEVELS = ["portable", "neon", "neon-bf16"]


def check_between_guards(case, inputs):
    check(case, inputs, Call(case, inputs).results())


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "problem"), with_problems(GPU_KERNELS, PROBLEMS), ids=name_of)
def test_every_gpu_kernel(kernel, problem, monkeypatch):
    force(kernel, monkeypatch)
    case = busy_case(problem, kernel.case, *kernel.tile)
    inputs = case.inputs()
    plan = case.plan(*inputs)
    assert (plan.kernel, plan.tile_queries, plan.tile_keys) == (kernel.name, *kernel.tile)
    check_between_guards(case, inputs)


@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_chosen_kernel(target, problem):
    base = Case(*target, value_dim=64)
    plan = base.plan(*base.inputs())
    assert plan.kernel in cattn.kernels(base.device)
    case = busy_case(problem, base, plan.tile_queries, plan.tile_keys)
    check_between_guards(case, case.inputs())


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", GPU_KERNELS, ids=name_of)
def test_a_forced_kernel_that_cannot_serve_is_refused(kernel, monkeypatch):
    force(kernel, monkeypatch)
    other = torch.float16 if kernel.case.dtype == torch.bfloat16 else torch.bfloat16
    case = kernel.case.but(dtype=other, queries=1, keys=1)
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
    files = sorted(pathlib.Path(__file__).parent.glob("test_*.py"))
    files = [file for file in files if "mark.quick" in file.read_text()]  # collecting takes time
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *files],
        env=os.environ | {"CATTN_CPU_LEVEL": level},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
