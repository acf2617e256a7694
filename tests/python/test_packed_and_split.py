"""Few queries on many keys: a GPU packs a group's heads into a tile's rows, and splits the keys.

tests/c/cuda/test_choice.c shows that such shapes are packed and split.
"""

import pytest
import torch

from harness.accuracy import expect_same_bits
from harness.caches import FP8, Served, Step, check_step
from harness.cases import Case, packing
from harness.fp8 import check_fp8
from harness.kernels import ARCHITECTURE
from harness.modifiers import Pattern
from harness.passes import check_forward, check_passes
from test_true_gradients import check_remainders

FEW = {"batch": 1, "queries": 37, "keys": 4500, "heads": 3, "kv_heads": 1}
OF_FOUR = {"heads": 4, "queries": 40}

FORWARD = {
    "one head": {"heads": 1},
    "unused rows": {"causal": True},
    "most heads": {"heads": 48, "queries": 2, "dim": 128},
    "part of a group": {"heads": 96, "queries": 1, "dim": 128},
    "two groups": {"heads": 4, "kv_heads": 2, "queries": 33, "dim": 80, "value_dim": 24},
    "a window": {"window": (3900, 5), "sinks": Pattern(axes="h")},
    "a short window": {"window": (20, 0), "heads": 8, "queries": 99, "sinks": Pattern(axes="h")},
    "chunks": {"chunk": 4490, "causal": True},
    "no key for some": {"causal": True, "queries": 70, "keys": 50},
    "a negative scale": {"scale": -0.2, "values": "rising"},
    "fp32 output": {"out_dtype": torch.float32, "dim": 192},
    "halves of v": {"dim": 64, "value_dim": 328, "keys": 900},
    "alibi": {"alibi": Pattern(axes="h"), "softcap": 9.0, "causal": True},
    "a mask": OF_FOUR | {"mask": Pattern("tiles", "qk"), "window": (4000, 9)},
    "a mask for each head": OF_FOUR | {"mask": Pattern("tiles"), "queries": 33},
    "a block mask": OF_FOUR | {"block_mask": Pattern("random"), "block": (16, 48), "queries": 33},
    "a bias": OF_FOUR | {"bias": Pattern(axes="hqk"), "keys": 4504, "queries": 33},
    "a bias in fp32": OF_FOUR | {"bias": Pattern("tiles", "qk", fp32=True)},
    "dropout": {"heads": 1, "dropout": 0.3},
    "padded": {"batch": 3, "q_lengths": [37, 0, 20], "k_lengths": [100, 4500, 4400]},
    "packed": {"causal": True} | packing([90, 0, 30, 45], [90, 5, 7000, 0], lead=2, tail=9),
}

# The backward pass splits whichever side is the long one.
MANY = {"queries": 4500, "keys": 50, "heads": 1}
BACKWARD = {
    "many queries": MANY,
    "many queries in a group": MANY | {"heads": 2, "dim": 128, "keys": 7},
    "wide heads": MANY | {"dim": 256, "queries": 2000, "keys": 30},
    "many padded queries": MANY | {"q_lengths": [4100], "k_lengths": [33], "softcap": 9.0},
    "many keys": {"heads": 1, "deterministic": True, "causal": True},
    "many masked keys": {"heads": 1, "mask": Pattern("tiles"), "dropout": 0.2},
}

CHAT = {"queries": (40, 1, 0, 23), "keys": (5000, 300, 9, 60), "heads": 5, "kv_heads": 1}
STEPS = {
    "pages of 16": {},
    "pages of 1": {"page": 1, "dim": 128},
    "pages of 3": {"page": 3, "dim": 40, "window": (4100, 0)},
    "after padding": {"k_starts": (37, 0, 5, 16), "page": 64},
    "a tree": {"tree": 40, "alibi": "sequence"},
    "fp8": {"cache_dtype": FP8, "scales": "sequence", "sinks": True},
    "fp8 by token": {"cache_dtype": FP8, "scales": 1, "page": 2, "dim": 128},
    "a mask": {"heads": 4, "mask": Pattern("tiles", "bqk"), "k_starts": (37, 0, 5, 16)},
}


# Some sequences leave whole tiles, or pieces of them, with no rows or no keys.
BRIEF = {
    "padded": {"queries": 200, "keys": 200, "q_lengths": [3, 200], "k_lengths": [200, 0]},
    "packed": {"causal": True} | packing([130, 0, 2], [90, 5, 100], lead=2, tail=9),
    "split": {"batch": 1, "queries": 70, "keys": 2000, "q_lengths": [33], "k_lengths": [300]},
    "masked": {"queries": 200, "keys": 100, "q_lengths": [70, 9], "mask": Pattern("tiles")},
}


def brief(device, dtype, problem):
    return Case(device, dtype, heads=1, kv_heads=1).but(**BRIEF[problem])


def few(device, dtype, **fields):
    return Case(device, dtype, **FEW).but(**fields)


def chat(device, dtype, **fields):
    return Step(device, dtype, **CHAT, poison=True).but(**fields)


@pytest.mark.parametrize("problem", FORWARD)
def test_forward(gpu_dtype, problem):
    check_forward(few("cuda", gpu_dtype, **FORWARD[problem]))


@pytest.mark.parametrize("problem", BRIEF)
def test_a_brief_ragged_batch(gpu_dtype, problem):
    check_forward(brief("cuda", gpu_dtype, problem))


@pytest.mark.gpu
def test_one_query_on_many_masked_keys_skips_the_hidden_ones():
    case = few("cuda", torch.bfloat16, batch=4, queries=1, keys=60000, mask=Pattern("tiles", "bk"))
    assert ARCHITECTURE != "sm_90" or case.plan(*case.inputs()).kernel.endswith("masked")
    check_forward(case)


@pytest.mark.parametrize("problem", BACKWARD)
def test_backward(gpu_dtype, problem):
    check_passes(few("cuda", gpu_dtype, **BACKWARD[problem]))


@pytest.mark.parametrize("problem", STEPS)
def test_a_cache(gpu_dtype, problem):
    if gpu_dtype != torch.float32 or "fp8" not in problem:
        check_step(chat("cuda", gpu_dtype, **STEPS[problem]))
    else:
        with pytest.raises(NotImplementedError, match="FP8 cache"):
            Served(chat("cuda", gpu_dtype, **STEPS[problem])).call()


@pytest.mark.gpu
@pytest.mark.parametrize("problem", ["unused rows", "halves of v", "packed"])
def test_remainders(problem):
    check_remainders(few("cuda", torch.bfloat16, **FORWARD[problem]))


@pytest.mark.gpu
@pytest.mark.parametrize("scales", ["head", 1])
def test_fp8_queries(scales):
    check_fp8(few("cuda", torch.bfloat16, dim=128), scales)


@pytest.mark.gpu
def test_the_schedulers_splits_repeat_to_the_bit():
    served = Served(chat("cuda", torch.bfloat16, queries=(40, 9) * 6, keys=(5000, 5001) * 6))
    wanted = served.check()
    for _ in range(20):
        expect_same_bits(served.used_only(served.run()), served.used_only(wanted))
