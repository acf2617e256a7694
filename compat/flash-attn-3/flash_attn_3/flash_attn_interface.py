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

import cattn
from cattn_compat.cache import NewTokens, attend_to_cache, find_places
from cattn_compat.calls import (
    Options,
    attend,
    check_axes,
    refused,
    rules,
    split_heads,
    without_backward,
)
from cattn_compat.fp8 import Descales, check_no_fp8_with_qv, is_fp8, with_descales

_flash_attn_forward = refused("FlashAttention-3's _flash_attn_forward", "flash_attn_func")
_flash_attn_backward = refused(
    "FlashAttention-3's _flash_attn_backward", "cattn.attention_backward"
)


def _rules(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    attention_chunk: int,
    softcap: float,
) -> Options:
    return rules(softmax_scale, causal, window_size, softcap) | {"chunk": attention_chunk or None}


def _check_qv(qv: Tensor, q: Tensor, v: Tensor) -> None:
    shape = [*q.shape[:-1], v.shape[-1]]
    if list(qv.shape) != shape or qv.dtype != q.dtype:
        raise ValueError(
            f"qv is {qv.dtype} {list(qv.shape)}; it must be {q.dtype} {shape}, like the output"
        )


def _offsets_of_rows(x: Tensor) -> Tensor:
    return torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    descales: Descales,
    options: Options,
    return_lse: bool,
) -> Any:
    check_no_fp8_with_qv(k, qv)
    if is_fp8(q):

        def compute() -> Any:
            return attend(*with_descales(q, k, v, descales), options, return_lse)

        return without_backward("in FP8", compute, q, k, v)
    if qv is not None:  # q . k + qv . v is one longer product, whose default scale is the right one
        _check_qv(qv, q, v)
        q, k = torch.cat((qv, q), -1), torch.cat((v, k), -1)
    return attend(q, k, v, options, return_lse)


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
    options = _rules(softmax_scale, causal, window_size, attention_chunk, softcap)
    options["deterministic"] = deterministic
    return _attend(q, k, v, qv, (q_descale, k_descale, v_descale), options, return_attn_probs)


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
    options = _rules(softmax_scale, causal, window_size, attention_chunk, softcap)
    options["deterministic"] = deterministic
    options["q_lengths"], options["k_lengths"] = seqused_q, seqused_k
    descales, dense_shape = (q_descale, k_descale, v_descale), q.shape[:2]
    check_axes("q", q, "cu_seqlens_q", cu_seqlens_q)
    check_axes("k", k, "cu_seqlens_k", cu_seqlens_k)
    if cu_seqlens_q is None and cu_seqlens_k is None:
        return _attend(q, k, v, qv, descales, options, return_attn_probs)

    # A dense side is a packed one whose sequences are equally long.
    options["q_offsets"] = _offsets_of_rows(q) if cu_seqlens_q is None else cu_seqlens_q
    options["k_offsets"] = _offsets_of_rows(k) if cu_seqlens_k is None else cu_seqlens_k
    q, k, v = (x.flatten(0, -3) for x in (q, k, v))
    qv = None if qv is None else qv.flatten(0, -3)
    results = _attend(q, k, v, qv, descales, options, return_attn_probs)
    if cu_seqlens_q is not None:
        return results
    if not return_attn_probs:
        return results.unflatten(0, dense_shape)
    out, lse = results
    return out.unflatten(0, dense_shape), lse.unflatten(1, dense_shape).transpose(0, 1).contiguous()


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
    options = _rules(softmax_scale, causal, window_size, attention_chunk, softcap)
    options["deterministic"] = deterministic
    q, k, v = split_heads(qkv, num_heads_q)
    return _attend(q, k, v, None, (q_descale, k_descale, v_descale), options, return_attn_probs)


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
    check_no_fp8_with_qv(k_cache, qv)
    if qv is not None:
        _check_qv(qv, q, v_cache)
    new = NewTokens(
        k, v, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, rotary_seqlens
    )
    places = find_places(page_table, cache_batch_idx, cache_leftpad)
    if is_fp8(k_cache):
        places["k_scale"], places["v_scale"] = k_descale, v_descale
    options = _rules(softmax_scale, causal, window_size, attention_chunk, softcap)
    options["q_offsets"] = cu_seqlens_q
    options["return_lse"] = bool(return_softmax_lse)
    results = attend_to_cache(
        q, k_cache, v_cache, cache_seqlens, new, places, options, qv, q_descale
    )
    if not return_softmax_lse:
        return results
    out, lse = results
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`cattn.merge` of [splits, batch, queries, heads, dim] and [splits, batch, queries, heads].

    It returns out and the LSE, in those shapes without the first axis.
    """
    if out is not None:
        if out.shape != out_partial.shape[1:] or out_dtype not in (None, out.dtype):
            raise ValueError(
                f"out is {out.dtype} {list(out.shape)}; it must be {out_dtype or out.dtype} "
                f"{list(out_partial.shape[1:])}"
            )
        out_dtype = out.dtype
    merged, lse = cattn.merge(out_partial.unbind(), lse_partial.mT.unbind(), out_dtype=out_dtype)
    return merged if out is None else out.copy_(merged), lse.mT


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
