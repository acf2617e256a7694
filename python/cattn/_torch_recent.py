"""Recognises the inputs of recent calls that went straight to the extension.

Asking three tensors and the thread everything that matters takes a dozen calls into PyTorch. The
guard that torch.compile puts on its inputs does it in one. It compares types, dtypes, devices,
ranks, requires_grad, and dispatch keys as the thread modifies them, which covers lazy negation,
autocast, torch.func and torch.jit.trace. It does not see dispatch modes or tangents.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Guard = Callable[[Any, Any, Any], bool]

RECENT: list[Guard] = []
"""The latest first."""

_MOST = 4


def _guard(q: Tensor, k: Tensor, v: Tensor) -> Guard:
    any_size = [[None] * x.dim() for x in (q, k, v)]
    module: Any = torch._C._dynamo.guards
    check: Guard = module.TensorGuards(
        q, k, v, dynamic_dims_sizes=any_size, dynamic_dims_strides=any_size
    ).check
    return check


def _guards_work() -> bool:
    """They are private to PyTorch, so they are tried first. Without them a call is only slower."""
    q, k, v, other = (torch.empty(size, device="cpu") for size in (2, 2, 2, 3))
    try:
        guard = _guard(q, k, v)
        return guard(q, k, other) and not guard(q, k, torch._neg_view(v))
    except (AttributeError, TypeError):
        return False


_working: bool | None = None


def remember(q: Tensor, k: Tensor, v: Tensor) -> None:
    """Only for inputs that the extension has taken: making a guard of a nested tensor aborts."""
    global _working
    if _working is None:  # not at import, which may happen under a tracer
        _working = _guards_work()
    if _working and q is not k is not v is not q:  # a guard never passes one tensor twice
        RECENT[:] = [_guard(q, k, v), *RECENT[: _MOST - 1]]
