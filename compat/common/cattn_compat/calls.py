"""The conventions of both originals, put into cattn's terms."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

import cattn

Options = dict[str, Any]
"""Keyword arguments of cattn's calls."""


def rules(
    softmax_scale: float | None,
    causal: bool | None,
    window_size: Sequence[int | None],
    softcap: float | None,
) -> Options:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}; it must be (left, right)")
    left, right = [None if bound is None or bound < 0 else bound for bound in window_size]
    if isinstance(softmax_scale, Tensor) and not softmax_scale.requires_grad:
        softmax_scale = softmax_scale.item()  # as PyTorch's bindings do for the originals
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": None if left is None and right is None else (left, right),
        "softcap": softcap or None,
    }


def packing(cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None) -> Options:
    """Without offsets, the batch is dense. cattn would let q's stand in for missing ones."""
    if cu_seqlens_q is None and cu_seqlens_k is None:
        return {}
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise NotImplementedError(
            "only one of cu_seqlens_q and cu_seqlens_k is given; cattn's stand-in takes packed "
            "queries with keys that are not packed only in flash_attn_with_kvcache"
        )
    return {"q_offsets": cu_seqlens_q, "k_offsets": cu_seqlens_k}


def without_autocast(q: Tensor) -> contextlib.AbstractContextManager[Any]:
    """cattn would follow autocast, but the originals always give q's dtype."""
    device = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != q.dtype:
        return torch.autocast(device, enabled=False)
    return contextlib.nullcontext()


def attend(q: Any, k: Any, v: Any, options: Options, return_lse: bool) -> Any:
    """Over a dense batch, a packed one, or pages, as the options imply."""
    call: Callable[..., Any] = cattn.attention
    if "page_table" in options:
        call = cattn.cache_attention
    elif "q_offsets" in options:
        call = cattn.packed_attention
    with without_autocast(q) if isinstance(q, Tensor) else contextlib.nullcontext():
        return call(q, k, v, return_lse=bool(return_lse), _literal=True, **options)


def check_axes(name: str, x: Tensor, offsets_name: str, offsets: Tensor | None) -> None:
    if x.dim() != (4 if offsets is None else 3):
        axes = "[batch, tokens, heads, dim]"
        if offsets is not None:
            axes = f"[tokens, heads, dim], since {offsets_name} is given"
        raise ValueError(f"{name} has shape {list(x.shape)}; it must be {axes}")


def unpack(name: str, packed: Tensor, parts: int, axes: int) -> tuple[Tensor, ...]:
    """The views of a tensor that holds several side by side, as [..., parts, heads, dim]."""
    if packed.dim() != axes or packed.shape[-3] != parts:
        tokens = "batch, tokens" if axes == 5 else "tokens"
        raise ValueError(
            f"{name} has shape {list(packed.shape)}; it must be [{tokens}, {parts}, heads, dim]"
        )
    return packed.unbind(-3)


def split_heads(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """q, k and v from [batch, tokens, 3, heads, dim] or [batch, tokens, all their heads, dim]."""
    if qkv.dim() != 4:
        return unpack("qkv", qkv, 3, 5)
    heads = qkv.shape[2]
    if num_heads_q is None or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
        raise ValueError(
            f"num_heads_q is {num_heads_q}; k and v must share the rest of qkv's {heads} heads"
        )
    return qkv.tensor_split([num_heads_q, (heads + num_heads_q) // 2], dim=2)


def refused(name: str, instead: str) -> Callable[..., NoReturn]:
    """For a function that other packages import whether or not they call it."""

    def refuse(*_arguments: object, **_options: object) -> NoReturn:
        raise NotImplementedError(f"cattn's stand-in does not support {name}; use {instead}")

    return refuse
