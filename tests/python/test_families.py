"""Which family of GPU kernels serves a problem, on the GPU that this run has or acts as."""

import os

import pytest
import torch

import cattn
from harness.accuracy import relative_l2
from harness.cases import Case
from harness.kernels import ARCHITECTURE, BUILT, HOPPER, PORTABLE, USABLE, Kernel
from harness.modifiers import TOGETHER
from harness.reference import Reference

pytestmark = pytest.mark.gpu

HAS_HOPPER = any(kernel.family == HOPPER for kernel in USABLE)


def test_the_gpu_and_the_family_are_those_asked_for():
    own = "sm_{}{}".format(*torch.cuda.get_device_capability())
    assert cattn.describe("cuda").architecture == (os.environ.get("CATTN_CUDA_ARCH") or own)
    family = HOPPER if HAS_HOPPER else PORTABLE
    assert family == os.environ.get("CATTN_TEST_FAMILY", family)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("modifiers", [{}, TOGETHER], ids=["plain", "modified"])
def test_each_problem_gets_its_family(gpu_dtype, modifiers, backward):
    for dim, value_dim in [(8, 8), (64, 64), (256, 256), (257, 8), (8, 257), (512, 512)]:
        case = Case(
            "cuda", gpu_dtype, queries=99, keys=99, dim=dim, value_dim=value_dim, **modifiers
        )
        kernel = Kernel.named(case.plan(*case.inputs(), backward=backward).kernel)
        if not HAS_HOPPER or gpu_dtype == torch.float32:
            families = [PORTABLE]
        elif max(dim, value_dim) <= 256:
            families = [HOPPER]
        else:
            families = [PORTABLE] if backward else [PORTABLE, HOPPER]
        assert kernel.family in families, f"{kernel.name} serves {case}"
        assert (kernel.case.dtype, kernel.is_backward) == (gpu_dtype, backward)


def test_hoppers_kernels_are_refused_elsewhere(monkeypatch):
    unusable = [kernel for kernel in BUILT if kernel not in USABLE]
    if not unusable:
        pytest.skip(f"every kernel of this build is for {ARCHITECTURE}")
    for kernel in unusable:
        monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel.name)
        with pytest.raises(NotImplementedError, match="cannot run"):
            kernel.plan()


def test_plain_attention_is_not_in_tf32():
    """It is the yardstick for fp32, and TF32 would make it some hundred times as lenient."""
    case = Case("cuda", torch.float32, queries=512, keys=512)
    forward = Reference(case, *case.inputs()).forward
    assert relative_l2(*forward.plain(lambda x: x), forward.out) < 2e-6
