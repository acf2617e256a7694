"""cattn's stand-in for the functions of FlashAttention-3.

Every signature is spelt out, since transformers reads it and drops each option that it lacks.
`num_splits`, `pack_gqa`, `sm_margin`, `scheduler_metadata` and `max_seqlen_*` are hints, and have
no effect. Nor has the descale of a tensor that is not in FP8. With `return_attn_probs` a
function returns (out, lse), and otherwise out.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cattn_compat.cache import NewTokens, find_places
from cattn_compat.calls import split_heads
from flash_attn_3 import _C as _C
from flash_attn_3._operators import _flash_attn_backward as _flash_attn_backward
from flash_attn_3._operators import _flash_attn_forward as _flash_attn_forward
from flash_attn_3._passes import (
    combine,
    forward,
    forward_over_cache,
    forward_varlen,
    gather_rules,
    with_accumulators,
)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`cattn.attention`: q, k and v are [batch, tokens, heads, dim]."""
    options = gather_rules(softmax_scale, causal, window_size, attention_chunk, softcap)
    options["deterministic"] = deterministic
    return forward(q, k, v, qv, (q_descale, k_descale, v_descale), options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`cattn.packed_attention`: q, k and v are [tokens, heads, dim], or dense without offsets."""
    options = gather_rules(softmax_scale, causal, window_size, attention_chunk, softcap)
    options["deterministic"] = deterministic
    options["q_lengths"], options["k_lengths"] = seqused_q, seqused_k
    descales, offsets = (q_descale, k_descale, v_descale), (cu_seqlens_q, cu_seqlens_k)
    return forward_varlen(q, k, v, qv, descales, offsets, options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [batch, tokens, 3, heads, dim], or [batch, tokens, num_heads_q + 2 kv_heads, dim]."""
    options = gather_rules(softmax_scale, causal, window_size, attention_chunk, softcap)
    options["deterministic"] = deterministic
    q, k, v = split_heads(qkv, num_heads_q)
    return forward(q, k, v, None, (q_descale, k_descale, v_descale), options, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`cattn.cache_attention`, but `cache_seqlens` does not count the new k and v.

    It returns out, or out, the LSE and two empty tensors in place of the splits' partial results.
    They have no gradients.
    """
    new = NewTokens(
        k, v, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, rotary_seqlens
    )
    places = find_places(page_table, cache_batch_idx, cache_leftpad)
    options = gather_rules(softmax_scale, causal, window_size, attention_chunk, softcap)
    options["q_offsets"] = cu_seqlens_q
    options["return_lse"] = bool(return_softmax_lse)
    descales = (q_descale, k_descale, v_descale)
    results = forward_over_cache(
        q, k_cache, v_cache, qv, descales, cache_seqlens, new, places, options
    )
    return with_accumulators(*results) if return_softmax_lse else results


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`cattn.merge` of [splits, batch, queries, heads, dim] and [splits, batch, queries, heads].

    It returns out and the LSE, in those shapes without the first axis.
    """
    return combine(out_partial, lse_partial, out, out_dtype)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty tensor: cattn divides the work within each call, so there is nothing to prepare."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)
