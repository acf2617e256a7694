"""The PyTorch layer's calls on a KV cache: straight to the extension, or through the operators."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

from cattn import _native
from cattn import _torch_cache_ops as operators
from cattn._library import (
    APPENDED_NAMES,
    SEQUENCE_NAMES,
    Cache,
    Modifiers,
    NewTokens,
    Rules,
    Sequences,
    check_length,
    check_scale,
    count_sequences,
    found_scales,
    wants_fp32,
)
from cattn._modifiers import check_sinks
from cattn._torch_autocast import autocast
from cattn._torch_cache_ops import append_directly, attend_directly, note_writes
from cattn._torch_direct import (
    PLAIN_TYPES,
    can_call_without_gradients,
    expect_tensor,
)
from cattn._torch_library import LIBRARY
from cattn._torch_schemas import python_number

_CACHE_NAMES = ("page_table", "cache_rows", "k_scale", "v_scale", "tree_mask")
_NEW_NAMES = ("k", "v", "rotary.cos", "rotary.sin", "slots", "positions")


def _is_ready(arrays: tuple[Any, ...]) -> bool:
    """Whether nothing watches the call, and each of these is None or a tensor that is just its
    memory. A decode step is mostly host time, so the extension is left to find all other faults."""
    if (
        is_dynamo_compiling()
        or forward_ad._current_level >= 0
        or _python_dispatch._is_in_torch_dispatch_mode
        or _len_torch_dispatch_stack()
        or _is_tracing()
    ):
        return False
    is_recording = torch.is_grad_enabled()
    for x in arrays:
        if x is not None and (
            type(x) not in PLAIN_TYPES or x.is_neg() or (is_recording and x.requires_grad)
        ):
            return False
    return True


def cache_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    sequences: Sequences,
    rules: Rules,
    modifiers: Modifiers | None,
    cache: Cache,
    new: NewTokens | None,
    out_dtype: Any,
    return_lse: bool,
) -> Any:
    if is_dynamo_compiling() or _is_any_autocast_enabled():
        k, v = (None, None) if new is None else new[:2]
        q, k, v, modifiers = autocast(q, k, v, modifiers)
        new = None if new is None else (k, v, *new[2:])
    arrays = (q, k_cache, v_cache, *sequences, *cache[:5])
    if new is not None:
        arrays += new[:6]
    if modifiers is not None:
        arrays += (modifiers.sinks, modifiers.alibi)
    if _is_ready(arrays) and k_cache is not None and v_cache is not None:
        if modifiers is not None and modifiers.sinks is not None:
            check_sinks(modifiers.sinks, q)  # the extension would broadcast them
        fp32 = out_dtype is not None and wants_fp32(out_dtype, q.dtype, torch.float32)
        try:
            results = _native.cache_forward(
                LIBRARY,
                q,
                k_cache,
                v_cache,
                sequences,
                rules,
                modifiers,
                cache,
                new,
                fp32,
                return_lse,
            )
        except (TypeError, ValueError):
            pass  # perhaps integers of another dtype or device: the long way converts, or explains
        else:
            if new is not None:
                note_writes(k_cache, v_cache, cache, new)
            return results
    return _attend_any(
        q, k_cache, v_cache, sequences, rules, modifiers, cache, new, out_dtype, return_lse
    )


def append(k_cache: Any, v_cache: Any, sequences: Sequences, cache: Cache, new: NewTokens) -> None:
    if _is_ready((k_cache, v_cache, *sequences, *cache[:5], *new[:6])) and k_cache is not None:
        try:
            _native.append(LIBRARY, None, k_cache, v_cache, sequences, cache, new)
        except (TypeError, ValueError):
            pass
        else:
            return note_writes(k_cache, v_cache, cache, new)
    sequences, cache, new = to_tensors(new[0], APPENDED_NAMES, sequences, cache, new)
    named = {"k_cache": expect_tensor("k_cache", k_cache, "k"), "v_cache": v_cache}
    if check_tensors("k", named, APPENDED_NAMES, sequences, cache, new):
        return append_directly(None, k_cache, v_cache, sequences, cache, new)
    return _dispatch_append(None, k_cache, v_cache, sequences, cache, new)


def _integers(name: str, values: Any) -> Any:
    if values is None or isinstance(values, Tensor):
        return values
    try:
        tensor = torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be a tensor, or lists of integers of one length") from None
    return tensor if tensor.numel() else tensor.int()


def scale_tensor(name: str, scale: Any, beside: Tensor) -> Any:
    if scale is None or isinstance(scale, Tensor):
        return scale
    if not isinstance(scale, (int, float)) and getattr(scale, "ndim", 0) == 0:
        scale = python_number(scale)
    check_scale(name, scale)
    return beside.new_full((), scale, dtype=torch.float32)


def to_tensors(
    tokens: Tensor, names: tuple[str, ...], sequences: Sequences, cache: Cache, new: Any
) -> tuple[Sequences, Cache, Any]:
    """Of lists and numbers. `tokens` is q or the new keys. A graph can capture a number's fill."""
    offsets, _, lengths, k_lengths, *starts = sequences
    offsets = _integers(names[0], offsets)
    if type(k_lengths).__module__ == "numpy" and k_lengths.ndim == 0:
        k_lengths = k_lengths.item()
    if isinstance(k_lengths, (int, torch.SymInt)):
        check_length(k_lengths)
        shape = (count_sequences(tokens, offsets),)
        k_lengths = tokens.new_full(shape, k_lengths, dtype=torch.int32)  # type: ignore[arg-type]
    elif isinstance(k_lengths, Tensor) and k_lengths.ndim == 0:
        k_lengths = k_lengths.expand(count_sequences(tokens, offsets))  # item() would wait
    named = zip(names, (offsets, None, lengths, k_lengths, *starts), strict=True)
    page_table, cache_rows, k_scale, v_scale, *rest = cache
    cache = (
        _integers("page_table", page_table),
        _integers("cache_rows", cache_rows),
        scale_tensor("k_scale", k_scale, tokens),
        scale_tensor("v_scale", v_scale, tokens),
        *rest,
    )
    if new is not None:
        new = (*new[:4], _integers("slots", new[4]), _integers("positions", new[5]), *new[6:])
    return tuple(_integers(name, x) for name, x in named), cache, new


def check_tensors(
    like: str,
    others: dict[str, Any],
    names: tuple[str, ...],
    sequences: Sequences,
    cache: Cache,
    new: NewTokens | None,
) -> bool:
    """Refuses what no way serves, and tells whether the extension can be called directly."""
    values = (*sequences, *cache[:5], *(new or ()))
    named = (*others.items(), *zip((*names, *_CACHE_NAMES, *_NEW_NAMES), values, strict=False))
    tensors = {name: expect_tensor(name, x, like) for name, x in named if x is not None}
    is_direct = can_call_without_gradients(tensors, "a cache", "cattn.attention")
    for name, x in tensors.items():
        if name in ("k_cache", "v_cache") and not is_dynamo_compiling() and x.is_neg():
            raise ValueError(f"{name} is a negated view; a cache must be readable in place")
    return is_direct


def _looks_latent(k_cache: Tensor, v_cache: Tensor) -> bool:
    """Whether v_cache can be some of k_cache's columns. A compiler shows no addresses."""
    is_narrower = v_cache.ndim == k_cache.ndim == 4 and v_cache.shape[3] < k_cache.shape[3]
    return v_cache is k_cache or (is_narrower and v_cache.stride() == k_cache.stride())


def _dispatch_append(
    q: Any, k_cache: Any, v_cache: Any, sequences: Sequences, cache: Cache, new: NewTokens
) -> None:
    # A compiler may copy a cache that it is told is written twice. Any other v_cache stays, so that
    # the library refuses it if v is missing.
    if new[1] is None and v_cache is not None and _looks_latent(k_cache, v_cache):
        v_cache = None
    found = found_scales(cache, new)
    read = [x if y is None else None for x, y in zip(cache[2:4], found, strict=True)]
    rest = (*cache[:2], *read, *new[:6], bool(new[6]), python_number(new[7]), cache[5], *found)
    operators.append(k_cache, v_cache, q, sequences[0], *sequences[2:], *rest)


def _attend_any(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    sequences: Sequences,
    rules: Rules,
    modifiers: Modifiers | None,
    cache: Cache,
    new: NewTokens | None,
    out_dtype: Any,
    return_lse: bool,
) -> Any:
    sequences, cache, new = to_tensors(q, SEQUENCE_NAMES, sequences, cache, new)
    m = Modifiers() if modifiers is None else modifiers
    named = {
        "q": q,
        "k_cache": expect_tensor("k_cache", k_cache),
        "v_cache": expect_tensor("v_cache", v_cache),
        "sinks": m.sinks,
        "alibi": m.alibi,
    }
    if check_tensors("q", named, SEQUENCE_NAMES, sequences, cache, new):
        return attend_directly(
            q, k_cache, v_cache, sequences, rules, modifiers, cache, new, out_dtype, return_lse
        )
    if out_dtype is not None:
        wants_fp32(out_dtype, q.dtype, torch.float32)
    options = operators.flatten_options(sequences, rules, m, cache)
    if new is not None:
        turned = None if new[2] is None else q.clone(memory_format=torch.contiguous_format)
        _dispatch_append(turned, k_cache, v_cache, sequences, cache, new)
        q = q if turned is None else turned
    results = operators.cache_attention(q, k_cache, v_cache, out_dtype, *options)
    return results if return_lse else results[0]
