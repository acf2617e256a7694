"""The conventions of both originals, put into cattn's terms."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

import cattn

Options = dict[str, Any]
"""Keyword arguments of cattn's calls."""


def _window(window_size: Any) -> tuple[Any, Any] | None:
    """From any pair of integers, such as a tensor. A negative one is no bound."""
    try:
        left, right = [
            x if x is None or isinstance(x, (int, torch.SymInt)) else operator.index(x)
            for x in window_size
        ]
    except (TypeError, ValueError):
        raise TypeError(f"window_size is {window_size!r}; it must be (left, right)") from None
    left, right = [None if bound is None or bound < 0 else bound for bound in (left, right)]
    return None if left is None and right is None else (left, right)


def rules(
    softmax_scale: float | None,
    causal: bool | None,
    window_size: Sequence[int | None],
    softcap: float | None,
) -> Options:
    if isinstance(softmax_scale, Tensor) and not softmax_scale.requires_grad:
        softmax_scale = softmax_scale.item()  # as PyTorch's bindings do for the originals
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": _window(window_size),
        "softcap": softcap or None,
    }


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


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reason: str, compute: Callable[[], Any], *_inputs: Tensor) -> Any:
        ctx.reason = reason
        return compute()

    @staticmethod
    def backward(ctx: Any, *_gradients: Tensor) -> NoReturn:
        raise NotImplementedError(f"there is no backward pass {ctx.reason}, as in the original")


def without_backward(reason: str, compute: Callable[[], Any], *inputs: Tensor) -> Any:
    """The originals take inputs that require a gradient. Only a backward pass that is run fails."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        return _WithoutBackward.apply(reason, compute, *inputs)  # type: ignore[no-untyped-call]
    return compute()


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
