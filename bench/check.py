"""A case's inputs, and the check of an output against fp64 on sampled rows."""

import math
import random
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from .cases import Case

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
RANDOM_HEADS = 2
RANDOM_QUERIES = 32


class Inputs(NamedTuple):
    q: Tensor  # [batch, queries, heads, dim]
    k: Tensor  # [batch, keys, kv_heads, dim]
    v: Tensor  # [batch, keys, kv_heads, dim]


def make_inputs(case: Case, device: str) -> Inputs:
    # Each case has its own seed, so that an output left in recycled memory is never right.
    generator = torch.Generator(device).manual_seed(zlib.crc32(repr(case).encode()))

    def normal(length: int, heads: int) -> Tensor:
        shape = (case.batch, length, heads, case.dim)
        return torch.randn(shape, generator=generator, device=device, dtype=DTYPES[case.dtype])

    kv = (case.keys, case.kv_heads)
    return Inputs(normal(case.queries, case.heads), normal(*kv), normal(*kv))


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


class Reference:
    """fp64 attention for the first, the last and some random rows of a few heads."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        pick = random.Random(0).randrange
        edges = [0, case.queries - 1, *case.offsets[:-1], *(end - 1 for end in case.offsets[1:])]
        self.case = case
        self.queries = sorted({*edges, *(pick(case.queries) for _ in range(RANDOM_QUERIES))})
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
        error = (self._sample(out) - self.exact).abs()
        if case.dtype == "fp32":
            allowed = 2e-6 * max(1.0, math.sqrt(case.keys / 131072))
            return float(error.norm() / self.exact.norm()) / allowed
        # A row that averages many keys is small. Errors are taken relative to the row's size, or
        # those of the first causal rows would excuse anything in the last.
        size = self.exact.square().mean(-1, keepdim=True).sqrt()
        plain_error = ((self.plain - self.exact).abs() / size).max() * size
        rounding = torch.finfo(DTYPES[case.dtype]).eps / 2 * self.exact.abs()
        return float((error / (2 * plain_error + rounding)).max())
