"""The PyTorch layer.

The extension reads a tensor's memory, and PyTorch lends that without a word even where the memory
is not the whole story: a gradient, a lazy negation, a trace being recorded. Those cases are caught
here. Plain tensors pass one test, which is kept short because a small GPU call is mostly host time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from cattn import _native
from cattn._library import Rules, Sequences, to_int32, type_name, wants_fp32
from cattn._torch_library import LIBRARY

_INT32 = torch.iinfo(torch.int32)
_OTHER_INTEGERS = (torch.int64, torch.int16, torch.int8, torch.uint8)


def _refuse_tracers() -> None:
    """They would not see the call, and would record its output as a constant."""
    keys = torch._C._TorchDispatchModeKey
    if _is_tracing() or any(torch._C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FAKE)):
        raise NotImplementedError(
            "cattn cannot run under torch.jit.trace, make_fx, torch.export or FakeTensorMode"
        )


def _readable(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type_name(tensor)}; it must be a torch.Tensor, like q")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise NotImplementedError(
            f"{name} is a {type_name(tensor)}; it must be a tensor that holds its own data"
        )
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _refuse_gradients(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                f"{name} needs a gradient, and cattn has no backward pass; "
                "call it under torch.no_grad(), or detach the tensor"
            )
        if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
            raise NotImplementedError(f"{name} has a tangent, and cattn has no derivatives")


def _indices(name: str, values: Any, q: Tensor) -> Tensor:
    """Offsets or lengths as contiguous int32 beside q, without waiting for a device."""
    if isinstance(values, Tensor):
        tensor = _readable(name, values)
        if tensor.dtype is torch.int32 and (q.is_cpu or not tensor.is_cpu):
            return tensor.contiguous()
        if not tensor.is_cpu:
            if tensor.dtype not in _OTHER_INTEGERS:
                raise TypeError(f"{name} has dtype {tensor.dtype}; it must be int32 or int64")
            return tensor.long().clamp(_INT32.min, _INT32.max).int().contiguous()
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError(f"{name} is on the host; in a CUDA graph it must be on {q.device}")
    converted = to_int32(name, values)
    if not converted:
        return q.new_empty(0, dtype=torch.int32)
    # The driver has read pageable memory by the time the copy returns.
    return torch.frombuffer(converted, dtype=torch.int32).to(q.device, non_blocking=True)


def _convert_sequences(sequences: Sequences, q: Tensor) -> Sequences:
    q_offsets, k_offsets, q_lengths, k_lengths = sequences
    converted = None if q_offsets is None else _indices("q_offsets", q_offsets, q)
    return (
        converted,
        converted if k_offsets is q_offsets else _indices("k_offsets", k_offsets, q),
        None if q_lengths is None else _indices("q_lengths", q_lengths, q),
        None if k_lengths is None else _indices("k_lengths", k_lengths, q),
    )


def call(
    function: Callable[..., Any],
    q: Any,
    k: Any,
    v: Any,
    sequences: Sequences | None,
    rules: Rules,
    out_dtype: Any,
    return_lse: bool,
) -> Any:
    if is_dynamo_compiling():
        return _call_between_graphs(function, q, k, v, sequences, rules, out_dtype, return_lse)
    if (
        not (type(q) is type(k) is type(v) is Tensor)
        or q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or q.is_neg()
        or k.is_neg()
        or v.is_neg()
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack()
        or _is_tracing()
    ):
        _refuse_tracers()
        q, k, v = _readable("q", q), _readable("k", k), _readable("v", v)
        if function is not _native.plan_forward:
            _refuse_gradients(q=q, k=k, v=v)
    if sequences is not None:
        sequences = _convert_sequences(sequences, q)
    fp32_out = out_dtype is not None and wants_fp32(out_dtype, q.dtype, torch.float32)
    return function(LIBRARY, q, k, v, sequences, rules, fp32_out, return_lse)


# This is torch.compiler.disable without the second that importing the compiler takes.
_call_between_graphs: Callable[..., Any] = _disable_dynamo(call)
