"""Assertions on whole results, by the oracle's accuracy rule, with messages that say where."""

import contextlib
import os

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness import WORKERS
from harness.reference import GradientReference, tile_of
from oracle.passes import Forward
from oracle.rule import lse_ratios, ratios, relative_l2

GRADIENTS = ("dq", "dk", "dv")
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@contextlib.contextmanager
def naming(case):
    """Puts the case into the message of whatever goes wrong, a GPU's fault too."""
    try:
        yield
    except (AssertionError, RuntimeError) as error:
        raise AssertionError(f"{error}\nin {case}").with_traceback(error.__traceback__) from None


@contextlib.contextmanager
def on_own_cores():
    """cattn gets two threads even where that is too many, but the references would only wait."""
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, max(1, len(os.sched_getaffinity(0)) // WORKERS)))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def gathering():
    """Gives `attempt`, a context whose failure is held back, to be reported with the others."""
    failures = []

    @contextlib.contextmanager
    def attempt():
        try:
            yield
        except AssertionError as error:
            failures.append(error)

    yield attempt
    if failures:
        message = "\n".join(map(str, failures))
        raise AssertionError(message).with_traceback(failures[0].__traceback__)


def expect_none(wrong, what, got, wanted=None):
    """Says how many elements are wrong, the range of each of their indices, and the first."""
    __tracebackhide__ = True
    if not wrong.any():
        return
    places = wrong.nonzero()
    first = tuple(places[0].tolist())
    instead = "" if wanted is None else f" for {wanted[first].item()}"
    raise AssertionError(
        f"{what}: {len(places)} of {list(wrong.shape)}, between {places.amin(0).tolist()} and "
        f"{places.amax(0).tolist()}; {list(first)} is {got[first].item()}{instead}"
    )


def bits(tensor):
    return tensor.view(INTEGERS[tensor.element_size()])


def is_stray_nan(tensor):
    """A NaN other than that with which a GPU marks a sequence as out of range."""
    return tensor.isnan() & (bits(tensor) & 0x7FFF != 0x7FE1)


def expect_same_bits(results, wanted):
    """For out, (out, lse), or (dq, dk, dv) and then perhaps dbias and dsinks."""
    __tracebackhide__ = True
    more = ("dsinks" if x.dim() == 1 else "dbias" for x in results[3:])
    names = (*GRADIENTS, *more) if len(results) >= 3 else ("out", "lse")
    for name, got, other in zip(names, results, wanted, strict=False):
        assert (got.shape, got.dtype) == (other.shape, other.dtype)
        expect_none(bits(got) != bits(other), f"bits of {name} differ", got, other)


def expect_within(ratios, what, got, exact):
    """`ratios` are errors over their bounds: one for each element, or one for the whole."""
    __tracebackhide__ = True
    worst = ratios.max().item() if ratios.numel() else 0
    what = f"{what} is {worst:.3g} times its bound"
    assert ratios.dim() or worst <= 1, f"{what}, at a relative L2 of {relative_l2(got, exact):.3g}"
    expect_none(~(ratios <= 1), f"{what}, at [sequence, head, token, ...]", got, exact)


def check_rows(tile, out, lse):
    """Judges a tile's part of a forward pass."""
    forward, stored = Forward(tile), out.dtype
    out, lse = (tile.queries.gather(x, tile.heads) for x in (out, lse.mT[..., None]))
    lse = lse.where(tile.queries.used[:, None, :, None], -torch.inf)
    expect_none(~out.isfinite(), "out is not finite", out, forward.out)
    sees_nothing = tile.hidden.all(-1, keepdim=True)
    expect_none(sees_nothing & (out != 0), "out is not 0 where no key is visible", out)
    with gathering() as attempt:
        with attempt():
            found = lse_ratios(tile.problem, forward.lse, forward.magnitude, lse)
            expect_within(found, "wrong LSE: its error", lse, forward.lse)
        with attempt():
            found = ratios(tile.problem, "out", forward.estimate, out, stored)
            expect_within(found, "out's error", out, forward.out)
    return forward


def check_beside_cudnn(case, inputs, out, exact):
    """A relative L2 error of at most 1.5 times cuDNN's. Each new shape costs cuDNN a build."""
    assert out.numel() >= 4096 and case.queries == case.keys
    q, k, v = (x.transpose(1, 2).repeat_interleave(case.heads // x.shape[2], 1) for x in inputs)
    try:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            theirs = torch.nn.functional.scaled_dot_product_attention(
                *(x.contiguous() for x in (q, k, v)), is_causal=case.causal, scale=case.scale
            )
    except RuntimeError as error:
        pytest.skip(f"the other rules hold, but cuDNN does not take this problem: {error}")
    error, peer = (relative_l2(x, exact) for x in (out.transpose(1, 2), theirs))
    assert error <= 1.5 * peer, f"relative L2 error {error:.3g} > 1.5 * {peer:.3g} (cuDNN)"


def check(case, inputs=None, results=None, *, cudnn=False, dequantized=False):
    """Judges cattn's results for a case, by default on the case's own inputs, and returns them."""
    with naming(case):
        q, _, v = inputs = inputs or case.inputs()
        out, lse = results or case.run(*inputs)
    with naming(case), on_own_cores():
        assert (out.shape, out.dtype) == ((*q.shape[:3], v.shape[3]), case.out_dtype or case.dtype)
        assert (lse.mT.shape, lse.dtype) == (q.shape[:3], torch.float32)
        assert out.device == lse.device == q.device
        tile = tile_of(case, *inputs, dequantized=dequantized)
        is_unused = ~tile.queries.scatter(tile.queries.used[:, None], False)
        expect_none(is_unused[..., None] & (out != 0), "out is not 0 for an unused query", out)
        expect_none(is_unused.mT & (lse != -torch.inf), "wrong LSE for an unused query", lse)
        forward = check_rows(tile, out, lse)
        if cudnn and out.is_cuda and case.dtype != torch.float32:
            check_beside_cudnn(case, inputs, out, forward.out)
    return out, lse


def check_gradients(case, tensors=None, gradients=None, *, whole_rows=True):
    """Judges cattn's gradients, by default for `case.tensors()`, and returns them."""
    with naming(case):
        tensors = tensors or case.tensors()
        gradients = gradients or case.backward(*tensors)
    with naming(case), on_own_cores(), gathering() as attempt:
        reference = GradientReference(case, *tensors, whole_rows)
        sources = [*tensors[:3], *case.differentiated().values()]
        each = gradients, sources, reference.gradients, reference.seen()
        for name, got, source, exact, seen in zip(reference.backward.exact, *each, strict=True):
            assert (got.shape, got.dtype, got.device) == (exact.shape, source.dtype, exact.device)
            with attempt():
                expect_none(~got.isfinite(), f"{name} is not finite", got, exact)
                expect_none(~seen & (got != 0), f"{name} is not 0 where no pair is visible", got)
                estimate, used = reference.backward.estimates[name], reference.gather(name, got)
                found = ratios(reference.tile.problem, name, estimate, used, got.dtype)
                expect_within(found, f"{name}'s error", used, estimate.exact)
    return gradients


def check_both_passes(case):
    inputs = case.inputs()
    check_gradients(case, [*inputs, *check(case, inputs), *case.upstream()])
