"""A case's random tensors."""

import math
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from .cases import Case

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Inputs(NamedTuple):
    """What has a gradient. In a backward case, each of them requires it."""

    q: Tensor  # [batch, queries, heads, dim]
    k: Tensor  # [batch, keys, kv_heads, dim]
    v: Tensor  # [batch, keys, kv_heads, dim]
    bias: Tensor | None = None  # [1, heads, queries, keys]
    sinks: Tensor | None = None  # [heads]

    @property
    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.q, self.k, self.v

    @property
    def given(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]


def _normal(case: Case, device: str, name: str, *shape: int) -> Tensor:
    # Each case has its own seeds, so that an output left in recycled memory is never right.
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{name} of {case}".encode()))
    return torch.randn(shape, generator=generator, device=device, dtype=DTYPES[case.dtype])


def make_inputs(case: Case, device: str) -> Inputs:
    q = _normal(case, device, "q", case.batch, case.queries, case.heads, case.dim)
    k, v = (_normal(case, device, x, case.batch, case.keys, case.kv_heads, case.dim) for x in "kv")
    bias = sinks = None
    if case.bias:
        bias = _normal(case, device, "bias", 1, case.heads, case.queries, case.keys)
    if case.sinks:
        # About as heavy as all keys together, or the check could not see them in a long row.
        sinks = _normal(case, device, "sinks", case.heads) + math.log(case.keys)
    inputs = Inputs(q, k, v, bias, sinks)
    for tensor in inputs.given:
        tensor.requires_grad_(case.backward)
    return inputs


def make_dout(case: Case, device: str) -> Tensor:
    return _normal(case, device, "dout", case.batch, case.queries, case.heads, case.dim)
