"""Forward mode on a case, and its judgement by the accuracy rule."""

import torch

import cattn
from harness.accuracy import check, expect_none, expect_within, gathering, naming, on_own_cores
from harness.caches import guarded_allocations
from harness.reference import tile_of
from oracle.rule import ratios
from oracle.tangents import Tangents

TANGENTS = ("tq", "tk", "tv", "tbias", "tsinks")


def draw_tangents(case, inputs, names=TANGENTS):
    """Normal ones, by name, for those of the named tensors that the case has."""
    sources = dict(zip("qkv", inputs, strict=True)) | case.modifiers
    sources = {name: sources[name[1:]] for name in names if name[1:] in sources}
    drawn = case.normal([x.shape for x in sources.values()], case.seed + 3000)
    tangents = {name: y.to(x) for (name, x), y in zip(sources.items(), drawn, strict=True)}
    return {name: x.flatten() if name == "tsinks" else x for name, x in tangents.items()}


def push(case, inputs, tangents):
    """cattn's out, lse, tout and tlse, with the batch axis of 1 that packed inputs have here. It is
    one call of cattn_jvp, whose results and workspace arrive full of NaN."""
    tensors = dict(zip("qkv", inputs, strict=True)) | tangents
    if case.packed:
        tensors = {name: x[0] if name[-1] in "qkv" else x for name, x in tensors.items()}
    with naming(case), guarded_allocations(case.device):
        results = cattn.attention_jvp(
            **tensors, **case.options(), out_dtype=case.out_dtype, return_lse=True
        )
    return [x[None] if case.packed else x for x in results]


def check_tangents(case, inputs=None, tangents=None, results=None, *, names=TANGENTS):
    """Judges all four results of `push`, by default with tangents of those names. Returns them."""
    inputs = inputs or case.inputs()
    tangents = draw_tangents(case, inputs, names) if tangents is None else tangents
    out, lse, tout, tlse = results = results or push(case, inputs, tangents)
    check(case, inputs, (out, lse))
    with naming(case), on_own_cores(), gathering() as attempt:
        tile = tile_of(case, *inputs)
        is_unused = ~tile.queries.scatter(tile.queries.used[:, None], False)[..., None]
        estimates = Tangents(tile, tangents).estimates
        for name, got, like in (("tout", tout, out), ("tlse", tlse, lse)):
            assert (got.shape, got.dtype, got.device) == (like.shape, like.dtype, like.device)
            got = got if name == "tout" else got.mT[..., None]
            with attempt():
                expect_none(~got.isfinite(), f"{name} is not finite", got)
                expect_none(is_unused & (got != 0), f"{name} is not 0 for an unused query", got)
                used, estimate = tile.queries.gather(got, tile.heads), estimates[name]
                is_zero = tile.hidden.all(-1, keepdim=True) & (estimate.exact == 0)
                expect_none(is_zero & (used != 0), f"{name} is not 0 where no key is visible", used)
                stored = case.dtype if name == "tout" else torch.float32
                found = ratios(tile.problem, name, estimate, used, stored)
                expect_within(found, f"{name}'s error", used, estimate.exact)
    return results
