"""Score and mask functions for tests, and the judgement of a call that has them.

A GPU compiles each function for each kernel, which takes a second or two. So most tests share the
one pair of `table_and_documents`.
"""

import torch

import cattn
from harness.accuracy import check_rows, expect_none, expect_within, gathering, on_own_cores
from oracle import Problem
from oracle.passes import Backward
from oracle.rule import ratios
from oracle.tile import Tile

HEADS, KV_HEADS, DIM, REACH = 4, 2, 64, 20


def normal(device, dtype, *shape, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def draw(device, dtype, batch=(2,), queries=150, keys=None, dim=DIM):
    """q, k and v, which require gradients."""
    sizes = (queries, HEADS), (keys or queries, KV_HEADS), (keys or queries, KV_HEADS)
    return [
        normal(device, dtype, *batch, *size, dim, seed=seed).requires_grad_()
        for seed, size in enumerate(sizes)
    ]


def relative(table):
    return lambda score, b, h, q, k: score + table[h, (q - k).clamp(-REACH, REACH) + REACH]


def same_document(document):
    return lambda b, h, q, k: document[b, q] == document[b, k]


def new_table(device, seed=0):
    return normal(device, torch.float32, HEADS, 2 * REACH + 1, seed=seed).requires_grad_()


def new_documents(device, batch=3, tokens=400):
    """Those of the second sequence fill whole tiles."""
    lengths = torch.tensor([37, 140, 61])[:batch, None]
    return (torch.arange(tokens) // lengths).to(device)


def table_and_documents(device):
    """The options of a call, and the tensors that are learned."""
    table = new_table(device)
    return {"score_mod": relative(table), "mask_mod": same_document(new_documents(device))}, [table]


def tile_of(q, k, v, options, captured=()):
    stated = {name: x for name, x in options.items() if name != "deterministic"}
    if "q_offsets" in stated and not stated.get("has_cache"):
        stated.setdefault("k_offsets", stated["q_offsets"])
    return Tile(Problem(q, k, v, captured=captured, **stated))


def check_forward(tile, out, lse):
    with on_own_cores():
        return check_rows(tile, out.detach(), lse.detach())


def check_gradients(tile, forward, dout, gradients):
    """They are dq, dk, dv, and those of all that the problem learns."""
    dout, names = tile.queries.gather(dout, tile.heads), list(tile.problem.learned)
    with on_own_cores(), gathering() as attempt:
        given = forward.out, forward.lse, dout, torch.zeros_like(forward.lse)
        estimates = Backward(tile, *given, names).estimates
        for (name, estimate), got in zip(estimates.items(), gradients, strict=True):
            tokens = tile.queries if name == "dq" else tile.keys
            used = got.double() if name in names else tokens.gather(got, slice(None))
            used = tile.select(used) if name == "dbias" else used
            with attempt():
                expect_none(~got.isfinite(), f"{name} is not finite", got)
                found = ratios(tile.problem, name, estimate, used, got.dtype)
                expect_within(found, f"{name}'s error", used, estimate.exact)


def check_passes(inputs, options, captured=(), attend=None):
    """Judges both passes under autograd, and gives the output and the gradients."""
    attend = attend or (cattn.packed_attention if "q_offsets" in options else cattn.attention)
    out, lse = attend(*inputs, return_lse=True, **options)
    tile = tile_of(*inputs, options, captured)
    forward, dout = check_forward(tile, out, lse), normal(out.device, out.dtype, *out.shape, seed=9)
    gradients = torch.autograd.grad(out, [*inputs, *tile.problem.learned.values()], dout)
    check_gradients(tile, forward, dout, gradients)
    return out, *gradients
