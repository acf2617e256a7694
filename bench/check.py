"""The check of an output against fp64 on sampled rows."""

import math
import random
from collections.abc import Callable

import torch
from torch import Tensor

from .cases import Case
from .inputs import DTYPES, Inputs
from .modifiers import EVERY, Modifiers

RANDOM_HEADS = 2
RANDOM_ROWS = 32


def sample_rows(case: Case, length: int, pick: Callable[[int], int]) -> list[int]:
    """The first and last token of each sequence, and some random ones."""
    edges = [0, length - 1, *case.offsets[:-1], *(end - 1 for end in case.offsets[1:])]
    return sorted({*edges, *(pick(length) for _ in range(RANDOM_ROWS))})


def fp32_bound(case: Case) -> float:
    """The relative L2 error that an fp32 output may have."""
    return 2e-6 * max(1.0, math.sqrt(case.keys / 131072))


def share_of_bound(
    case: Case, got: Tensor, exact: Tensor, plain: Tensor, size: Tensor, times_plain: float
) -> float:
    """A 16-bit result's error over a multiple of plain's largest error plus one rounding.

    A row that averages many terms is small. Errors are taken relative to the row's `size`, or those
    of the first causal rows would excuse anything in the last.
    """
    plain_error = ((plain - exact).abs() / size).max() * size
    rounding = torch.finfo(DTYPES[case.dtype]).eps / 2 * exact.abs()
    return float(((got - exact).abs() / (times_plain * plain_error + rounding)).max())


class Reference:
    """fp64 attention for the first, the last and some random rows of a few heads."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        pick = random.Random(0).randrange
        self.case = case
        self.queries = sample_rows(case, case.queries, pick)
        self.heads = [(0, 0), (case.batch - 1, case.heads - 1)]
        self.heads += [(pick(case.batch), pick(case.heads)) for _ in range(RANDOM_HEADS)]

        def rounded(values: Tensor) -> Tensor:
            return values.to(DTYPES[case.dtype]).double()

        rows = self.queries, EVERY
        exact, plain, undropped = [], [], []
        for q, (batch, head) in zip(self._sample(inputs.q), self.heads, strict=True):
            kv_head = head // (case.heads // case.kv_heads)
            k, v = (tensor[batch, :, kv_head].double() for tensor in (inputs.k, inputs.v))
            modifiers = Modifiers(case, inputs, batch, slice(head, head + 1))
            # Only what FP8 inputs stand for is not in the case's dtype already.
            scores, of_rounded = (
                modifiers.scores(x @ y.T * case.dim**-0.5, *rows)
                for x, y in ((q[None], k), (rounded(q[None]), rounded(k)))
            )
            weights, rough = ((x - modifiers.lse(x)).exp() for x in (scores, rounded(of_rounded)))
            exact.append(modifiers.dropped(weights, *rows) @ v)
            plain.append(rounded(rounded(modifiers.dropped(rough, *rows)) @ rounded(v)))
            undropped.append(weights @ v)
        self.exact = torch.cat(exact)  # [sampled heads, sampled queries, dim]
        self.plain = torch.cat(plain)  # standard attention, rounded after each of its steps
        # Dropout can leave nothing of a short row.
        self.size = torch.cat(undropped).square().mean(-1, keepdim=True).sqrt()

    def _sample(self, tensor: Tensor) -> Tensor:
        rows = [tensor[batch, :, head][self.queries] for batch, head in self.heads]
        return torch.stack(rows).double()

    def error(self, out: Tensor) -> float:
        """The error of a [batch, queries, heads, dim] output, as a share of what is allowed.

        fp32 is allowed a relative L2 error of 2e-6. A 16-bit type is allowed twice the largest
        error of standard attention in that type, plus one rounding.
        """
        case = self.case
        if out.shape != (case.batch, case.queries, case.heads, case.dim):
            return math.inf
        if not out.isfinite().all():
            return math.inf
        got = self._sample(out)
        if case.dtype == "fp32":
            return float((got - self.exact).norm() / self.exact.norm()) / fp32_bound(case)
        return share_of_bound(case, got, self.exact, self.plain, self.size, times_plain=2)
