"""flash-attn's private passes, as operators in its namespace. They have no autograd of their own.

ring-flash-attention reads their arguments' names, and passes None for those that it does not know.
"""

from typing import Any

import torch
from torch import Tensor

from flash_attn._passes import Results, backward, forward, gather_options, with_sequences
from flash_attn._weights import TILE_KEYS, weights_shape


@torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float | None,
    softmax_scale: float | None,
    causal: bool | None,
    window_size_left: int | None,
    window_size_right: int | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    return_softmax: bool | None,
) -> Results:
    window = (window_size_left, window_size_right)
    options = gather_options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    return forward(q, k, v, options, return_softmax)


@torch.library.custom_op("flash_attn::_flash_attn_varlen_forward", mutates_args=())
def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float | None,
    softmax_scale: float | None,
    causal: bool | None,
    window_size_left: int | None = -1,
    window_size_right: int | None = -1,
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool | None = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool | None = False,  # cattn always writes zeros for unused tokens
    num_splits: int | None = 0,
) -> Results:
    window = (window_size_left, window_size_right)
    options = gather_options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    options = with_sequences(options, cu_seqlens_q, cu_seqlens_k, block_table, leftpad_k, seqused_k)
    return forward(q, k, v, options, return_softmax, (max_seqlen_q, max_seqlen_k))


@torch.library.custom_op("flash_attn::_flash_attn_backward", mutates_args=("dq", "dk", "dv"))
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float | None,
    softmax_scale: float | None,
    causal: bool | None,
    window_size_left: int | None,
    window_size_right: int | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    deterministic: bool | None,
    rng_state: Tensor | None = None,
) -> Tensor:
    window = (window_size_left, window_size_right)
    options = gather_options(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic
    )
    return backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), options, rng_state)[3]


@torch.library.custom_op("flash_attn::_flash_attn_varlen_backward", mutates_args=("dq", "dk", "dv"))
def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float | None,
    softmax_scale: float | None,
    causal: bool | None,
    window_size_left: int | None,
    window_size_right: int | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    deterministic: bool | None,
    rng_state: Tensor | None = None,
    zero_tensors: bool | None = False,
) -> Tensor:
    window = (window_size_left, window_size_right)
    options = gather_options(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic
    )
    options = with_sequences(options, cu_seqlens_q, cu_seqlens_k)
    return backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), options, rng_state)[3]


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """The keys in a tile of S_dmask."""
    return TILE_KEYS


def _new_lse(q: Tensor) -> Tensor:
    *batch, queries, heads, _ = q.shape
    return q.new_empty((*batch, heads, queries), dtype=torch.float32)


def _new_results(q: Tensor, v: Tensor, weights: tuple[int, ...]) -> Results:
    out = q.new_empty((*q.shape[:-1], v.shape[-1]))
    return out, _new_lse(q), q.new_empty(weights), q.new_empty(2, dtype=torch.int64)


@_flash_attn_forward.register_fake
def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, *rest: Any) -> Results:
    return_softmax = rest[-1]
    weights = weights_shape(q, q.shape[0], (q.shape[1], k.shape[1]))
    return _new_results(q, v, weights if dropout_p and return_softmax else (0,))


@_flash_attn_varlen_forward.register_fake
def _varlen_forward_shapes(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Results:
    cu_seqlens_q, _, max_seqlen_q, max_seqlen_k, dropout_p, *options = rest
    return_softmax = any(options[6:7])  # the dispatcher leaves out trailing defaults
    weights = weights_shape(q, cu_seqlens_q.shape[0] - 1, (max_seqlen_q, max_seqlen_k))
    return _new_results(q, v, weights if dropout_p and return_softmax else (0,))


for _operator in (_flash_attn_backward, _flash_attn_varlen_backward):
    _operator.register_fake(lambda dout, q, *_: _new_lse(q))
