"""The accuracy rule, which docs/semantics.md states. `cattn check` follows it too."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .problem import Problem


class Estimate(NamedTuple):
    """Elements of one result, each a sum of terms, and what says how far each may be off."""

    exact: Tensor
    plain: Tensor  # from matmul, softmax, matmul in the problem's dtype
    squares: Tensor  # the sum of the squares of the terms, whose roundings add up at random
    slack: Tensor  # what it may lose to cancellation, however the rest is rounded

    @staticmethod
    def joined(parts: Sequence["Estimate"]) -> "Estimate":
        return Estimate(*(torch.cat([x.flatten() for x in xs]) for xs in zip(*parts, strict=True)))

    @staticmethod
    def summed(parts: Sequence["Estimate"]) -> "Estimate":
        return Estimate(*(torch.stack(xs).sum(0) for xs in zip(*parts, strict=True)))


def roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding."""
    return torch.finfo(dtype).eps / 2


def _rounding(exact: Tensor, dtype: torch.dtype) -> Tensor:
    return roundoff(dtype) * exact.abs().clamp(min=torch.finfo(dtype).smallest_normal)


def relative_l2(got: Tensor, exact: Tensor) -> float:
    error = float((got.double() - exact).norm())
    return error and error / max(float(exact.norm()), math.ulp(0))


def needs_plain(problem: Problem) -> bool:
    # ALiBi leaves the scores of near keys normal, but a row may see only distant ones.
    is_normal = problem.normal and problem.scale is None and problem.alibi is None
    return problem.dtype != torch.float32 or not is_normal or problem.score_mod is not None


def _bound_in_16_bits(
    estimate: Estimate, dtype: torch.dtype, stored: torch.dtype, times: int
) -> Tensor:
    """So many times plain attention's largest error, plus one rounding of the result.

    That alone lets the errors of large rows, such as the first causal ones, excuse anything in
    small rows. So it must hold a second time with each error relative to its element's size, which
    is the L2 norm of its terms. Few elements may leave plain's relative error small by luck, so it
    counts as at least two roundings: the bound is then over six deviations of a sum in which each
    term is rounded twice.
    """
    exact, plain, squares, slack = estimate
    plain_error = (plain - exact).abs()
    if not plain_error.isfinite().all():
        raise ValueError("plain attention is not finite, so it gives no bound")
    rounding = _rounding(exact, stored)
    overall = times * plain_error.max() + rounding.max() + slack.max()
    # Below the normal range an error shrinks no further, and in fp32 it may be the whole number.
    least = max(torch.finfo(dtype).smallest_normal, torch.finfo().smallest_normal / roundoff(dtype))
    size = (squares + exact**2).sqrt() + least
    relative = ((plain_error - rounding).div_(size).max()).clamp(min=2 * roundoff(dtype))
    return (times * relative * size + rounding + slack).clamp(max=overall)


def _bound_in_fp32(problem: Problem, name: str, estimate: Estimate) -> float:
    """Of the relative L2 error."""
    exact, plain, _, slack = estimate
    bound = 4 * relative_l2(plain, exact)
    if problem.normal and problem.scale is None:
        growth = math.sqrt(int(problem.keys.lengths.max()) / 131072)
        bound = max(bound, (2e-6 if name == "out" else 1e-5) * max(1, growth))
    if name in problem.learned:  # perhaps a single sum, of terms that mostly cancel
        bound += float(slack.max() / exact.norm())
    return bound


def ratios(
    problem: Problem, name: str, estimate: Estimate, got: Tensor, stored: torch.dtype
) -> Tensor:
    """Each error of `got`, which was stored in that dtype, over its bound: at most 1 passes.

    fp32 is judged as a whole, and has one ratio.
    """
    exact, plain, _, slack = estimate
    if problem.dtype == torch.float32 != stored:  # the gradient of a 16-bit tensor
        rounding = _rounding(exact, stored)
        got, plain = (x - (x - exact).clamp(-rounding, rounding) for x in (got, plain))
        if name not in ("dk", "dv"):  # of which plain's stay in fp32, with no rounding to forgive
            estimate = estimate._replace(plain=plain)
    error = (got - exact).abs()
    if not error.any():
        return error
    if problem.dtype != torch.float32:
        stored = problem.dtype if name == "out" else stored
        return error / _bound_in_16_bits(estimate, problem.dtype, stored, 2 if name == "out" else 3)
    if name != "out" and exact.abs().max() <= slack.max():
        # Rows of one key have a gradient of 0, to which no error can be relative.
        largest = exact.abs().max().clamp(min=torch.finfo().smallest_normal)
        return error / (roundoff(torch.float32) * largest + slack.max())
    return error.new_tensor(relative_l2(got, exact)) / _bound_in_fp32(problem, name, estimate)


def lse_bound(problem: Problem, exact: Tensor, magnitude: Tensor) -> Tensor:
    """`magnitude` is each row's largest |scale| * sum(|q| |k|). It serves the row maximum too."""
    return 2e-6 * (1 + exact.abs()) + (2**-7 if problem.fp8_queries else 2e-6) * magnitude


def weight_bound(exact: Tensor, of_lse: Tensor) -> Tensor:
    """Its exponent has the errors of the LSE and of a score, which may be far below that."""
    least = torch.finfo(torch.float32).smallest_normal
    of_exponent = 2 * of_lse - 2e-6 * exact.clamp(min=least).log()
    return exact * of_exponent.clamp(max=1).expm1() + 2 * least


def bounded_ratios(exact: Tensor, bound: Tensor, got: Tensor) -> Tensor:
    return ((got - exact).abs() / bound).nan_to_num(math.inf, math.inf).where(got != exact, 0)


def lse_ratios(problem: Problem, exact: Tensor, magnitude: Tensor, got: Tensor) -> Tensor:
    return bounded_ratios(exact, lse_bound(problem, exact, magnitude), got)
