"""What autocast does to the arguments of a call."""

from typing import Any

import torch
from torch import Tensor

from cattn._library import Modifiers

_HALVES = (torch.bfloat16, torch.float16)


def unexpanded(x: Tensor) -> Tensor:
    """With a size of 1 where the stride is 0, unless the gradient must tell those entries apart."""
    if x.requires_grad and torch.is_grad_enabled():
        return x
    for axis, (size, stride) in enumerate(zip(x.shape, x.stride(), strict=True)):
        if stride == 0 and size > 1:
            x = x.narrow(axis, 0, 1)
    return x


def _widened(x: Any, dtype: torch.dtype) -> Any:
    """A modifier may be in q's dtype or in fp32, which holds the other 16-bit dtype exactly."""
    if not isinstance(x, Tensor) or x.dtype == dtype or x.dtype not in _HALVES:
        return x
    return unexpanded(x).float().expand(x.shape)


def autocast_dtype(q: Tensor) -> torch.dtype | None:
    device = "cuda" if q.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def autocast(
    q: Tensor, k: Any, v: Any, modifiers: Modifiers | None
) -> tuple[Tensor, Any, Any, Modifiers | None]:
    """Like PyTorch's attention, cattn runs in autocast's lower precision."""
    dtype, eligible = autocast_dtype(q), (torch.float32, *_HALVES)
    if dtype is None:
        return q, k, v, modifiers
    q, k, v = [
        x.to(dtype) if isinstance(x, Tensor) and x.dtype in eligible else x for x in (q, k, v)
    ]
    if modifiers is not None:
        bias, sinks, alibi = [_widened(x, dtype) for x in modifiers[:3]]
        summary = modifiers.bias_summary if bias is modifiers.bias else None
        modifiers = Modifiers(bias, sinks, alibi, summary, *modifiers[4:])
    return q, k, v, modifiers
