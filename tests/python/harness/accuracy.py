"""The accuracy rules. The reference is fp64 on the same inputs."""

import contextlib
import functools
import math
import os

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness import WORKERS
from harness.reference import GradientReference, Reference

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


def expect_same_bits(results, wanted):
    """For out, (out, lse), or (dq, dk, dv) and then perhaps dbias and dsinks."""
    __tracebackhide__ = True
    more = ("dsinks" if x.dim() == 1 else "dbias" for x in results[3:])
    names = (*GRADIENTS, *more) if len(results) >= 3 else ("out", "lse")
    for name, got, other in zip(names, results, wanted, strict=False):
        assert (got.shape, got.dtype) == (other.shape, other.dtype)
        expect_none(bits(got) != bits(other), f"bits of {name} differ", got, other)


def relative_l2(got, exact):
    error = (got.double() - exact).norm().item()
    return error and error / max(exact.norm().item(), math.ulp(0))


def check_largest_error(name, dtype, got, exact, plain, times, cancellation=0):
    """At most so many times plain's largest error, plus one rounding of the result."""
    plain_error = (plain.double() - exact).abs().max().item()
    limits = torch.finfo(dtype)
    rounding = limits.eps / 2 * max(exact.abs().max().item(), limits.smallest_normal)
    assert math.isfinite(plain_error), "plain attention gives no bound"
    error = (got.double() - exact).abs()
    expect_none(
        error > times * plain_error + rounding + cancellation,
        f"{name}'s error {error.max().item():.3g} > {times} * {plain_error:.3g} (plain) + "
        f"{rounding:.3g} (rounding) + {cancellation:.3g} (cancellation)",
        got,
        exact,
    )


def check_16_bit(case, out, reference):
    plain = reference.plain(case.dtype)
    if not plain.isfinite().all():
        plain = reference.plain(torch.float32).to(case.dtype)
    check_largest_error("out", case.dtype, out, reference.out, plain, 2)


def fp32_bound(case, exact, plain, times=1):
    """Of the relative L2 error. `plain` is called only for inputs that are not normal."""
    if case.values != "normal" or case.scale is not None or case.dout_offset:
        return 4 * relative_l2(plain(), exact)
    bound = times * 2e-6 * max(1, math.sqrt(case.keys / 131072))
    # ALiBi leaves the scores of near keys normal, but a row may see only distant ones.
    return bound if case.alibi is None else max(bound, 4 * relative_l2(plain(), exact))


def check_fp32(case, out, reference):
    error = relative_l2(out, reference.out)
    bound = fp32_bound(case, reference.out, lambda: reference.plain(torch.float32))
    assert error <= bound, f"out's relative L2 error {error:.3g} > {bound:.3g}"


def check_lse(lse, reference):
    assert (lse.shape, lse.dtype) == (reference.lse.shape, torch.float32)
    bound = 2e-6 * (1 + reference.magnitude + reference.lse.abs())
    near = (lse.double() - reference.lse).abs() <= bound
    right = torch.where(reference.lse == -torch.inf, lse == -torch.inf, near)
    expect_none(~right, "wrong LSE at [batch, head, query]", lse, reference.lse)


def check_beside_cudnn(case, out, reference):
    """A relative L2 error of at most 1.5 times cuDNN's. Each new shape costs cuDNN a build."""
    assert out.numel() >= 4096 and case.queries == case.keys
    try:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            theirs = torch.nn.functional.scaled_dot_product_attention(
                *(x.contiguous() for x in reference.inputs), is_causal=case.causal, scale=case.scale
            )
    except RuntimeError as error:
        pytest.skip(f"the other rules hold, but cuDNN does not take this problem: {error}")
    error, peer = (relative_l2(x, reference.out) for x in (out, theirs.transpose(1, 2)))
    assert error <= 1.5 * peer, f"relative L2 error {error:.3g} > 1.5 * {peer:.3g} (cuDNN)"


def check(case, inputs=None, results=None, *, cudnn=False):
    """Judges cattn's results for a case, by default on the case's own inputs, and returns them."""
    with naming(case):
        inputs = inputs or case.inputs()
        out, lse = results or case.run(*inputs)
    with naming(case), on_own_cores():
        reference = Reference(case, *inputs)
        assert (out.shape, out.dtype) == (reference.out.shape, case.out_dtype or case.dtype)
        assert out.device == lse.device == inputs[0].device
        expect_none(~out.isfinite(), "out is not finite", out, reference.out)
        sees_nothing = ~reference.seeing_queries()
        expect_none(sees_nothing & (out != 0), "out is not 0 where no key is visible", out)
        with gathering() as attempt:
            with attempt():
                check_lse(lse, reference)
            with attempt():
                if out.numel():
                    rule = check_fp32 if case.dtype == torch.float32 else check_16_bit
                    rule(case, out, reference)
        if cudnn and out.is_cuda and case.dtype != torch.float32:
            check_beside_cudnn(case, out, reference)
    return out, lse


def check_gradient(case, index, got, reference, plain):
    """Of one of the reference's gradients. `plain` gives all of plain attention's, for a dtype."""
    name, exact = reference.names[index], reference.gradients[index]
    cancellation = reference.cancellation[index]
    if case.dtype != torch.float32:
        theirs = plain(case.dtype)[index]
        if not theirs.isfinite().all():
            theirs = plain(torch.float32)[index].to(got.dtype)
        check_largest_error(name, got.dtype, got, exact, theirs, 3, cancellation)
    elif exact.abs().max() <= cancellation:
        # Rows of one key have a gradient of 0, to which no error can be relative.
        check_largest_error(name, case.dtype, got, exact, exact, 0, cancellation)
    else:
        error = relative_l2(got, exact)
        bound = fp32_bound(case, exact, lambda: plain(torch.float32)[index], 5)
        if name not in GRADIENTS:  # perhaps a single sum, of terms that mostly cancel
            bound += cancellation / exact.norm().item()
        assert error <= bound, f"{name}'s relative L2 error {error:.3g} > {bound:.3g}"


def check_gradients(case, tensors=None, gradients=None, *, whole_rows=True):
    """Judges cattn's gradients, by default for `case.tensors()`, and returns them."""
    with naming(case):
        tensors = tensors or case.tensors()
        gradients = gradients or case.backward(*tensors)
    with naming(case), on_own_cores(), gathering() as attempt:
        reference = GradientReference(case, *tensors)
        plain = functools.cache(lambda dtype: reference.plain(dtype, whole_rows))
        dtypes = [case.dtype] * 3 + [x.dtype for x in case.differentiated().values()]
        for index, (got, seen) in enumerate(zip(gradients, reference.seen(), strict=True)):
            name, exact = reference.names[index], reference.gradients[index]
            assert (got.shape, got.dtype, got.device) == (exact.shape, dtypes[index], exact.device)
            with attempt():
                expect_none(~got.isfinite(), f"{name} is not finite", got, exact)
                expect_none(~seen & (got != 0), f"{name} is not 0 where no pair is visible", got)
                if got.numel():
                    check_gradient(case, index, got, reference, plain)
    return gradients
