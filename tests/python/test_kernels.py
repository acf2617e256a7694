"""Each GPU kernel in turn, and each CPU level, on problems that keep every processor busy."""

import os
import pathlib
import random
import re
import subprocess
import sys

import pytest
import torch

import cattn
from harness.accuracy import check
from harness.c_call import Call
from harness.cases import Case, packing

GPU_KERNELS = [name for name in cattn.kernels("cuda") if name.startswith("sm90_forward")]
CPU_LEVELS = ["portable", "avx2", "avx512", "avx512-bf16"]
PROBLEMS = [
    "dense",
    "causal",
    "window",
    "chunk",
    "padded",
    "packed",
    "fp32_out",
    "no_keys",
    "narrow",
    "rising",
]


def busy_case(problem, base, tile_queries, tile_keys):
    """About four tiles of queries for each processor, so that a persistent kernel carries its
    pipeline from one tile to the next, and more tiles of keys than a pipeline has stages."""
    queries, keys = 3 * tile_queries + 37, 5 * tile_keys + 19
    heads = 2 * (cattn.describe(base.device).processors // 6 + 1)
    base = base.but(batch=3, queries=queries, keys=keys, heads=heads, kv_heads=heads // 2)
    edges = [0, 1, tile_queries, tile_queries + 1, tile_keys - 1, 2 * tile_keys, queries, keys]
    sizes = random.Random(0).sample(edges * 2, 16)
    fields = {
        "dense": {},
        "causal": {"causal": True, "queries": keys + tile_queries + 5},
        "window": {"window": (tile_keys + 9, 30), "kv_heads": heads},
        "chunk": {"chunk": 2 * tile_keys - 7, "causal": True},
        "padded": {"q_lengths": [queries, 5, tile_queries], "k_lengths": [tile_keys + 1, keys, 0]},
        "packed": {"causal": True} | packing(sizes[:10], sizes[6:], lead=1, tail=150),
        "fp32_out": {"out_dtype": torch.float32, "causal": True},
        "no_keys": {"keys": 0},
        "narrow": {"dim": base.dim - 8, "value_dim": base.value_dim - 24, "keys": tile_keys - 3},
        "rising": {"values": "rising"},
    }
    return base.but(**fields[problem])


def check_between_guards(case, inputs):
    check(case, inputs, Call(case, inputs).results())


@pytest.mark.gpu
@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("kernel", GPU_KERNELS)
def test_every_gpu_kernel(kernel, problem, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel)
    sizes = re.search(r"_d(\d+)_v(\d+)_q(\d+)_k(\d+)", kernel).groups()
    dim, value_dim, tile_queries, tile_keys = map(int, sizes)
    dtype = torch.bfloat16 if "_bf16_" in kernel else torch.float16
    base = Case("cuda", dtype, dim=dim, value_dim=value_dim)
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
    own = cattn.describe("cpu").architecture
    if CPU_LEVELS.index(level) >= CPU_LEVELS.index(own):
        pytest.skip(f"{level} is not below this run's {own}")
    folder = pathlib.Path(__file__).parent
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", "quick and not gpu"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *options, folder],
        env=os.environ | {"CATTN_CPU_LEVEL": level},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
