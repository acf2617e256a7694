"""A layer of a decoder, of an encoder or of cross-attention."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import cattn
from cattn.vllm._step import FP8_CACHES, Step


class Cache(NamedTuple):
    k: Tensor  # [pages, page size, kv_heads, dim]
    v: Tensor
    scales: dict[str, Any]


class Attention(AttentionImpl):
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, float(scale), kv_cache_dtype
        self._slopes, self._window = alibi_slopes, sliding_window
        self._softcap, self._sinks = logits_soft_cap, sinks
        self._is_encoder = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._is_cross = attn_type == AttentionType.ENCODER_DECODER
        self._owns_cache = kv_sharing_target_layer_name is None

    @cached_property
    def _options(self) -> dict[str, Any]:
        """Made in the first pass. What a layer allocates while the model is built counts as a
        weight, and is discarded when the engine sleeps."""
        options: dict[str, Any] = {"scale": self.scale}
        if self._window is not None:  # vLLM's size counts the query's own key
            options["window"] = self._window - 1, self._window - 1
        if self._softcap:
            options["softcap"] = self._softcap
        if self._sinks is not None:
            options["sinks"] = self._sinks
        if self._slopes is not None:
            device = current_platform.device_type
            options["alibi"] = torch.as_tensor(self._slopes, dtype=torch.float32, device=device)
        if envs.VLLM_BATCH_INVARIANT:
            options["invariant"] = True
        return options

    def _view(self, layer: Any, kv_cache: Tensor) -> Cache:
        """kv_cache is [pages, kv_heads, page size, dim + value_dim]. Its views would take longer
        than the call, so the tensor keeps them. They are then freed with it, and layers that share
        it read with the scales of the one that writes."""
        cache: Cache | None = kv_cache.__dict__.get("cattn_views")
        if cache is None:
            rows, scales = kv_cache.detach().transpose(1, 2), {}
            if self.kv_cache_dtype in FP8_CACHES:
                rows = rows.view(torch.float8_e4m3fn)
                scales["k_scale"] = layer._k_scale.view(-1).expand(self.num_kv_heads)
                scales["v_scale"] = layer._v_scale.view(-1).expand(self.num_kv_heads)
            cache = Cache(rows[..., : self.head_size], rows[..., self.head_size :], scales)
            kv_cache.__dict__["cattn_views"] = cache
        return cache

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """For keys that come without queries: an encoder's, or the context of a draft model."""
        cache, count = self._view(layer, kv_cache), slot_mapping.shape[0]
        cattn.append(
            cache.k, cache.v, key[:count], value[:count], slots=slot_mapping, **cache.scales
        )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> Tensor:
        """query, key, value and output are [tokens, heads, dim], and may end in padding."""
        step, options = attn_metadata, self._options
        if step is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()
        if self._is_encoder:
            cattn.packed_attention(query, key, value, step.query_start_loc, out=output, **options)
            return output

        out, k, v, slots = output, None, None, None
        if self._owns_cache and key is not None:
            if self._is_cross:
                self.do_kv_cache_update(layer, key, value, kv_cache, step.slot_mapping)
            else:
                k, v, slots = key, value, step.slot_mapping
                if slots.shape[0] != query.shape[0]:  # only one of them is padded for a graph
                    count = min(slots.shape[0], query.shape[0])
                    query, out, k, v, slots = (x[:count] for x in (query, out, k, v, slots))
        cache = self._view(layer, kv_cache)
        cattn.cache_attention(
            query,
            cache.k,
            cache.v,
            step.seq_lens,
            q_offsets=step.query_start_loc,
            page_table=step.block_table,
            causal=step.causal,
            k=k,
            v=v,
            slots=slots,
            out=out,
            **cache.scales,
            **options,
        )
        return output
