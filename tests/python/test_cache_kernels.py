"""Each GPU kernel that can read a KV cache, in turn."""

import pytest
import torch

import cattn
from harness.caches import BATCHES, FP8, LATENT, Served, Step, left_padding
from harness.kernels import EVERY, HOPPER, PORTABLE, force, name_of, with_problems
from harness.modifiers import Pattern

pytestmark = pytest.mark.gpu

FORWARD = [kernel for kernel in EVERY if kernel.is_usable and not kernel.is_backward]
TAKE_PAGES = [kernel for kernel in FORWARD if kernel.takes_pages]
OF_HOPPER = [kernel for kernel in TAKE_PAGES if kernel.family == HOPPER]
HOPPERS_DECODE = [kernel for kernel in OF_HOPPER if kernel.part == "decode"]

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

# What a kernel must provide for each of the further problems, and their fields.
BY_FEATURES = {
    "pages of 1": (set(), {"page": 1}),
    "pages of 3": (set(), {"page": 3, "poison": True}),
    "contiguous": (set(), {"page": None}),
    "cache rows": (set(), {"page": None, "cache_rows": True}),
    "tree": ({"masked"}, {"tree": 40}),
    "a mask": ({"masked"}, {"mask": Pattern("tiles", "bqk", spare=9), "poison": True}),
    "masks and a window": (
        {"masked"},
        {"mask": Pattern("tiles"), "block_mask": Pattern("random"), "block": (16, 48), "tree": 9}
        | PROBLEMS["freed pages"],
    ),
    "a mask over padded rows": (
        {"masked"},
        {"mask": Pattern("tiles"), "page": None, "chunk": 128, **PROBLEMS["left padding"]},
    ),
    "a mask over padded pages": (
        {"masked"},
        {"mask": Pattern("tiles"), **PROBLEMS["left padding"]},
    ),
    "a bias": ({"modified"}, {"bias": Pattern("tiles", "hqk", spare=4), "page": 8, "poison": True}),
    "a soft cap": ({"capped"}, {"softcap": 5.0, "sinks": True}),
    "modifiers": ({"modified"}, {"softcap": 5.0, "alibi": "sequence", "sinks": True}),
    "modifiers after padding": (
        {"modified"},
        {"alibi": "head", "tree": 9, **PROBLEMS["left padding"]},
    ),
    "fp8": ({"fp8"}, {"cache_dtype": FP8, "scales": "sequence"}),
    "fp8 and poison": ({"fp8"}, {"cache_dtype": FP8, "scales": "head", **PROBLEMS["freed pages"]}),
    "fp8 by token": ({"fp8"}, {"cache_dtype": FP8, "scales": 1, **PROBLEMS["freed pages"]}),
    "fp8 with modifiers": (
        {"fp8", "modified"},
        {"cache_dtype": FP8, "scales": "sequence", "softcap": 5.0, "alibi": "head"},
    ),
    "fp8 under a mask": (
        {"fp8", "masked"},
        {"cache_dtype": FP8, "scales": 1, "mask": Pattern("tiles", "bqk"), "poison": True},
    ),
    "fp8 in blocks": (
        {"fp8", "modified"},
        {"cache_dtype": FP8, "scales": 16, "page": 24, "softcap": 5.0, "tree": 40},
    ),
}


def takes(kernel, problem):
    provided = {"masked": kernel.score not in ("plain", "capped"), "fp8": kernel.takes_fp8_caches}
    provided |= {"modified": kernel.takes_modifiers, "capped": kernel.score == "capped"}
    return all(provided.get(x, x in kernel.features) for x in BY_FEATURES[problem][0])


def step_for(kernel, **fields):
    case = kernel.case
    step = Step("cuda", case.dtype, **BATCHES["mixed"], dim=case.dim, value_dim=case.value_dim)
    if case.dim == LATENT["dim"]:
        heads = 24 if kernel.family == HOPPER else 6
        step = step.but(**LATENT | {"value_dim": case.value_dim}, heads=heads)
    if "dequant" in kernel.features:
        step = step.but(cache_dtype=FP8, scales="head")
    return step.but(**fields)


@pytest.mark.parametrize(("kernel", "problem"), with_problems(TAKE_PAGES, [*PROBLEMS]), ids=name_of)
def test_every_kernel_that_takes_pages(kernel, problem, monkeypatch):
    force(kernel, monkeypatch)
    Served(step_for(kernel, **PROBLEMS[problem])).check()


FURTHER = [pair for pair in with_problems(TAKE_PAGES, [*BY_FEATURES]) if takes(*pair)]


@pytest.mark.parametrize(("kernel", "problem"), FURTHER, ids=name_of)
def test_each_takes_what_it_has_the_features_for(kernel, problem, monkeypatch):
    force(kernel, monkeypatch)
    Served(step_for(kernel, **BY_FEATURES[problem][1])).check()


@pytest.mark.parametrize("kernel", OF_HOPPER, ids=name_of)
def test_hoppers_kernels_refuse_the_rest(kernel, monkeypatch):
    force(kernel, monkeypatch)
    for problem in ("fp8", "modifiers"):
        if not takes(kernel, problem):
            with pytest.raises(NotImplementedError, match=kernel.name):
                Served(step_for(kernel, **BY_FEATURES[problem][1])).call()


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


@pytest.mark.parametrize(
    "kernel", [x for x in TAKE_PAGES if x.family == PORTABLE and x.case.dim >= 512], ids=name_of
)
def test_warps_that_share_a_row_find_the_same_weights(kernel, monkeypatch):
    """Each has its own columns of the values. If those are alike, so are its outputs."""
    force(kernel, monkeypatch)
    step = step_for(kernel, latent=False, out_dtype=torch.float32)
    drawn = Served(step)
    served = Served(step, (drawn.q, drawn.k, drawn.v[..., :64].repeat(1, 1, 8)))
    out = served.check()[0].unflatten(-1, (8, 64))
    assert torch.equal(out, out[..., :1, :].expand_as(out))
