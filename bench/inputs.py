"""A problem's random tensors, and the layouts in which contenders take them."""

import math
import zlib
from functools import cached_property
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from oracle import quant_blocks

from .problem import TABLE_REACH, Problem

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
COLD_BYTES = 256 * 2**20
MOST_COPIES = 64

# packed   [tokens, heads, dim]
# batch    [batch, tokens, heads, dim], padded with zeros
# paged    [pages, page size, heads, dim], shuffled
# swapped  [batch, heads, tokens, dim], a view of "batch"
# copied   the same, contiguous
Layout = Literal["packed", "batch", "paged", "swapped", "copied"]


class Side:
    """The tokens of the queries, or of the keys: where each lies in each layout."""

    def __init__(self, problem: Problem, lengths: list[int], device: str) -> None:
        self.problem, self.longest, self.is_even = problem, max(lengths), len(set(lengths)) == 1
        self.starts = [0, *accumulate(lengths)]
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        self.offsets = torch.tensor(self.starts, dtype=torch.int32, device=device)

    def of(self, sequence: int) -> slice:
        return slice(*self.starts[sequence : sequence + 2])

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """Each token's sequence, and its index there."""
        sequence = torch.repeat_interleave(self.lengths.long())
        return sequence, torch.arange(len(sequence), device=sequence.device) - self.offsets[
            sequence
        ]

    @cached_property
    def page_table(self) -> Tensor:
        starts = torch.arange(0, self.longest, self.problem.page_size, device=self.lengths.device)
        is_used = starts < self.lengths[:, None]
        pages = torch.randperm(int(is_used.sum()), generator=torch.Generator().manual_seed(0))
        return torch.zeros_like(is_used, dtype=torch.int32).masked_scatter(
            is_used, pages.int().to(is_used.device)
        )

    def arrange(self, rows: Tensor, layout: Layout) -> Tensor:
        """From the packed layout."""
        if layout == "packed":
            return rows
        if layout in ("swapped", "copied"):
            swapped = self.arrange(rows, "batch").transpose(1, 2)
            return swapped.contiguous() if layout == "copied" else swapped
        if layout == "paged":
            (sequence, index), size = self._places, self.problem.page_size
            pages = self.page_table[sequence, index // size].long()
            return _scattered(rows, (int(pages.max()) + 1, size), (pages, index % size))
        shape = len(self.lengths), self.longest
        batch = (
            torch.unflatten(rows, 0, shape)
            if self.is_even
            else _scattered(rows, shape, self._places)
        )
        return (
            batch.transpose(1, 2).contiguous().transpose(1, 2)
            if self.problem.heads_first
            else batch
        )

    def pack(self, tensor: Tensor, layout: Layout) -> Tensor:
        """Back to the packed layout, from any but the paged one."""
        if layout == "packed":
            return tensor
        batch = tensor if layout == "batch" else tensor.transpose(1, 2)
        return batch.flatten(0, 1) if self.is_even else batch[self._places]


def _scattered(rows: Tensor, shape: tuple[int, int], places: tuple[Tensor, Tensor]) -> Tensor:
    as_bytes = rows.view(torch.uint8)  # PyTorch cannot assign FP8 by index
    spread = as_bytes.new_zeros((*shape, *as_bytes.shape[1:]))
    spread[places] = as_bytes
    return spread.view(rows.dtype)


class Inputs:
    """q, k, v and dout are packed. In an FP8 cache, k and v stand for themselves times `scales`.
    In q8_0 and q4_0 they are bytes."""

    def __init__(self, problem: Problem, device: str) -> None:
        self.problem, self.device = problem, device
        self.queries, self.keys = (
            Side(problem, [*x], device) for x in zip(*problem.lengths, strict=True)
        )
        q_shape = self.queries.starts[-1], problem.heads
        kv_shape = self.keys.starts[-1], problem.kv_heads
        self.q = self._normal("q", *q_shape, problem.dim)
        self.k = self._stored(self._normal("k", *kv_shape, problem.dim))
        self.v = self.k[..., : problem.v_dim]
        if not problem.latent:
            self.v = self._stored(self._normal("v", *kv_shape, problem.v_dim))
        self.dout = self._normal("dout", *q_shape, problem.v_dim) if problem.backward else None

        self.scales: tuple[Tensor, Tensor] | None = None  # each [tokens or 1, kv_heads, 1]
        if self.k.dtype == torch.float8_e4m3fn:
            shape = 2, kv_shape[0] if problem.token_scales else 1, problem.kv_heads, 1
            k_scale, v_scale = self._normal("scales", *shape).float().sigmoid().add(0.5) / 32
            self.scales = k_scale, k_scale if problem.latent else v_scale

        self.learned: dict[str, Tensor] = {}  # in a backward pass, these get gradients too
        if problem.bias:
            bias = self._normal("bias", 1, problem.heads, problem.queries, problem.keys)
            self.learned["bias"] = bias.float() if problem.wide_bias else bias
        if problem.sinks:
            # About as heavy as all keys together, or the check could not see them in a long row.
            self.learned["sinks"] = self._normal("sinks", problem.heads) + math.log(problem.keys)
        for tensor in self.learned.values():
            tensor.requires_grad_(problem.backward)

        self.captured: list[Tensor] = []  # by the score function, in fp32
        if problem.score == "table":
            table = self._normal("table", problem.heads, 2 * TABLE_REACH + 1).float()
            self.captured = [table.requires_grad_(problem.learned_table)]
        if problem.score == "forgetting":  # the running sums of the logarithms of gates
            gates = self._normal("gates", problem.batch, problem.heads, problem.keys).float()
            self.captured = [(gates + 7).sigmoid().log().cumsum(-1)]
        self._arranged: dict[Layout, list[tuple[Tensor, Tensor]]] = {}

    @cached_property
    def tangents(self) -> dict[str, Tensor]:
        """Of q, k and v, by name."""
        primals = {"tq": self.q, "tk": self.k, "tv": self.v}
        return {name: self._normal(name, *x.shape) for name, x in primals.items()}

    def _normal(self, name: str, *shape: int) -> Tensor:
        # Each problem has its own seeds, so that an output left in recycled memory is never right.
        seed = zlib.crc32(f"{name} of {self.problem}".encode())
        generator = torch.Generator(self.device).manual_seed(seed)
        dtype = DTYPES[self.problem.dtype]
        return torch.randn(shape, generator=generator, device=self.device, dtype=dtype)

    def _stored(self, values: Tensor) -> Tensor:
        dtype = self.problem.kv_dtype
        if not dtype or self.problem.fp8_queries:  # there the contender quantises
            return values
        if dtype in quant_blocks.BLOCK_BYTES:
            return quant_blocks.quantize(values, dtype)
        return (values * 32).to(torch.float8_e4m3fn) if dtype == "fp8" else values.to(DTYPES[dtype])

    def caches(self, layout: Layout) -> list[tuple[Tensor, Tensor]]:
        """k and v. If they are to be cold, in enough copies to overflow the processor's caches."""
        if layout not in self._arranged:
            problem = self.problem
            count = min(MOST_COPIES, -(-COLD_BYTES // problem.cache_bytes)) if problem.cold else 1

            def copies(rows: Tensor) -> list[Tensor]:
                first = self.keys.arrange(rows, layout)
                return [first, *(first.clone() for _ in range(count - 1))]

            keys = copies(self.k)
            values = [k[..., : problem.v_dim] for k in keys] if problem.latent else copies(self.v)
            self._arranged[layout] = [*zip(keys, values, strict=True)]
        return self._arranged[layout]
