"""A case's inputs, and the check of an output against fp64 on sampled rows."""

import math
import random
import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .cases import Case

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
RANDOM_HEADS = 2
RANDOM_ROWS = 32


class Inputs(NamedTuple):
    q: Tensor  # [batch, queries, heads, dim]
    k: Tensor  # [batch, keys, kv_heads, dim]
    v: Tensor  # [batch, keys, kv_heads, dim]


def _normal(case: Case, device: str, name: str, length: int, heads: int) -> Tensor:
    # Each case has its own seeds, so that an output left in recycled memory is never right.
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{name} of {case}".encode()))
    shape = (case.batch, length, heads, case.dim)
    return torch.randn(shape, generator=generator, device=device, dtype=DTYPES[case.dtype])


def make_inputs(case: Case, device: str) -> Inputs:
    k, v = (_normal(case, device, name, case.keys, case.kv_heads) for name in "kv")
    return Inputs(_normal(case, device, "q", case.queries, case.heads), k, v)


def make_dout(case: Case, device: str) -> Tensor:
    return _normal(case, device, "dout", case.queries, case.heads)


def key_bounds(case: Case, queries: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Each query's first visible key, and the one past its last."""
    ranges = [case.visible_keys(query) for query in queries]
    first = torch.tensor([keys.start for keys in ranges], device=device, dtype=torch.int32)
    end = torch.tensor([keys.stop for keys in ranges], device=device, dtype=torch.int32)
    return first, end


def hidden_keys(case: Case, queries: list[int], device: torch.device) -> Tensor:
    """[queries, keys], true where the query does not see the key."""
    first, end = key_bounds(case, queries, device)
    keys = torch.arange(case.keys, device=device, dtype=torch.int32)
    return (keys < first[:, None]) | (keys >= end[:, None])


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
            return values.to(inputs.q.dtype).double()

        hidden = hidden_keys(case, self.queries, inputs.q.device)
        exact, plain = [], []
        for q, (batch, head) in zip(self._sample(inputs.q), self.heads, strict=True):
            kv_head = head // (case.heads // case.kv_heads)
            k, v = (tensor[batch, :, kv_head].double() for tensor in (inputs.k, inputs.v))
            scores = (q @ k.T * case.dim**-0.5).masked_fill(hidden, -math.inf)
            exact.append(scores.softmax(-1) @ v)
            plain.append(rounded(rounded(rounded(scores).softmax(-1)) @ v))
        self.exact = torch.stack(exact)  # [sampled heads, sampled queries, dim]
        self.plain = torch.stack(plain)  # standard attention, rounded after each of its steps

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
        size = self.exact.square().mean(-1, keepdim=True).sqrt()
        return share_of_bound(case, got, self.exact, self.plain, size, times_plain=2)
