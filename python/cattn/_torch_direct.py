"""Calls of the extension on tensors that hold their own data, unseen by the rest of PyTorch.

The extension reads a tensor's memory, and PyTorch lends that without a word even where the memory
is not the whole story: a lazy negation, a subclass, a trace being recorded. `is_plain` tells.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from cattn import _native
from cattn._library import (
    Given,
    Gradients,
    Modifiers,
    Prepared,
    Rules,
    Sequences,
    Targets,
    to_int32,
    type_name,
    wants_fp32,
)
from cattn._modifiers import check
from cattn._torch_library import LIBRARY

_INT32 = torch.iinfo(torch.int32)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# From a summary's data to its tensor and that tensor's version at the time. Were the version in the
# Summary, compiled code would be specialised on it, and could not compare it when it runs.
_sources: Any = WeakIdKeyDictionary()


def is_plain(*values: object) -> bool:
    """Whether nothing watches the call, and each tensor among the values is just its memory."""
    if is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing():
        return False
    # An export's tracer of real tensors is on a stack of its own, behind a slower test.
    if _is_torch_function_mode_enabled() and _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH):
        return False
    for x in values:
        if (
            x is not None
            and isinstance(x, Tensor)
            and (type(x) not in PLAIN_TYPES or x.is_neg() or x.is_meta or x._is_zerotensor())
        ):
            return False
    return True


def refuse_transforms(names: Iterable[str], tensors: Iterable[Tensor]) -> None:
    if is_dynamo_compiling():
        return
    if _are_functorch_transforms_active():
        raise NotImplementedError("cattn cannot run under vmap or another transform of torch.func")
    if forward_ad._current_level >= 0:
        for name, tensor in zip(names, tensors, strict=True):
            if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
                raise NotImplementedError(f"{name} has a tangent, and cattn has no forward mode")


def is_sharded(x: Tensor) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return type(x).__name__ == "DTensor"


def can_call_without_gradients(tensors: dict[str, Tensor], what: str, instead: str) -> bool:
    """For a call that has no backward pass. It refuses what no way serves, and tells whether the
    extension can be called directly."""
    refuse_transforms(tensors, tensors.values())
    for name, x in tensors.items():
        if is_sharded(x):
            raise NotImplementedError(f"{name} is a DTensor; pass its local shard")
        if x.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                f"{name} requires a gradient, and {what} has no backward pass; use "
                f"torch.no_grad(), or {instead}"
            )
    return is_plain(*tensors.values())


def expect_tensor(name: str, value: object, like: str = "q") -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type_name(value)}; it must be a torch.Tensor, like {like}")
    return value


def readable(name: str, value: object) -> Tensor:
    tensor = expect_tensor(name, value)
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise NotImplementedError(
            f"{name} is a {type_name(tensor)}; it must be a tensor that holds its own data"
        )
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _clamped(name: str, tensor: Tensor) -> Tensor:
    """A new int32 tensor, in which what was out of range still is."""
    if tensor.dtype not in _INTEGERS:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be int32 or int64")
    return tensor.long().clamp(_INT32.min, _INT32.max).int().contiguous()


def _refuse_capture(name: str, q: Tensor) -> None:
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError(f"{name} is on the host; in a CUDA graph it must be on {q.device}")


def table(name: str, values: Tensor, q: Tensor) -> Tensor:
    """Like `indices`, for any shape. It refuses no value, since unused entries may be anything."""
    if values.dtype is torch.int32 and (q.is_cpu or not values.is_cpu):
        return values.contiguous()
    if not values.is_cpu:
        return _clamped(name, values)
    _refuse_capture(name, q)
    return _clamped(name, values).to(q.device, non_blocking=True)


def indices(name: str, values: Any, q: Tensor) -> Tensor:
    """Offsets or lengths as contiguous int32 beside q, without waiting for a device."""
    if isinstance(values, Tensor):
        tensor = readable(name, values)
        if tensor.dtype is torch.int32 and (q.is_cpu or not tensor.is_cpu):
            return tensor.contiguous()
        if not tensor.is_cpu:
            return _clamped(name, tensor)
    _refuse_capture(name, q)
    converted = to_int32(name, values)
    if not converted:
        return q.new_empty(0, dtype=torch.int32)
    # The driver has read pageable memory by the time the copy returns.
    return torch.frombuffer(converted, dtype=torch.int32).to(q.device, non_blocking=True)


def convert_sequences(sequences: Sequences, q: Tensor) -> Sequences:
    q_offsets, k_offsets, q_lengths, k_lengths, q_starts, k_starts = sequences
    converted = None if q_offsets is None else indices("q_offsets", q_offsets, q)
    return (
        converted,
        converted if k_offsets is q_offsets else indices("k_offsets", k_offsets, q),
        None if q_lengths is None else indices("q_lengths", q_lengths, q),
        None if k_lengths is None else indices("k_lengths", k_lengths, q),
        None if q_starts is None else indices("q_starts", q_starts, q),
        None if k_starts is None else indices("k_starts", k_starts, q),
    )


def summarize(mask_or_bias: Tensor) -> Tensor:
    data = mask_or_bias.new_empty(_native.plan_summary(LIBRARY, mask_or_bias), dtype=torch.uint8)
    _native.summarize(LIBRARY, mask_or_bias, data)
    return data


def watch_for_changes(mask_or_bias: Tensor, data: Tensor) -> None:
    if not mask_or_bias.is_inference():  # those count no versions
        _sources[data] = mask_or_bias, mask_or_bias._version


def check_modifiers(
    q: Tensor, k: Tensor, sequences: Sequences | None, modifiers: Modifiers
) -> None:
    check(q, k, sequences, modifiers)
    for name, data in (("mask", modifiers.mask_summary), ("bias", modifiers.bias_summary)):
        source = None if data is None else _sources.get(data)
        if source is not None and source[0]._version != source[1]:
            raise ValueError(
                f"{name} was changed in place after cattn.summarize; it needs a new summary"
            )


def prepare(
    q: Any,
    k: Any,
    v: Any,
    sequences: Sequences | None,
    rules: Rules,
    modifiers: Modifiers | None,
    out_dtype: Any,
) -> Prepared:
    if sequences is not None:
        sequences = convert_sequences(sequences, q)
    if modifiers is not None:
        check_modifiers(q, k, sequences, modifiers)
    fp32_out = out_dtype is not None and wants_fp32(out_dtype, q.dtype, torch.float32)
    return LIBRARY, q, k, v, sequences, rules, modifiers, fp32_out


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    rules: Rules,
    modifiers: Modifiers | None,
    deterministic: bool,
    given: Given,
    into: Targets,
) -> Gradients:
    out, lse, dout, dlse = given
    if dout.dtype is not q.dtype and dout.dtype is out.dtype is torch.float32:
        dout = dout.to(q.dtype)
    sequences = convert_sequences(sequences, q)
    if modifiers is not None:
        check_modifiers(q, k, sequences, modifiers)
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    return _native.backward(
        LIBRARY, q, k, v, sequences, rules, modifiers, deterministic, out, lse, dout, dlse, *into
    )
