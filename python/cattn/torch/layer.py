"""The members of cattn.arrays.Layer for PyTorch. They send a call the cheapest way that gives the
right result: straight to the extension, through an autograd function, or through an operator.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cattn import _native, ops
from cattn._errors import label
from cattn._fields import (
    ADDENDS,
    CAPTURED,
    FOR_FURTHER_RESULTS,
    GRADIENTS,
    Problem,
    results_of,
    written,
)
from cattn._records import Summary
from cattn.torch import autograd, direct, private
from cattn.torch.autocast import autocast
from cattn.torch.direct import NEEDS_AUTOGRAD
from cattn.torch.forward_mode import call_while_compiling
from cattn.torch.functions import summarize_mask_mod as summarize_mask_mod
from cattn.torch.functions import trace as trace
from cattn.torch.kernels import new_gradients
from cattn.torch.merge import merge as merge
from cattn.torch.operator import OPERATORS
from cattn.torch.private import escapes_a_guard
from cattn.torch.tensors import (
    NUMBERS,
    expect_no_gradients,
    expect_tensor,
    is_plain,
    is_sharded,
    refuse_sharded,
    refuse_transforms,
    tensors_of,
    to_tensors,
    unexpanded,
    with_own_data,
)

FLOAT32, BFLOAT16 = torch.float32, torch.bfloat16
IS_IMMUTABLE = False
expect_array = expect_tensor

# A call with one of these has no gradient, or is recorded only by its operator.
_NOT_RECORDED_AT_ONCE = frozenset(("k_cache", "dtype", "out", "alibi")) | FOR_FURTHER_RESULTS


def forward(problem: Problem) -> object:
    # A small GPU call is mostly host time, so inference gets as few tests as will do.
    if not escapes_a_guard():
        results = _native.forward_if_plain(direct.LIBRARY, problem)
        if results is NEEDS_AUTOGRAD:
            if _NOT_RECORDED_AT_ONCE.isdisjoint(problem):
                return autograd.record(problem)
        elif results is not None:
            return results
    return forward_any(problem)


def _refuse_negated(problem: Problem) -> None:
    """PyTorch would give an operator a copy of such a view."""
    for name in ("k_cache", "v_cache", "out"):
        if name in problem and not is_dynamo_compiling() and problem[name].is_neg():
            raise ValueError(f"{name} is a negated view; it must be usable in place")


def _has_further_results(problem: Problem) -> bool:
    return any(name in problem for name in FOR_FURTHER_RESULTS)


def _forward_operator(problem: Problem) -> str:
    if "return_tangents" in problem:
        return "attention_jvp"
    if _has_further_results(problem):
        if "k_cache" not in problem:
            return "attention.statistics"
        return "cache_attention.step_statistics" if "k" in problem else "cache_attention.statistics"
    if "k_cache" in problem and "k" in problem:
        return "cache_attention.step_into" if "out" in problem else "cache_attention.step"
    if "out" in problem:
        return "attention.into"
    name = "cache_attention" if "k_cache" in problem else "attention"
    return f"{name}_fp8" if "dtype" in problem else name


def forward_any(problem: Problem) -> Tensor | tuple[Tensor, ...]:
    tensors, is_learned = to_tensors(problem), False
    _refuse_negated(problem)
    if "k_cache" in problem:
        expect_no_gradients(tensors, "a cache", "cattn.attention")
    elif "dtype" in problem:
        expect_no_gradients(tensors, "FP8", "16-bit inputs")
    elif "out" in problem:
        expect_no_gradients(tensors, "a call with out", "leave that out")
    elif torch.is_grad_enabled():
        autograd.refuse_learned_slopes(problem)
        is_learned = any(x.requires_grad for x in tensors.values())
    if is_dynamo_compiling() or private.is_any_autocast_enabled():
        autocast(problem)
        tensors = tensors_of(problem)

    has_further_results = _has_further_results(problem)
    if is_plain(tensors.values()) and not (is_learned and has_further_results):
        # With its indices on the device, where the backward pass will want them too.
        return autograd.record(direct.lendable(problem)) if is_learned else direct.forward(problem)
    if has_further_results:
        refuse_sharded(tensors)
    if is_sharded(problem["q"]):
        from cattn.torch.sharded import forward_on_shards

        refuse_transforms(tensors)
        out, lse = forward_on_shards(forward_any, problem)
    else:
        for name, x in tensors.items():
            if is_sharded(x):
                raise TypeError(f"{label(name, problem)} is a DTensor; q must be one too")
        if "k_cache" in problem and "k" not in problem:
            for name in ("v", "slots", "cos"):  # which the operators that only read do not take
                if name in problem:
                    raise TypeError("k is None; v, slots and rotary need new keys")
        operator = OPERATORS[_forward_operator(problem)]
        if is_dynamo_compiling() and private.is_in_forward_mode():
            results = problem | call_while_compiling(operator, problem)
        else:
            results = problem | operator(problem)
        if has_further_results:
            return tuple([results[name] for name in results_of(problem)])
        out, lse = results["out"], results["lse"]
    return (out, lse) if "return_lse" in problem else out


def append(problem: Problem) -> None:
    if not escapes_a_guard() and _native.append_if_plain(direct.LIBRARY, problem) is True:
        return
    tensors = to_tensors(problem)
    expect_no_gradients(tensors, "a cache", "cattn.attention")
    _refuse_negated(problem)
    (direct.append if is_plain(tensors.values()) else OPERATORS["append"])(problem)


def backward(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    targets = [name for name in GRADIENTS if name in problem]
    if (targets or ("score_mod" in problem and written(problem))) and torch.is_grad_enabled():
        with torch.no_grad():  # a write in place is not recorded
            return backward(problem)
    given = to_tensors(problem)
    if targets:
        refuse_transforms(given)
    refuse_sharded(given)
    autocast(problem)
    for name in targets:
        target, of = given[name], problem[name[1:]]
        if name[1:] in ADDENDS and target.dtype not in NUMBERS:
            problem[name] = of.new_empty(of.shape)  # in the dtype that its tensor was converted to
        elif of.dtype not in (given[name[1:]].dtype, target.dtype):
            raise ValueError(
                f"{name} is {target.dtype}; it must be {of.dtype}, to which autocast casts "
                f"{name[1:]}"
            )
        elif not is_dynamo_compiling() and target.is_neg():
            problem[name] = target.resolve_neg()
    if autograd.can_skip_operator(problem, list(tensors_of(problem).values())):
        dq, dk, dv = direct.backward(problem)
    elif targets:
        problem |= new_gradients(problem, [name for name in "qkv" if f"d{name}" not in problem])
        OPERATORS["attention_backward.into"](problem)
        dq, dk, dv = problem["dq"], problem["dk"], problem["dv"]
    else:
        dq, dk, dv, *_ = OPERATORS["attention_backward"](problem).values()
    for name in targets:
        if problem[name] is not given[name]:
            given[name].copy_(problem[name])
    return dq, dk, dv


def plan(problem: Problem, backward: bool) -> tuple[str, int, int, int]:
    problem |= {name: with_own_data(name, x) for name, x in to_tensors(problem).items()}
    autocast(problem)
    if backward:
        learned = [x for x in CAPTURED if x in problem and problem[x].requires_grad]
        problem |= new_gradients(problem, learned)
    make = _native.plan_backward if backward else _native.plan_forward
    return make(direct.LIBRARY, direct.lendable(problem, checks_indices=False))


def quantize(name: str, x: Tensor, block: int, rotate: bool) -> tuple[Tensor, Tensor]:
    expect_no_gradients({name: x}, "FP8", "16-bit inputs")
    data, scale = (direct.quantize if is_plain([x]) else ops.quantize)(x, block, rotate)
    return data, scale


def summarize(mask_or_bias: Tensor) -> Summary:
    if is_sharded(mask_or_bias):
        raise NotImplementedError("mask_or_bias is a DTensor; pass it to attention as it is")
    if mask_or_bias.is_meta or mask_or_bias.dtype != torch.bool or private.is_transformed():
        return Summary(mask_or_bias, None)
    snapshot = unexpanded(mask_or_bias).clone().expand(mask_or_bias.shape)
    data = (direct.summarize if is_plain([snapshot]) else ops.summarize)(snapshot)
    if not is_dynamo_compiling() and type(data) is Tensor:
        direct.watch_for_changes(data, mask_or_bias)
    return Summary(mask_or_bias, data, snapshot)


def draw_seed(q: Tensor) -> Tensor:
    """Checkpointing, compilers and CUDA graphs all know how to repeat or advance this draw."""
    return torch.randint(2**62, (2,), dtype=torch.int64, device=q.device)
