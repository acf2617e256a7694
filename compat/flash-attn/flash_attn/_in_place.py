"""Writing in place where flash-attn's rotary kernel does, and telling autograd of it."""

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta, _set_creation_meta
from torch.autograd.grad_mode import _unsafe_preserve_version_counter


def _write(x: Tensor, base: Tensor, result: Tensor) -> Tensor:
    if result.requires_grad and not (base.is_leaf and base.requires_grad):
        return x.copy_(result)
    # A leaf has no history to extend. The result has the gradient of the values that it had.
    x.detach().copy_(result.detach())
    return result if result.requires_grad else x


def _write_to_protected_view(x: Tensor, base: Tensor, result: Tensor) -> Tensor:
    """Autograd forbids a write to a view from `unbind`, `split` or a custom function, and once the
    version has changed, the use of the other parts. The original allows both."""
    kind, is_saved = _get_creation_meta(x), x._use_count() > 1  # type: ignore[attr-defined]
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


def overwrite(x: Tensor, result: Tensor) -> Tensor:
    """Copies the result into x, and returns x or a tensor that equals it."""
    if not x.requires_grad:
        return x.copy_(result)
    if x._base is None:
        return _write(x, x, result)
    if torch.compiler.is_compiling() or _get_creation_meta(x) == CreationMeta.DEFAULT:
        return _write(x, x._base, result)
    return _write_to_protected_view(x, x._base, result)
