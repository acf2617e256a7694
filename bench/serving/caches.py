"""Random caches, in enough copies that no call finds its own in the processor's caches."""

import math
import zlib
from itertools import accumulate

import torch
from torch import Tensor

from ..inputs import DTYPES
from .suites import Keys

Pairs = list[tuple[Tensor, Tensor]]  # k and v of each copy


def generator_for(what: object, device: str) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(repr(what).encode()))


class Caches:
    """Every sequence's rows, one after another, from which each layout is made."""

    def __init__(self, keys: Keys, device: str, least_bytes: int) -> None:
        self.keys, self.device = keys, device
        self.copies = max(1, math.ceil(least_bytes / keys.bytes))
        self.offsets = [0, *accumulate(keys.lengths)]
        sides = 1 if keys.latent_dim else 2
        shape = (self.copies, sides, self.offsets[-1], keys.kv_heads, keys.dim)
        dtype = DTYPES.get(keys.dtype, torch.bfloat16)
        self.rows = torch.randn(
            shape, generator=generator_for(keys, device), device=device, dtype=dtype
        )
        self.scales: Tensor | None = None  # [2, kv_heads], of k and v
        if keys.dtype == "fp8":
            scales = torch.linspace(0.02, 0.05, 2 * keys.kv_heads, device=device).view(2, -1)
            self.rows = (self.rows / scales[:sides, None, :, None].to(dtype)).to(
                torch.float8_e4m3fn
            )
            self.scales = scales

    def _pairs(self, caches: Tensor) -> Pairs:
        return [(copy[0], copy[-1][..., : self.keys.value_dim]) for copy in caches]

    def contiguous(self, heads_first: bool) -> Pairs:
        """[batch, tokens, kv_heads, dim], whichever of the middle axes comes first in memory."""
        (length,) = set(self.keys.lengths)
        caches = torch.unflatten(self.rows, 2, (-1, length))
        if heads_first:
            caches = caches.transpose(-3, -2).contiguous().transpose(-3, -2)
        return self._pairs(caches)

    def paged(self, size: int) -> tuple[Pairs, Tensor]:
        """In shuffled pages, with their table."""
        pages = torch.unflatten(self.rows.view(torch.uint8), 2, (-1, size))
        order = torch.randperm(pages.shape[2], generator=generator_for(size, "cpu"))
        lines = torch.split(order.argsort().int(), [length // size for length in self.keys.lengths])
        table = torch.nn.utils.rnn.pad_sequence(list(lines), batch_first=True, padding_value=-1)
        shuffled = pages.index_select(2, order.to(self.device)).view(self.rows.dtype)
        return self._pairs(shuffled), table.to(self.device)

    def exact(self, copy: int, sequence: int, kv_head: int) -> tuple[Tensor, Tensor]:
        """What one head's k and v stand for, as [tokens, dim] in fp64."""
        rows = self.rows[copy, :, self.offsets[sequence] : self.offsets[sequence + 1], kv_head]
        k, v = rows[0].double(), rows[-1, :, : self.keys.value_dim].double()
        if self.scales is None:
            return k, v
        return k * self.scales[0, kv_head], v * self.scales[1, kv_head]
