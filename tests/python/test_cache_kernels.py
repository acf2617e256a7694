"""Each GPU kernel that can read a KV cache, in turn."""

import pytest
import torch

import cattn
from harness.caches import BATCHES, FP8, LATENT, Served, Step, left_padding
from harness.kernels import EVERY, HOPPER, PORTABLE, force, name_of, with_problems

pytestmark = pytest.mark.gpu

FORWARD = [kernel for kernel in EVERY if kernel.is_usable and not kernel.is_backward]
TAKE_PAGES = [
    kernel
    for kernel in FORWARD
    if kernel.takes_only_caches or (kernel.family, kernel.features) == (PORTABLE, "modified")
]
OF_HOPPER = [kernel for kernel in TAKE_PAGES if kernel.family == HOPPER]
HOPPERS_DECODE = [kernel for kernel in OF_HOPPER if kernel.part == "decode"]
PORTABLE_ONES = [kernel for kernel in TAKE_PAGES if kernel.family == PORTABLE]

PROBLEMS = {
    "pages of 16": {},
    "pages of 64": {"page": 64, "layout": "heads_first"},
    "pages of 8": {"page": 8, "causal": False},
    "pages of 24": {"page": 24, "form": "left padded"},
    "poison": {"page": 256, "poison": True},
    "poison in small pages": {"poison": True},
    "freed pages": {"window": (70, 0), "poison": True},
    "left padding": {"k_starts": left_padding(BATCHES["mixed"]["keys"]), "poison": True},
    "one long row": {"queries": (2,), "keys": (3001,), "sinks": True},
    "many tiles": {"queries": (1, 40) * 50, "keys": (33, 50) * 50},
}
PORTABLE_PROBLEMS = {
    "pages of 1": {"page": 1},
    "pages of 3": {"page": 3, "poison": True},
    "contiguous": {"page": None},
    "cache rows": {"page": None, "cache_rows": True},
    "tree": {"tree": 40},
    "modifiers": {"softcap": 5.0, "alibi": "sequence", "sinks": True},
    "fp8": {"cache_dtype": FP8, "scales": "sequence"},
    "fp8 and poison": {"cache_dtype": FP8, "scales": "head", "poison": True, "window": (70, 0)},
    "fp8 by token": {"cache_dtype": FP8, "scales": 1, "poison": True, "window": (70, 0)},
    "fp8 in blocks": {"cache_dtype": FP8, "scales": 16, "page": 24, "softcap": 5.0, "tree": 40},
}


def step_for(kernel, **fields):
    case = kernel.case
    step = Step("cuda", case.dtype, **BATCHES["mixed"], dim=case.dim, value_dim=case.value_dim)
    if case.dim == LATENT["dim"]:
        step = step.but(**LATENT, heads=24 if kernel.family == HOPPER else 6)
    return step.but(**fields)


@pytest.mark.parametrize(("kernel", "problem"), with_problems(TAKE_PAGES, [*PROBLEMS]), ids=name_of)
def test_every_kernel_that_takes_pages(kernel, problem, monkeypatch):
    force(kernel, monkeypatch)
    Served(step_for(kernel, **PROBLEMS[problem])).check()


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (kernel, problem)
        for kernel, problem in with_problems(PORTABLE_ONES, [*PORTABLE_PROBLEMS])
        if "fp8" not in problem or "fp32" not in kernel.name
    ],
    ids=name_of,
)
def test_what_only_the_portable_kernels_take(kernel, problem, monkeypatch):
    force(kernel, monkeypatch)
    Served(step_for(kernel, **PORTABLE_PROBLEMS[problem])).check()


@pytest.mark.parametrize("problem", ["pages of 3", "fp8"])
@pytest.mark.parametrize("kernel", OF_HOPPER, ids=name_of)
def test_hoppers_kernels_refuse_those(kernel, problem, monkeypatch):
    force(kernel, monkeypatch)
    with pytest.raises(NotImplementedError, match=kernel.name):
        Served(step_for(kernel, **PORTABLE_PROBLEMS[problem])).call()


@pytest.mark.parametrize("problem", ["contiguous", "cache rows", "tree", "modifiers"])
@pytest.mark.parametrize("kernel", HOPPERS_DECODE, ids=name_of)
def test_hoppers_decode_kernel_takes_these(kernel, problem, monkeypatch):
    force(kernel, monkeypatch)
    Served(step_for(kernel, **PORTABLE_PROBLEMS[problem])).check()


@pytest.mark.alone
@pytest.mark.parametrize("kernel", HOPPERS_DECODE, ids=name_of)
def test_hoppers_decode_kernel_sets_long_sums_aside(kernel, monkeypatch):
    """With a tile for each multiprocessor, no row is split."""
    force(kernel, monkeypatch)
    tiles = cattn.describe("cuda").processors
    Served(step_for(kernel, queries=(tiles,), keys=(66000,), heads=33, page=64)).check()


@pytest.mark.parametrize(
    "kernel", [x for x in FORWARD if x not in TAKE_PAGES and "fp16" not in x.name], ids=name_of
)
def test_the_other_kernels_read_a_contiguous_cache(kernel, monkeypatch):
    force(kernel, monkeypatch)
    starts = left_padding(BATCHES["mixed"]["keys"])
    Served(step_for(kernel, page=None, k_starts=starts, poison=True)).check()


@pytest.mark.parametrize("kernel", [x for x in TAKE_PAGES if x.takes_only_caches], ids=name_of)
def test_a_kernel_for_caches_refuses_other_keys(kernel, monkeypatch):
    force(kernel, monkeypatch)
    case = kernel.case.but(queries=1, keys=1, dim=64, value_dim=64)
    with pytest.raises(NotImplementedError, match=kernel.name):
        case.run(*case.inputs())


@pytest.mark.parametrize("kernel", [x for x in PORTABLE_ONES if x.case.dim >= 512], ids=name_of)
def test_warps_that_share_a_row_find_the_same_weights(kernel, monkeypatch):
    """Each has its own columns of the values. If those are alike, so are its outputs."""
    force(kernel, monkeypatch)
    step = step_for(kernel, latent=False, out_dtype=torch.float32)
    drawn = Served(step)
    served = Served(step, (drawn.q, drawn.k, drawn.v[..., :64].repeat(1, 1, 8)))
    out = served.check()[0].unflatten(-1, (8, 64))
    assert torch.equal(out, out[..., :1, :].expand_as(out))
