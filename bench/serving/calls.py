"""Each contender's calls, one on each copy of the cache, and the check of their outputs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import cattn

from ..call import swap_heads
from ..cases import Case
from ..check import fp32_bound, share_of_bound
from ..inputs import DTYPES
from .caches import Caches, generator_for
from .suites import Contender

SAMPLED_QUERIES = 8


def tree_mask(parents: Sequence[int]) -> Tensor:
    """A draft sees itself and its ancestors."""
    mask = torch.eye(len(parents), dtype=torch.bool)
    for draft, parent in enumerate(parents):
        if parent >= 0:
            mask[draft] |= mask[parent]
    return mask


def _peer(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For one query, which sees every key."""
    out = scaled_dot_product_attention(swap_heads(q), swap_heads(k), swap_heads(v), enable_gqa=True)
    return swap_heads(out)


def _cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _peer(q, k, v)


def _by_token(cache: Tensor, of_heads: Tensor) -> Any:
    scale = of_heads[:, None].repeat(len(cache), 1, cache.shape[1])
    return cattn.Quantized(cache, scale, block=1)


class Attention:
    def __init__(self, contender: Contender, caches: Caches) -> None:
        self.contender, self.caches = contender, caches
        keys, device = contender.keys, caches.device
        shape = (len(keys.lengths), contender.queries, contender.heads, keys.dim)
        generator = generator_for(contender, device)
        self.q = torch.randn(
            shape, generator=generator, device=device, dtype=DTYPES[contender.dtype]
        )
        table = None
        if contender.page_size:
            self.pairs, table = caches.paged(contender.page_size)
        else:
            self.pairs = caches.contiguous(contender.heads_first)
        if contender.scales_by_token and caches.scales is not None:
            k_scale, v_scale = caches.scales
            self.pairs = [(_by_token(k, k_scale), _by_token(v, v_scale)) for k, v in self.pairs]
        self.attend = self._function(table)

    def _function(self, table: Tensor | None) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        contender, caches = self.contender, self.caches
        if not contender.is_ours:
            return _cudnn if contender.by == "cudnn" else _peer
        options: dict[str, Any] = {"causal": True, "invariant": contender.invariant}
        if contender.by == "attention":
            return partial(cattn.attention, **options)
        if caches.scales is not None and not contender.scales_by_token:
            options["k_scale"], options["v_scale"] = caches.scales
        if contender.parents:
            options["tree_mask"] = tree_mask(contender.parents).to(caches.device)
        # As in a server, only the device knows the lengths.
        lengths = torch.tensor(contender.keys.lengths, dtype=torch.int32, device=caches.device)
        return partial(cattn.cache_attention, k_lengths=lengths, page_table=table, **options)

    def run(self) -> list[Tensor]:
        return [self.attend(self.q, k, v) for k, v in self.pairs]

    def _head_error(self, out: Tensor, copy: int, sequence: int, kv_head: int) -> float:
        contender, device = self.contender, self.caches.device
        queries, group = contender.queries, contender.heads // contender.keys.kv_heads
        k, v = self.caches.exact(copy, sequence, kv_head)
        rows = sorted({*range(0, queries, math.ceil(queries / SAMPLED_QUERIES)), queries - 1})
        q, got = (
            x[sequence, rows, kv_head * group : (kv_head + 1) * group].double()
            for x in (self.q, out)
        )
        positions = torch.tensor(rows, device=device) + len(k) - queries
        visible = torch.arange(len(k), device=device) <= positions[:, None]
        if contender.parents:
            visible[:, -queries:] &= tree_mask(contender.parents)[rows].to(device)
        scores = (q @ k.T * k.shape[1] ** -0.5).masked_fill(~visible[:, None], -math.inf)
        exact = scores.softmax(-1) @ v

        case = Case("", 1, queries, len(k), group, 1, k.shape[1], dtype=contender.dtype)
        if contender.dtype == "fp32":
            return float((got - exact).norm() / exact.norm()) / fp32_bound(case)

        def rounded(values: Tensor) -> Tensor:
            return values.to(self.q.dtype).double()

        plain = rounded(rounded(rounded(scores).softmax(-1)) @ v)
        size = exact.square().mean(-1, keepdim=True).sqrt()
        return share_of_bound(case, got, exact, plain, size, times_plain=2)

    def error(self, outs: Sequence[Tensor]) -> float:
        """As a share of what is allowed, in a sample that has every sequence and KV head."""
        keys = self.contender.keys
        shape = (*self.q.shape[:3], keys.value_dim)
        if any(out.shape != shape for out in outs) or not torch.stack(list(outs)).isfinite().all():
            return math.inf
        sequences = len(keys.lengths)
        samples = [
            (-i % len(outs), i % sequences, i % keys.kv_heads)
            for i in range(max(sequences, keys.kv_heads))
        ]
        return max(self._head_error(outs[copy], copy, *head) for copy, *head in samples)
