"""cattn's stand-in for the compiled extension of flash-attn 2.8.

As in an extension, the arguments go by position, and autograd sees nothing.
"""

import torch
from torch import Generator, Tensor

from cattn_compat.calls import into
from flash_attn import flash_attn_with_kvcache
from flash_attn._passes import backward, forward, gather_options, with_sequences


@torch.no_grad()
def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    return_softmax: bool,
    generator: Generator | None,
    /,
) -> list[Tensor]:
    """Gives out, the LSE, S_dmask and rng_state."""
    options = gather_options(dropout_p, softmax_scale, causal, (left, right), softcap, alibi_slopes)
    result, *rest = forward(q, k, v, options, return_softmax, None, generator)
    return [into(out, result), *rest]


@torch.no_grad()
def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    zero_tensors: bool,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    return_softmax: bool,
    generator: Generator | None,
    num_splits: int = 0,
    /,
) -> list[Tensor]:
    options = gather_options(dropout_p, softmax_scale, causal, (left, right), softcap, alibi_slopes)
    options = with_sequences(options, cu_seqlens_q, cu_seqlens_k, block_table, leftpad_k, seqused_k)
    longest = (max_seqlen_q, max_seqlen_k)
    result, *rest = forward(q, k, v, options, return_softmax, longest, generator)
    return [into(out, result), *rest]


@torch.no_grad()
def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    deterministic: bool,
    generator: Generator | None,
    rng_state: Tensor | None,
    /,
) -> list[Tensor]:
    """Gives dq, dk, dv and softmax_d."""
    options = gather_options(
        dropout_p, softmax_scale, causal, (left, right), softcap, alibi_slopes, deterministic
    )
    return [*backward(dout, q, k, v, out, lse, (dq, dk, dv), options, rng_state)]


@torch.no_grad()
def varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    zero_tensors: bool,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    deterministic: bool,
    generator: Generator | None,
    rng_state: Tensor | None,
    /,
) -> list[Tensor]:
    options = gather_options(
        dropout_p, softmax_scale, causal, (left, right), softcap, alibi_slopes, deterministic
    )
    options = with_sequences(options, cu_seqlens_q, cu_seqlens_k)
    return [*backward(dout, q, k, v, out, lse, (dq, dk, dv), options, rng_state)]


@torch.no_grad()
def fwd_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache_seqlens: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    out: Tensor | None,
    softmax_scale: float,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    rotary_interleaved: bool,
    num_splits: int,
    /,
) -> list[Tensor]:
    """Gives out and the LSE."""
    new = (k, v, rotary_cos, rotary_sin)
    places = (cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    rules = (softmax_scale, causal, (left, right), softcap, rotary_interleaved, alibi_slopes)
    result, lse = flash_attn_with_kvcache(
        q, k_cache, v_cache, *(new + places + rules), num_splits, True
    )
    return [into(out, result), lse]
