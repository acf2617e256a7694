"""Score and mask functions on tensors."""

import sys

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cattn._fields import MASK_CAPTURED, Problem
from cattn._functions import tracing
from cattn._functions.tracing import Function, Trace
from cattn.torch import direct, private
from cattn.torch.operator import OPERATORS
from cattn.torch.private.tracing import DTYPES, trace_in_dynamo
from cattn.torch.tensors import NUMBERS, is_plain, refuse_sharded, to_tensors, unexpanded

_READ_IN_PLACE = (*NUMBERS, torch.bool, torch.uint8, torch.int32, torch.int64)


def _trace(name: str, function: Function, device: torch.device) -> Trace:
    return tracing.trace(name, function, DTYPES, device)


# After a graph break, Dynamo would compile the tracer's own frames. Hiding them imports it.
_trace_unseen = private.hidden_from_dynamo(_trace)


def _readable(name: str, x: Tensor | int, q: Tensor) -> Tensor:
    if type(x).__module__ == "numpy":
        raise TypeError(f"{name} captures a NumPy array; it must be a torch.Tensor, like q")
    if not isinstance(x, Tensor):
        return q.new_full((), x, dtype=torch.int32)
    if x.dtype not in _READ_IN_PLACE:
        x = x.float() if x.is_floating_point() else x.long()
    if x.dtype is torch.int64 and is_plain([x]):  # or the operator's kernel checks it
        direct.check_integers(f"a tensor of {name}", x)
    if x.ndim == 0 and x.is_cpu and not q.is_cpu:  # as PyTorch's own operators allow
        is_number = is_plain([x]) and not x.requires_grad  # a graph can capture a fill
        x = q.new_full((), x.item(), dtype=x.dtype) if is_number else x.to(q.device)
    return x


def trace(name: str, function: Function, q: Tensor) -> Trace:
    found = trace_in_dynamo(name, function, q.device) if is_dynamo_compiling() else None
    if found is None:
        run = _trace_unseen if "torch._dynamo" in sys.modules else _trace
        found = run(name, function, q.device)
    return Trace(found.words, [_readable(name, x, q) for x in found.captured])


def summarize_mask_mod(problem: Problem) -> Tensor | None:
    """It leaves copies of the captured tensors in the problem."""
    given = to_tensors(problem)
    refuse_sharded(given)
    if problem["q"].is_meta or private.is_transformed():
        return None
    problem.update({name: x.detach() for name, x in given.items()})
    for name in MASK_CAPTURED:
        if name in problem:
            problem[name] = unexpanded(problem[name]).clone().expand(problem[name].shape)
    if not is_plain(given.values()):
        data = OPERATORS["summarize.mask_mod"](problem)["mask_mod_summary"]
    else:
        data = direct.summarize_mask_mod(problem)
    if not is_dynamo_compiling() and type(data) is Tensor:
        del given["q"], given["k"]
        direct.watch_for_changes(data, *given.values())
    return data
