"""Each GPU kernel for tangents and statistics in turn."""

import pytest

from harness.busy import busy_case
from harness.caches import FP8
from harness.kernels import EVERY, FOR_JVP, FOR_WEIGHTS, force, name_of, with_problems
from harness.modifiers import TOGETHER
from harness.statistics import check_statistics, check_step_statistics
from harness.tangents import check_tangents
from test_cache_kernels import step_for

pytestmark = pytest.mark.gpu

PROBLEMS = ["causal", "window", "padded", "packed", "narrow", "rising"]
WITH_ROW_MAX = [kernel for kernel in EVERY if kernel.gives_row_max]


def usable(kernels):
    return [kernel for kernel in kernels if kernel.is_usable]


def pairs_for_weights(kernels):
    return with_problems(kernels, PROBLEMS[1:5]) + [(kernel, "cache") for kernel in kernels]


def case_for(kernel, problem, device):
    case = busy_case(problem, kernel.case.but(device=device), *kernel.tile)
    is_modified = kernel.takes_modifiers and problem in ("padded", "packed")
    return case.but(**TOGETHER) if is_modified else case


def check_weights(kernel, problem, device):
    if problem != "cache":
        check_statistics(case_for(kernel, problem, device))
        return
    storage = {"cache_dtype": FP8, "scales": 1} if kernel.takes_fp8_caches else {}
    check_step_statistics(step_for(kernel, poison=True, **storage).but(device=device))


def check_row_max(kernel, device):
    if kernel.takes_only_caches:
        check_step_statistics(step_for(kernel).but(device=device), [0])
        return
    case = kernel.case.but(device=device, batch=1, heads=2, kv_heads=1, queries=70)
    for values in ("normal", "low"):
        check_statistics(case.but(keys=7 * kernel.tile[1], values=values), queries=[0])


@pytest.mark.parametrize(
    ("kernel", "problem"), with_problems(usable(FOR_JVP), PROBLEMS), ids=name_of
)
def test_every_jvp_kernel(kernel, problem, monkeypatch):
    force(kernel, monkeypatch)
    check_tangents(case_for(kernel, problem, "cuda"))


@pytest.mark.parametrize(("kernel", "problem"), pairs_for_weights(usable(FOR_WEIGHTS)), ids=name_of)
def test_every_kernel_for_weights(kernel, problem, monkeypatch):
    force(kernel, monkeypatch)
    check_weights(kernel, problem, "cuda")


@pytest.mark.parametrize("kernel", usable(WITH_ROW_MAX), ids=name_of)
def test_every_kernel_that_gives_the_row_maximum(kernel, monkeypatch):
    force(kernel, monkeypatch)
    check_row_max(kernel, "cuda")
