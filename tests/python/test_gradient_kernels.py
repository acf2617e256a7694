"""Each GPU kernel of the backward pass in turn, on problems that keep every processor busy."""

import time

import pytest
import torch

import cattn
from harness.accuracy import check, check_gradients, expect_same_bits, naming
from harness.busy import PROBLEMS, busy_case
from harness.c_call import BackwardCall
from harness.cases import KINDS, Case
from harness.kernels import USABLE, force, name_of, with_problems

GPU_KERNELS = [kernel for kernel in USABLE if kernel.is_backward]


def check_between_guards(problem, base, tile_queries, tile_keys):
    case = busy_case(problem, base, tile_queries, tile_keys)
    case = case.but(with_dlse=problem in ("window", "packed"))
    tensors = case.tensors()
    assert case.plan(*tensors[:3], backward=True).kernel in cattn.kernels(case.device)
    with naming(case):
        gradients = BackwardCall(case, tensors).results()
    check_gradients(case, tensors, gradients)
    if case.deterministic:
        with naming(case):
            expect_same_bits(case.backward(*tensors), gradients)


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "problem"), with_problems(GPU_KERNELS, PROBLEMS), ids=name_of)
def test_every_gpu_kernel(kernel, problem, monkeypatch):
    force(kernel, monkeypatch)
    base = kernel.case.but(deterministic=kernel.part != "backward_dqkv")
    check_between_guards(problem, base, *kernel.tile)


@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_chosen_kernels(target, problem):
    base = Case(*target, value_dim=64)
    plan = base.plan(*base.inputs(), backward=True)
    check_between_guards(problem, base, min(plan.tile_queries, 192), min(plan.tile_keys, 192))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", GPU_KERNELS, ids=name_of)
def test_a_forced_kernel_that_cannot_serve_is_refused(kernel, monkeypatch):
    force(kernel, monkeypatch)
    base = kernel.case.but(queries=1, keys=1)
    cases = [base.but(dtype=torch.float16 if base.dtype == torch.bfloat16 else torch.bfloat16)]
    for case in cases + [base.but(deterministic=True)] * (kernel.part == "backward_dqkv"):
        tensors = case.tensors()
        with pytest.raises(NotImplementedError):
            case.backward(*tensors)


@pytest.mark.parametrize(
    "count", [*(pytest.param(x, marks=pytest.mark.sweep) for x in (1, 20, 129)), 10**6]
)
@pytest.mark.parametrize("kind", ["causal", "padded", "packed"])
def test_spare_multiprocessors(device, kind, count, spare):
    spare(count)
    assert cattn.get_spare_multiprocessors() == count
    case = Case(device, torch.bfloat16, heads=64 if device == "cuda" else 2, **KINDS[kind])
    tensors = case.tensors()
    check(case, tensors[:3], tensors[3:5])
    check_gradients(case, tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.alone
def test_spare_multiprocessors_serve_another_stream(backward, spare):
    """Another stream gets in before the first kernel ends, though more wait behind that one."""
    case = Case("cuda", torch.bfloat16, batch=1, queries=2**17, keys=2**17, heads=16, kv_heads=16)
    case = case.but(deterministic=True)
    tensors, other, small = case.tensors(), torch.cuda.Stream(), torch.ones(8, device="cuda")
    start, served, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    spare(8)
    for _ in range(2):  # the first time loads kernels and fills the allocator
        torch.cuda.synchronize()
        start.record()
        for _ in range(2):
            case.backward(*tensors) if backward else case.run(*tensors[:3])
        end.record()
        time.sleep(0.005)
        with torch.cuda.stream(other):
            small.add_(1)
            served.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(served) < start.elapsed_time(end) / 5
