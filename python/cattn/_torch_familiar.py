"""Tells in one call that q, k and v are of a kind that went straight to the extension before.

A guard of torch.compile compares each tensor's type, dtype, device and need of a gradient, and its
dispatch keys as the thread's state changes them. Those keys show a negated view, autocast, a trace
and a dispatch mode. Asking for each of these in turn takes more than twice as long.
"""

from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cattn._torch_library import LIBRARY

# Making a guard takes as long as a call, which a program that alternates must not pay each time.
_STRANGERS_PER_GUARD = 64
_strangers = count()
_Guards = getattr(getattr(getattr(torch._C, "_dynamo", None), "guards", None), "TensorGuards", None)

# Only for _native.forward_guarded: it aborts the process on a tensor that has no strides.
guard: Callable[[Tensor, Tensor, Tensor], bool] | None = None


def introduce(q: Tensor, k: Tensor, v: Tensor) -> None:
    """For tensors that the guard did not accept, but that passed every test and lent their data."""
    global guard
    if is_dynamo_compiling():  # it may trace this function though it left the caller alone
        return
    is_aliased = q is k or q is v or k is v  # which a guard never accepts
    if (
        _Guards
        and LIBRARY.exchange
        and not is_aliased
        and next(_strangers) % _STRANGERS_PER_GUARD == 0
    ):
        free = [[None] * x.dim() for x in (q, k, v)]
        guard = _Guards(q, k, v, dynamic_dims_sizes=free, dynamic_dims_strides=free).check
