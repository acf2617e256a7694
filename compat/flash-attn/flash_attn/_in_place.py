"""Writing in place where flash-attn's rotary kernel does, and telling autograd of it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta, _set_creation_meta
from torch.autograd.function import BackwardCFunction
from torch.autograd.grad_mode import _unsafe_preserve_version_counter

_WAS_BASE = "cattn_was_base"  # marks the node that made a base, which a write then replaces
_STALE = (
    "a rotary embedding turned a part from unbind, split or a custom function in place, and that "
    "memory also gets a gradient through a view or a use from before; pass inplace=False, or go on "
    "only with the tensor that was turned"
)


def _origin(x: Tensor, base: Tensor) -> tuple[Any, int, Tensor]:
    """The node and the slot at which the history of a view meets that of the other views, and a
    tensor that lies in memory as that slot's did."""
    node: Any = x.grad_fn
    slot = x.output_nr
    while node is not base.grad_fn and _WAS_BASE not in node.metadata:
        if isinstance(node, BackwardCFunction):  # its result was a view, whose base has no history
            return node, slot, x if node is x.grad_fn else base
        if node.name().endswith("CopySlices"):
            break
        node, slot = node.next_functions[0]
    node.metadata[_WAS_BASE] = True
    return node, slot, base


def _refuse_other_gradients(x: Tensor, base: Tensor, source: Tensor) -> None:
    """Earlier views of x's memory are not told of the write, so autograd would take what they read
    afterwards for the old values. Only `source`, which the write reads, may send those a gradient.
    """
    node, slot, whole = _origin(x, base)
    shape, strides = whole.shape, whole.stride()
    part = x.shape, x.stride(), x.storage_offset() - whole.storage_offset()
    if math.prod(node._input_metadata[slot].shape) != whole.numel():
        raise RuntimeError("x is a part of a custom function's partial view; pass inplace=False")
    arrived: list[Tensor | None] = []

    @torch.no_grad()
    def check(gradients: tuple[Tensor | None, ...]) -> None:
        own, total = arrived.pop() if arrived else None, gradients[slot]
        if total is not None:
            total = total.reshape(shape)
            if total.stride() != strides or total.storage_offset():
                total = total.new_empty_strided(shape, strides).copy_(total)
            found = total.as_strided(*part)
            is_own = (found == (0 if own is None else own)) | found.isnan()
            torch._assert_async(is_own.all(), _STALE)

    source.register_hook(arrived.append)  # type: ignore[no-untyped-call]
    node.register_prehook(check)


def _write(x: Tensor, base: Tensor, result: Tensor) -> Tensor:
    if result.requires_grad and not (base.is_leaf and base.requires_grad):
        return x.copy_(result)
    # A leaf has no history to extend. The result has the gradient of the values that it had.
    x.detach().copy_(result.detach())
    return result if result.requires_grad else x


def _write_to_protected_view(x: Tensor, base: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Autograd forbids a write to a view from `unbind`, `split` or a custom function, and once the
    version has changed, the use of the other parts. The original allows both."""
    kind, is_saved = _get_creation_meta(x), x._use_count() > 1  # type: ignore[attr-defined]
    source = x.view_as(x)
    if source.grad_fn is not None and not (base.is_leaf and base.requires_grad):
        _refuse_other_gradients(x, base, source)
    result = change(source)
    if not base.requires_grad:  # a custom function made it, and it needs a history of its own
        with _unsafe_preserve_version_counter(x):
            base.as_strided(x.shape, x.stride(), x.storage_offset()).copy_(result)
    _set_creation_meta(x, CreationMeta.DEFAULT)
    with _unsafe_preserve_version_counter(x):
        written = _write(x, base, result)
    if is_saved:  # the operator that saved x must find that it has changed
        torch.autograd.graph.increment_version(x)
    _ = x.grad_fn  # a view renews its history when that is read
    _set_creation_meta(x, kind)
    return written


def overwrite(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Copies change(x) into x, and returns x or a tensor that equals it."""
    if not x.requires_grad:
        return x.copy_(change(x))
    if x._base is None:
        return _write(x, x, change(x))
    if torch.compiler.is_compiling() or _get_creation_meta(x) == CreationMeta.DEFAULT:
        return _write(x, x._base, change(x))
    return _write_to_protected_view(x, x._base, change)
