"""The accuracy rules. The reference is fp64 on the same inputs."""

import contextlib
import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.reference import Reference

INTEGERS = {2: torch.int16, 4: torch.int32}


@contextlib.contextmanager
def naming(case):
    """Puts the case into the message of whatever goes wrong, a GPU's fault too."""
    try:
        yield
    except (AssertionError, RuntimeError) as error:
        raise AssertionError(f"{error}\nin {case}").with_traceback(error.__traceback__) from None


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
    __tracebackhide__ = True
    for name, got, other in zip(("out", "lse"), results, wanted, strict=False):
        assert (got.shape, got.dtype) == (other.shape, other.dtype)
        expect_none(bits(got) != bits(other), f"bits of {name} differ", got, other)


def relative_l2(got, exact):
    error = (got.double() - exact).norm().item()
    return error and error / max(exact.norm().item(), math.ulp(0))


def check_16_bit(case, out, reference):
    """At most twice plain's largest error, plus one rounding of the result."""
    plain = reference.plain(case.dtype)
    if not plain.isfinite().all():
        plain = reference.plain(torch.float32).to(case.dtype)
    plain_error = (plain.double() - reference.out).abs().max().item()
    limits = torch.finfo(case.dtype)
    rounding = limits.eps / 2 * max(reference.out.abs().max().item(), limits.smallest_normal)
    assert math.isfinite(plain_error), "plain attention gives no bound"
    error = (out.double() - reference.out).abs()
    expect_none(
        error > 2 * plain_error + rounding,
        f"error {error.max().item():.3g} > 2 * {plain_error:.3g} (plain) + {rounding:.3g}",
        out,
        reference.out,
    )


def check_fp32(case, out, reference):
    error = relative_l2(out, reference.out)
    if case.values == "normal" and case.scale is None:
        bound = 2e-6 * max(1, math.sqrt(case.keys / 131072))
    else:
        bound = 4 * relative_l2(reference.plain(torch.float32), reference.out)
    assert error <= bound, f"relative L2 error {error:.3g} > {bound:.3g}"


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
        reference = Reference(case, *inputs)
        assert (out.shape, out.dtype) == (reference.out.shape, case.out_dtype or case.dtype)
        assert out.device == lse.device == inputs[0].device
        expect_none(~out.isfinite(), "out is not finite", out, reference.out)
        sees_nothing = (reference.lse == -torch.inf).mT[..., None]
        expect_none(sees_nothing & (out != 0), "out is not 0 where no key is visible", out)
        check_lse(lse, reference)
        if out.numel():
            (check_fp32 if case.dtype == torch.float32 else check_16_bit)(case, out, reference)
        if cudnn and out.is_cuda:
            check_beside_cudnn(case, out, reference)
    return out, lse
