"""Sequences of at most 64 tokens, which have GPU kernels of their own."""

import random

import pytest
import torch

import cattn
from harness.cases import Case, packing
from harness.kernels import FOR_SHORT, force, name_of, with_problems
from harness.modifiers import Pattern
from harness.passes import check_passes, check_true_gradients, expect_same_passes, run_passes, train

LENGTHS = random.Random(0).choices([0, 1, 2, 7, 16, 17, 31, 32, 33, 49, 64], k=40)
WINDOWS = {"queries": 49, "keys": 49, "heads": 3, "kv_heads": 3}
SLOPES = Pattern(axes="h")

PROBLEMS = {
    "one token": {"queries": 1, "keys": 1, "heads": 5, "kv_heads": 5},
    "one strip": {"queries": 16, "keys": 13, "causal": True, "heads": 6, "kv_heads": 3},
    "two strips": {"queries": 9, "keys": 32, "heads": 3, "kv_heads": 3, "sinks": SLOPES},
    "the longest": {"queries": 64, "keys": 64, "causal": True, "with_dlse": True},
    "few keys": {"queries": 60, "keys": 3, "causal": True, "scale": -0.3},
    "a window": WINDOWS | {"window": (5, 2), "values": "rising"},
    "no keys": {"queries": 20, "keys": 0},
    "no queries": {"queries": 0, "keys": 20},
    "fp32 output": {"queries": 33, "keys": 40, "out_dtype": torch.float32},
    "padded": WINDOWS | {"batch": 4, "q_lengths": [49, 0, 17, 3], "k_lengths": [1, 49, 0, 33]},
    "packed": {"causal": True} | packing(LENGTHS, lead=3, tail=70),
    "packed with long ones": packing([*LENGTHS, 65, 3, 0, 200], [*LENGTHS[::-1], 3, 65, 90, 200]),
    "a shared bias": WINDOWS | {"bias": Pattern(axes="hqk"), "mask": Pattern("random", "bqk")},
    "a shared bias in one strip": WINDOWS
    | {"queries": 11, "keys": 5, "bias": Pattern(axes="hqk", fp32=True), "dropout": 0.2},
    "a bias for each": WINDOWS
    | {"batch": 3, "bias": Pattern(), "q_lengths": [49, 0, 17], "k_lengths": [20, 49, 49]},
    "a bias over the keys": {"queries": 30, "keys": 30, "bias": Pattern(axes="bk")},
    "modifiers": {"queries": 40, "keys": 50, "softcap": 5.0, "alibi": SLOPES, "dropout": 0.2},
    "a block mask": WINDOWS | {"block_mask": Pattern("random"), "block": (5, 12)},
}


def short_case(base, problem):
    """With more tasks than thread blocks, where the problem does not fix its batch."""
    return base.but(batch=3 * cattn.describe(base.device).processors + 1).but(**PROBLEMS[problem])


def check_kernel(kernel, problem, device):
    case = short_case(kernel.case.but(device=device), problem)
    if len(problem) % 2:
        case = case.but(dim=case.dim - 8, value_dim=case.dim - 24)
    assert case.plan(*case.inputs(), backward=kernel.is_backward).kernel == kernel.name
    check_passes(case)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "problem"),
    with_problems([x for x in FOR_SHORT if x.is_usable], [*PROBLEMS]),
    ids=name_of,
)
def test_every_kernel(kernel, problem, monkeypatch):
    force(kernel, monkeypatch)
    check_kernel(kernel, problem, "cuda")


@pytest.mark.parametrize("problem", ["the longest", "packed", "a shared bias"])
def test_they_are_chosen_and_repeat_to_the_bit(gpu_dtype, problem):
    case = short_case(Case("cuda", gpu_dtype), problem)
    for backward in (False, True):
        kernel = case.plan(*case.inputs(), backward=backward).kernel
        assert ("short" in kernel) == (gpu_dtype != torch.float32)
    case = case.but(deterministic=True)
    expect_same_passes(case, run_passes(case), check_passes(case))


@pytest.mark.parametrize("values", ["offset", "high"])
def test_true_gradients(gpu_dtype, values):
    case = Case("cuda", gpu_dtype, **WINDOWS, values=values)
    check_true_gradients(case, train(case))


@pytest.mark.gpu
def test_a_forced_kernel_refuses_long_sequences(monkeypatch):
    force(FOR_SHORT[0], monkeypatch)
    case = FOR_SHORT[0].case.but(queries=1, keys=65)
    with pytest.raises(NotImplementedError, match="at most 64"):
        case.run(*case.inputs())
