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


def number(x: Any) -> Any:
    """The originals' bindings read a tensor's value, and give it no gradient."""
    return x.item() if isinstance(x, Tensor) else x


def if_positive(x: Any) -> Any:
    """For an option that is otherwise off."""
    x = number(x)
    return x if x is not None and x > 0 else None


def rules(
    softmax_scale: float | None,
    causal: bool | None,
    window_size: Sequence[int | None],
    softcap: float | None,
) -> Options:
    return {
        "scale": number(softmax_scale),
        "causal": bool(causal),
        "window": _window(window_size),
        "softcap": if_positive(softcap),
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


def into(target: Tensor | None, result: Tensor) -> Tensor:
    """For a result that the caller may have brought a tensor for."""
    return result if target is None else target.copy_(result)


def differentiate(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    """The work of the originals' private backward passes."""
    # ring-flash-attention keeps dq.to(float32) as a copy while it has dq filled again.
    if q.dtype == torch.float32:
        raise NotImplementedError(
            "q is float32; as in the original, the private backward passes take only bfloat16 and "
            "float16, which their callers rely on. Use cattn.attention_backward"
        )
    with without_autocast(q):
        return cattn.attention_backward(dout, q, k, v, out, lse, _literal=True, **options)


def softmax_d(dout: Tensor, out: Tensor) -> Tensor:
    """Each row's dout . out, in the LSE's shape."""
    zero = out.new_zeros(1, dtype=torch.float32)  # it widens the products, and copies no factor
    return torch.addcmul(zero, dout, out).sum(-1).mT.contiguous()


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reason: str, compute: Callable[[], Any], *_inputs: Tensor) -> Any:
        ctx.reason = reason
        return compute()

    @staticmethod
    def backward(ctx: Any, *_gradients: Tensor) -> NoReturn:
        raise NotImplementedError(f"there is no backward pass {ctx.reason}, as in the original")


def without_backward(reason: str, compute: Callable[[], Any], *inputs: Tensor | None) -> Any:
    """The originals take inputs that require a gradient. Only a backward pass that is run fails."""
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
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
