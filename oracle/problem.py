"""A problem as cattn's calls state it, and where each sequence's tokens lie in its tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

Integers = Tensor | Sequence[int] | int


class Quantized(Protocol):
    @property
    def data(self) -> Tensor: ...
    @property
    def scale(self) -> Tensor | float: ...
    @property
    def block(self) -> int | None: ...


def data_of(x: Tensor | Quantized) -> Tensor:
    return x.data.detach()


class Side:
    """The queries or the keys of every sequence. `lengths` leaves out their left padding."""

    def __init__(
        self,
        tensor: Tensor,
        offsets: Integers | None,
        lengths: Integers | None,
        starts: Integers | None,
        table: Tensor | None = None,
    ) -> None:
        def integers(values: Integers) -> Tensor:
            return torch.as_tensor(values, device=tensor.device).long()

        self.is_packed = offsets is not None
        self.shape = (1, len(tensor)) if tensor.dim() == 3 else tuple(tensor.shape[:2])
        # Every layout is a paged one: without a table, a sequence has one page.
        if offsets is not None:
            firsts, owned = integers(offsets)[:-1], integers(offsets).diff()
            self.table = torch.zeros_like(firsts)[:, None]
        else:
            rows = torch.arange(self.shape[0])[:, None]
            self.table = integers(rows if table is None else table)
            firsts = self.table.new_zeros(len(self.table))
            owned = firsts + self.table.shape[1] * self.shape[1]
        padding = integers(0 if starts is None else starts)
        self.firsts = firsts + padding
        self.lengths = (owned if lengths is None else integers(lengths).expand_as(owned)) - padding


class Tokens:
    """The tokens `index` of some sequences, as one padded batch. By default it has them all."""

    def __init__(self, side: Side, sequences: Tensor, index: Tensor | None = None) -> None:
        self.side, self.sequences = side, sequences
        self.lengths = side.lengths[sequences, None]
        if index is None:
            index = torch.arange(max([1, *self.lengths.flatten().tolist()]))
        self.index = index.to(sequences.device)
        self.used = self.index < self.lengths  # [sequences, tokens]
        self.padded = self.used.nonzero(as_tuple=True)
        self.owners = sequences[self.padded[0]]
        row, size = side.firsts[self.owners] + self.index[self.padded[1]], max(side.shape[1], 1)
        # A page that no query sees may have any number.
        self.places = side.table[self.owners, row // size].clamp(0, side.shape[0] - 1), row % size

    def gather(
        self, x: Tensor | Quantized, heads: slice, scale: Tensor | float | None = None
    ) -> Tensor:
        """What those heads of x stand for, as [sequences, heads, tokens, dim] in fp64, with zeros
        for padding. `scale` goes by sequence and head."""
        data = x if isinstance(x, Tensor) else x.data
        data = data[None] if data.dim() == 3 else data
        rows = data[:, :, heads][self.places]
        if not isinstance(x, Tensor):
            rows = rows.double() * self._scales(x.scale, x.block, data.shape[2])[:, heads, None]
        if scale is not None:
            scales = torch.as_tensor(scale, device=data.device)
            scales = scales.expand(len(self.side.table), data.shape[2])
            rows = rows.double() * scales[self.owners, heads, None]
        shape = (*self.used.shape, *rows.shape[1:])
        if len(rows) < self.used.numel():
            rows = rows.new_zeros(shape, dtype=torch.float64).index_put_(self.padded, rows.double())
        return rows.reshape(shape).double().transpose(1, 2).contiguous()

    def _scales(self, scale: Tensor | float, block: int | None, heads: int) -> Tensor:
        """[used tokens, heads]"""
        scales, (page, row) = torch.as_tensor(scale, device=self.used.device), self.places
        pages, size = self.side.shape
        if block is not None:
            return scales.expand(pages, heads, -(-size // block))[page, :, row // block]
        if self.side.is_packed:
            return scales.expand(len(self.side.table), heads)[self.owners]
        return scales.expand(pages, heads)[page]

    def scatter(self, padded: Tensor, unused: float) -> Tensor:
        """From [sequences, heads, tokens, ...] to the tensor's [batch, tokens, heads, ...]."""
        padded = padded.transpose(1, 2)
        result = padded.new_full((*self.side.shape, *padded.shape[2:]), unused)
        result[self.places] = padded[self.padded]
        return result


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """docs/semantics.md says what the fields mean."""

    q: Tensor | Quantized  # [batch, queries, heads, dim], or packed, perhaps without the batch
    k: Tensor | Quantized  # likewise, or [pages, page size, kv_heads, dim]
    v: Tensor | Quantized
    q_offsets: Integers | None = None
    k_offsets: Integers | None = None
    q_lengths: Integers | None = None
    k_lengths: Integers | None = None
    q_starts: Integers | None = None
    k_starts: Integers | None = None
    page_table: Tensor | None = None
    cache_rows: Tensor | None = None
    k_scale: Tensor | float | None = None
    v_scale: Tensor | float | None = None

    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    chunk: int | None = None
    query_position: int | None = None
    mask: Tensor | None = None
    block_mask: tuple[Tensor, int | tuple[int, int]] | None = None
    tree_mask: Tensor | None = None
    mask_mod: Callable[..., Any] | None = None
    has_cache: bool = False  # then a function's query is by default its position

    scale: float | None = None
    softcap: float | None = None
    score_mod: Callable[..., Any] | None = None
    captured: Sequence[Tensor] = ()  # those that get gradients, which score_mod reads as they are
    alibi: Tensor | None = None
    bias: Tensor | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0
    seed: tuple[int, int] = (0, 0)

    normal: bool = True  # q, k, v and dout are standard normal, for which fp32 has a fixed bound
    dequantized: bool = False  # q holds what FP8 queries stand for

    @property
    def learned(self) -> dict[str, Tensor]:
        """What may have a gradient beside q, k and v, by that gradient's name."""
        given = {"dbias": self.bias, "dsinks": self.sinks}
        captured = {f"dcaptured{place}": x for place, x in enumerate(self.captured)}
        return {name: x for name, x in given.items() if x is not None} | captured

    @property
    def fp8_queries(self) -> bool:
        return self.dequantized or data_of(self.q).element_size() == 1

    @property
    def dtype(self) -> torch.dtype:
        """The precision to which results are held."""
        return torch.bfloat16 if self.fp8_queries else data_of(self.q).dtype

    @property
    def heads(self) -> int:
        return data_of(self.q).shape[-2]

    @property
    def group(self) -> int:
        """The query heads that read one KV head."""
        return self.heads // data_of(self.k).shape[-2]

    @cached_property
    def queries(self) -> Side:
        return Side(data_of(self.q), self.q_offsets, self.q_lengths, self.q_starts)

    @cached_property
    def keys(self) -> Side:
        table = self.page_table if self.cache_rows is None else self.cache_rows[:, None]
        return Side(data_of(self.k), self.k_offsets, self.k_lengths, self.k_starts, table)
