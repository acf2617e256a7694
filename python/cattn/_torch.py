"""The PyTorch layer. It sends a call the cheapest way that gives the right result: straight to the
extension, through an autograd function, or through an operator of the dispatcher.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

from cattn import _native, _torch_direct, _torch_familiar, _torch_ops, ops
from cattn._library import (
    ARRAY_NAMES,
    ARRAYS,
    GIVEN_NAMES,
    TARGET_NAMES,
    Given,
    Gradients,
    Modifiers,
    Prepared,
    Rules,
    Sequences,
    Targets,
    convert_arrays,
    wants_fp32,
)
from cattn._modifiers import Summary, check_gradient
from cattn._torch_autocast import autocast
from cattn._torch_cache import append as append
from cattn._torch_cache import cache_attention as cache_attention
from cattn._torch_direct import expect_tensor, is_plain, is_sharded, readable, refuse_transforms
from cattn._torch_library import LIBRARY
from cattn._torch_merge import merge as merge
from cattn._torch_options import flatten

FP32 = torch.float32


def forward(
    q: Any,
    k: Any,
    v: Any,
    sequences: Sequences | None,
    rules: Rules,
    out_dtype: Any,
    return_lse: bool,
    deterministic: bool,
) -> Any:
    # A small GPU call is mostly host time, so inference gets as few tests as will do.
    if not (
        is_dynamo_compiling()
        or type(q) is not Tensor
        or type(k) is not Tensor
        or type(v) is not Tensor
        or forward_ad._current_level >= 0
        or _python_dispatch._is_in_torch_dispatch_mode  # on any thread, but an export's too
    ):
        is_simple = sequences is None and out_dtype is None
        try:
            if is_simple:
                guard = _torch_familiar.guard
                results = _native.forward_guarded(LIBRARY, q, k, v, guard, rules, return_lse)
                if results is not None:
                    return results
            if not (
                q.requires_grad
                or k.requires_grad
                or v.requires_grad
                or q.is_neg()
                or k.is_neg()
                or v.is_neg()
                or _len_torch_dispatch_stack()
                or _is_tracing()
                or _is_any_autocast_enabled()
            ):
                if not is_simple:
                    prepared = _torch_direct.prepare(q, k, v, sequences, rules, None, out_dtype)
                    return _native.forward(*prepared, return_lse)
                results = _native.forward(LIBRARY, q, k, v, None, rules, None, False, return_lse)
                _torch_familiar.introduce(q, k, v)
                return results
        except TypeError:
            pass  # perhaps a tensor without memory: the long way serves it, or says why not
    return forward_any(q, k, v, sequences, rules, None, out_dtype, return_lse, deterministic)


def named_tensors(modifiers: Modifiers | None) -> dict[str, Tensor]:
    if modifiers is None:
        return {}
    arrays = zip(ARRAY_NAMES, modifiers[:ARRAYS], strict=True)
    return {name: expect_tensor(name, x) for name, x in arrays if x is not None}


def forward_any(
    q: Any,
    k: Any,
    v: Any,
    sequences: Sequences | None,
    rules: Rules,
    modifiers: Modifiers | None,
    out_dtype: Any,
    return_lse: bool,
    deterministic: bool,
) -> Any:
    refuse_transforms("qkv", (expect_tensor("q", q), expect_tensor("k", k), expect_tensor("v", v)))
    others, learned = sequences or (), False
    if modifiers is not None:
        tensors = named_tensors(modifiers)
        refuse_transforms(tensors, tensors.values())
        if torch.is_grad_enabled():
            _torch_ops.refuse_learned_slopes(modifiers)
        others = (*others, *tensors.values())
        learned = any(x is not None and x.requires_grad for x in (modifiers.bias, modifiers.sinks))
    if is_dynamo_compiling() or _is_any_autocast_enabled():
        q, k, v, modifiers = autocast(q, k, v, modifiers)
    if not is_plain(q, k, v, *others):
        results = _dispatch(q, k, v, sequences, rules, modifiers, out_dtype, deterministic)
        return results if return_lse else results[0]
    prepared = _torch_direct.prepare(q, k, v, sequences, rules, modifiers, out_dtype)
    if (
        q.requires_grad or k.requires_grad or v.requires_grad or learned
    ) and torch.is_grad_enabled():
        bias_and_sinks = () if modifiers is None else modifiers[:2]
        results = _torch_ops.record_eagerly(q, k, v, prepared, deterministic, *bias_and_sinks)
        return results if return_lse else results[0]
    return _native.forward(*prepared, return_lse)


def _dispatch(
    q: Any,
    k: Any,
    v: Any,
    sequences: Sequences | None,
    rules: Rules,
    modifiers: Modifiers | None,
    out_dtype: Any,
    deterministic: bool,
) -> Any:
    if is_sharded(q):
        from cattn._torch_sharded import forward_on_shards

        return forward_on_shards(
            forward_any, q, k, v, sequences, rules, modifiers, out_dtype, deterministic
        )
    for name, x in (("k", k), ("v", v), *named_tensors(modifiers).items()):
        if is_sharded(x):
            raise TypeError(f"{name} is a DTensor; q must be one too")
    if out_dtype is not None:
        wants_fp32(out_dtype, q.dtype, torch.float32)
    return ops.attention(q, k, v, out_dtype, *flatten(sequences, rules, modifiers, deterministic))


def _check_target(name: str, target: Tensor, tensors: dict[str, Tensor]) -> None:
    """As much of the library's checks as a tracer allows: it has no addresses to compare."""
    check_gradient(name, target, tensors.get(name[1:]))
    for other, x in tensors.items():
        if x is target and other != name:
            raise ValueError(f"{name} overlaps {other}; it needs memory of its own")


def _refuse_uncast(given: dict[str, Tensor], **cast: Tensor) -> None:
    """A gradient like its tensor as the caller has it would otherwise be refused as unlike it."""
    for name, x in cast.items():
        target = given.get(f"d{name}")
        if target is not None and x.dtype not in (given[name].dtype, target.dtype):
            raise ValueError(
                f"d{name} is {target.dtype}; it must be {x.dtype}, to which autocast casts {name}"
            )


def backward(
    q: Any,
    k: Any,
    v: Any,
    sequences: Sequences,
    rules: Rules,
    modifiers: Modifiers | None,
    deterministic: bool,
    given: Given,
    into: Targets,
) -> Gradients:
    if torch.is_grad_enabled() and any(target is not None for target in into):
        with torch.no_grad():  # a write in place is not recorded
            return backward(q, k, v, sequences, rules, modifiers, deterministic, given, into)
    names = ("q", "k", "v", *GIVEN_NAMES, *TARGET_NAMES)
    tensors = {
        name: expect_tensor(name, x)
        for name, x in zip(names, (q, k, v, *given, *into), strict=True)
        if x is not None or name not in ("dlse", *TARGET_NAMES)
    }
    tensors.update(named_tensors(modifiers))
    refuse_transforms(tensors, tensors.values())
    for name, x in tensors.items():
        if is_sharded(x):
            raise NotImplementedError(f"{name} is a DTensor; pass its local shard, or use autograd")
    q, k, v, modifiers = autocast(q, k, v, modifiers)
    _refuse_uncast(tensors, q=q, k=k, v=v)
    tensors.update({"q": q, "k": k, "v": v, **named_tensors(modifiers)})
    dbias, dsinks = into[3:]
    if _torch_ops.can_skip_operator(*tensors.values(), *sequences):
        check_gradient("dbias", dbias, tensors.get("bias"))
        check_gradient("dsinks", dsinks, tensors.get("sinks"))
        gradients = _torch_direct.backward(
            q, k, v, sequences, rules, modifiers, deterministic, given, into
        )
        for target in into:
            if target is not None:  # so that autograd notices if it had saved the old contents
                torch.autograd.graph.increment_version(target)
        return gradients
    for name, target in zip(TARGET_NAMES, into, strict=True):
        if target is not None:
            _check_target(name, target, tensors)
    options = flatten(sequences, rules, modifiers, deterministic)
    new = _torch_ops.dispatch_backward(
        q, k, v, given, dbias is not None, dsinks is not None, options
    )
    dq, dk, dv, _, _ = (
        x if target is None else target.copy_(x) for x, target in zip(new, into, strict=True)
    )
    return dq, dk, dv


def prepare(
    q: Any,
    k: Any,
    v: Any,
    sequences: Sequences | None,
    rules: Rules,
    modifiers: Modifiers | None,
    out_dtype: Any,
) -> Prepared:
    if modifiers is not None:
        modifiers = convert_arrays(modifiers, readable)
    q, k, v, modifiers = autocast(readable("q", q), readable("k", k), readable("v", v), modifiers)
    return _torch_direct.prepare(q, k, v, sequences, rules, modifiers, out_dtype)


def summarize(mask_or_bias: Tensor) -> Summary:
    if is_sharded(mask_or_bias):
        raise NotImplementedError("mask_or_bias is a DTensor; pass it to attention as it is")
    refuse_transforms(["mask_or_bias"], [mask_or_bias])
    if mask_or_bias.is_meta:
        return Summary(mask_or_bias, None)
    if is_plain(mask_or_bias):
        data = _torch_direct.summarize(mask_or_bias)
    else:
        data = ops.summarize(mask_or_bias.detach())
    if not is_dynamo_compiling() and type(data) is Tensor:
        _torch_direct.watch_for_changes(mask_or_bias, data)
    return Summary(mask_or_bias, data)


def draw_seed(q: Tensor) -> Tensor:
    """Checkpointing, compilers and CUDA graphs all know how to repeat or advance this draw."""
    return torch.randint(2**62, (2,), dtype=torch.int64, device=q.device)
