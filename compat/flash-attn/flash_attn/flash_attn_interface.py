"""cattn's stand-in for the attention functions of flash-attn 2.8.

Every signature is spelt out, since transformers reads it and drops each option that it lacks.
With `return_attn_probs` a function returns (out, lse, S_dmask), and otherwise out.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cattn_compat.cache import NewTokens, attend_to_cache, find_places
from cattn_compat.calls import rules, unpack
from flash_attn._operators import _flash_attn_backward as _flash_attn_backward
from flash_attn._operators import _flash_attn_forward as _flash_attn_forward
from flash_attn._operators import _flash_attn_varlen_backward as _flash_attn_varlen_backward
from flash_attn._operators import _flash_attn_varlen_forward as _flash_attn_varlen_forward
from flash_attn._operators import _get_block_size_n as _get_block_size_n
from flash_attn._passes import gather_options, mark_empty_rows, public_forward, with_sequences

# diffusers calls the operators by these names.
_wrapped_flash_attn_forward = torch.ops.flash_attn._flash_attn_forward
_wrapped_flash_attn_backward = torch.ops.flash_attn._flash_attn_backward
_wrapped_flash_attn_varlen_forward = torch.ops.flash_attn._flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = torch.ops.flash_attn._flash_attn_varlen_backward


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`cattn.attention`: q, k and v are [batch, tokens, heads, dim]."""
    options = gather_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    return public_forward(q, k, v, options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with kv of [batch, keys, 2, kv_heads, dim]."""
    k, v = unpack("kv", kv, 2, 5)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with qkv of [batch, tokens, 3, heads, dim]."""
    q, k, v = unpack("qkv", qkv, 3, 5)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`cattn.packed_attention`: q, k and v are [tokens, heads, dim].

    With `block_table`, k and v are [pages, page size, kv_heads, dim], and a backward pass fails.
    `max_seqlen_q` and `max_seqlen_k` are read only for the shape of S_dmask.
    """
    options = gather_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    options = with_sequences(options, cu_seqlens_q, cu_seqlens_k, block_table)
    return public_forward(q, k, v, options, return_attn_probs, (max_seqlen_q, max_seqlen_k))


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with kv of [keys, 2, kv_heads, dim]."""
    k, v = unpack("kv", kv, 2, 4)
    sequences = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_varlen_func(q, k, v, *(sequences + options), return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with qkv of [tokens, 3, heads, dim]."""
    q, k, v = unpack("qkv", qkv, 3, 4)
    sequences = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_varlen_func(q, k, v, *(sequences + options), return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`cattn.cache_attention`, but `cache_seqlens` does not count the new k and v.

    It returns out or (out, lse), which have no gradients. The hint `num_splits` has no effect.
    """
    new = NewTokens(k, v, rotary_cos, rotary_sin, rotary_interleaved)
    places = find_places(block_table, cache_batch_idx, cache_leftpad)
    options = rules(softmax_scale, causal, window_size, softcap)
    options["alibi"] = alibi_slopes
    options["return_lse"] = bool(return_softmax_lse)
    results = attend_to_cache(q, k_cache, v_cache, cache_seqlens, new, places, options)
    return (results[0], mark_empty_rows(results[1])) if return_softmax_lse else results
