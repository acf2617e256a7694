"""FlashAttention-3's private passes, which TransformerEngine and ring attention call."""

import torch
from torch import Tensor

from cattn_compat.cache import NewTokens, find_places
from cattn_compat.calls import into, softmax_d
from flash_attn_3._passes import (
    Results,
    backward,
    forward_over_cache,
    forward_varlen,
    gather_rules,
    with_accumulators,
)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Results:
    """All the public functions in one. With new tokens, pages or chosen rows, k is a cache."""
    window = (window_size_left, window_size_right)
    options = gather_rules(softmax_scale, causal, window, attention_chunk, softcap)
    options["q_lengths"] = seqused_q
    descales = (q_descale, k_descale, v_descale)
    if k_new is None and page_table is None and kv_batch_idx is None and rotary_cos is None:
        options["k_lengths"], options["k_starts"] = seqused_k, leftpad_k
        offsets = (cu_seqlens_q, cu_seqlens_k)
        out, lse = forward_varlen(q, k, v, qv, descales, offsets, options, True)
        return with_accumulators(into(out_, out), lse)

    if cu_seqlens_k is not None and k.dim() == 3 and seqused_k is not None:
        # Packed keys are a cache of one row, in which a sequence's offset is more left padding.
        first = cu_seqlens_k[:-1]
        k, v, kv_batch_idx = k[None], v[None], torch.zeros_like(first)
        seqlens_rotary = seqused_k if seqlens_rotary is None else seqlens_rotary
        seqused_k, leftpad_k = first + seqused_k, first if leftpad_k is None else first + leftpad_k
    new = NewTokens(
        k_new, v_new, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, seqlens_rotary
    )
    places = find_places(page_table, kv_batch_idx, leftpad_k)
    options |= {"q_offsets": cu_seqlens_q, "return_lse": True}
    out, lse = forward_over_cache(q, k, v, qv, descales, seqused_k, new, places, options)
    return with_accumulators(into(out_, out), lse)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # so spelt in the original
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Fills dq, dk and dv, and gives softmax_d."""
    window = (window_size_left, window_size_right)
    options = gather_rules(softmax_scale, is_causal, window, 0, softcap)
    options |= {"q_lengths": sequed_q, "k_lengths": sequed_k, "deterministic": deterministic}
    offsets = (cu_seqlens_q, cu_seqlens_k)
    with torch.no_grad():
        backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), offsets, options)
        return softmax_d(dout, out)
