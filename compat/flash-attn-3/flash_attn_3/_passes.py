"""The forward and backward passes, with FlashAttention-3's arguments and results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import cattn
from cattn_compat.cache import NewTokens, attend_to_cache
from cattn_compat.calls import (
    Options,
    attend,
    check_axes,
    differentiate,
    if_positive,
    into,
    rules,
    without_backward,
)
from cattn_compat.fp8 import Descales, check_no_fp8_with_qv, is_fp8, with_descales

Offsets = tuple[Tensor | None, Tensor | None]
"""Of the queries and of the keys. A side without any is dense."""

Results = tuple[Tensor, Tensor, Tensor, Tensor]
"""out, the LSE, and the splits' partial results of both."""


def gather_rules(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    attention_chunk: int,
    softcap: float,
) -> Options:
    chunk = if_positive(attention_chunk)
    return rules(softmax_scale, causal, window_size, softcap) | {"chunk": chunk}


def _check_qv(qv: Tensor, q: Tensor, v: Tensor) -> None:
    shape = [*q.shape[:-1], v.shape[-1]]
    if list(qv.shape) != shape or qv.dtype != q.dtype:
        raise ValueError(
            f"qv is {qv.dtype} {list(qv.shape)}; it must be {q.dtype} {shape}, like the output"
        )


def _packed_sides(q: Tensor, k: Tensor, offsets: Offsets) -> Options:
    """If either side is packed, a dense one is packed too, with sequences that are equally long."""
    packed = {}
    for name, x, given in zip("qk", (q, k), offsets, strict=True):
        check_axes(name, x, f"cu_seqlens_{name}", given)
        if given is not None:
            packed[f"{name}_offsets"] = given
        elif offsets[0] is not None or offsets[1] is not None:
            rows = torch.arange(len(x) + 1, dtype=torch.int32, device=x.device)
            packed[f"{name}_offsets"] = rows * x.shape[1]
    return packed


def forward(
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

        return without_backward("in FP8", compute, q, k, v, *descales)
    if qv is not None:  # q . k + qv . v is one longer product, whose default scale is the right one
        _check_qv(qv, q, v)
        q, k = torch.cat((qv, q), -1), torch.cat((v, k), -1)
    return attend(q, k, v, options, return_lse)


def forward_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    descales: Descales,
    offsets: Offsets,
    options: Options,
    return_lse: bool,
) -> Any:
    packed, dense_shape = _packed_sides(q, k, offsets), q.shape[:2]
    if not packed:
        return forward(q, k, v, qv, descales, options, return_lse)
    q, k, v = (x.flatten(0, -3) for x in (q, k, v))
    qv = None if qv is None else qv.flatten(0, -3)
    results = forward(q, k, v, qv, descales, options | packed, return_lse)
    if offsets[0] is not None:
        return results
    if not return_lse:
        return results.unflatten(0, dense_shape)
    out, lse = results
    return out.unflatten(0, dense_shape), lse.unflatten(1, dense_shape).transpose(0, 1).contiguous()


def forward_over_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    qv: Tensor | None,
    descales: Descales,
    cache_seqlens: int | Tensor | None,
    new: NewTokens,
    places: Options,
    options: Options,
) -> Any:
    check_no_fp8_with_qv(k_cache, qv)
    if qv is not None:
        _check_qv(qv, q, v_cache)
    if is_fp8(k_cache):
        places = places | {"k_scale": descales[1], "v_scale": descales[2]}
    return attend_to_cache(
        q, k_cache, v_cache, cache_seqlens, new, places, options, qv, descales[0]
    )


def with_accumulators(out: Tensor, lse: Tensor) -> Results:
    """cattn keeps its splits to itself, so theirs are empty."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    targets: Sequence[Tensor | None],
    offsets: Offsets,
    options: Options,
) -> None:
    """Fills those of dq, dk and dv that are given."""
    options = options | _packed_sides(q, k, offsets)
    if q.dim() == k.dim():
        options |= dict(zip(("dq", "dk", "dv"), targets, strict=True))
        differentiate(dout, q, k, v, out, lse, options)
        return
    if offsets[0] is None:
        lse = lse.transpose(0, 1).flatten(1)
    dout, q, k, v, out = (x.flatten(0, -3) for x in (dout, q, k, v, out))
    gradients = differentiate(dout, q, k, v, out, lse, options)
    for target, gradient in zip(targets, gradients, strict=True):
        if target is not None:  # whose first two axes may not merge
            target.copy_(gradient.view(target.shape))


def combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    if out is not None:
        if out.shape != out_partial.shape[1:] or out_dtype not in (None, out.dtype):
            raise ValueError(
                f"out is {out.dtype} {list(out.shape)}; it must be {out_dtype or out.dtype} "
                f"{list(out_partial.shape[1:])}"
            )
        out_dtype = out.dtype
    merged, lse = cattn.merge(out_partial.unbind(), lse_partial.mT.unbind(), out_dtype=out_dtype)
    return into(out, merged), lse.mT
