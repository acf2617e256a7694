"""The kernels for tangents and statistics on the emulated GPU."""

import pytest
import torch

import test_transform_kernels as forced
from harness.caches import BATCHES, Step
from harness.cases import KINDS, Case
from harness.kernels import FOR_JVP, FOR_WEIGHTS, name_of, with_problems
from harness.modifiers import TOGETHER
from harness.statistics import check_statistics, check_step_statistics
from harness.tangents import check_tangents

CASE = Case("cpu", torch.bfloat16, batch=1, heads=2, kv_heads=1)


def test_hoppers_jvp(emulated_gpu):
    check_tangents(CASE.but(**KINDS["packed"]), names=["tq", "tv"])
    assert emulated_gpu.has_run("copy", "sm90_jvp", "fill")


def test_the_portable_jvp(emulated_gpu):
    check_tangents(CASE.but(dtype=torch.float32, queries=70, keys=90, **TOGETHER))
    assert emulated_gpu.has_run("sm80_jvp")


def test_statistics(emulated_gpu):
    check_statistics(CASE.but(causal=True))
    check_step_statistics(Step("cpu", torch.bfloat16, **BATCHES["decode"]))
    assert emulated_gpu.has_run("sm90_forward.*maxima", "sm80_decode", "sm80_weigh")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kernel", "problem"), with_problems(FOR_JVP, forced.PROBLEMS), ids=name_of
)
def test_every_jvp_kernel(emulated_gpu, kernel, problem, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel.name)
    check_tangents(forced.case_for(kernel, problem, "cpu"))
    assert kernel.name in emulated_gpu.launched


@pytest.mark.sweep
@pytest.mark.parametrize(("kernel", "problem"), forced.pairs_for_weights(FOR_WEIGHTS), ids=name_of)
def test_every_kernel_for_weights(emulated_gpu, kernel, problem, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel.name)
    forced.check_weights(kernel, problem, "cpu")
    assert kernel.name in emulated_gpu.launched


@pytest.mark.sweep
@pytest.mark.parametrize("kernel", forced.WITH_ROW_MAX, ids=name_of)
def test_every_kernel_that_gives_the_row_maximum(emulated_gpu, kernel, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel.name)
    forced.check_row_max(kernel, "cpu")
    assert kernel.name in emulated_gpu.launched
