"""The gradients of attention, for its operator and for plain tensors alike."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from cattn import _native
from cattn._fields import (
    ARRAYS,
    FOR_TRAINING,
    KINDS,
    LEARNED,
    LEARNED_ADDENDS,
    SAVED_RESULTS,
    Problem,
)
from cattn.torch import direct, private
from cattn.torch.autocast import autocast
from cattn.torch.kernels import new_gradients
from cattn.torch.operator import OPERATORS, Operator, library
from cattn.torch.tensors import Context, is_plain, refuse_tangents, tensors_of

_FORWARDS_OWN = ("out_dtype", *FOR_TRAINING)

# The names of the inputs, those of the saved tensors, and the fields that are no tensors.
_Context = Context[tuple[Sequence[str], list[str], Problem]]


def refuse_learned_slopes(problem: Problem) -> None:
    if "alibi" in problem and problem["alibi"].requires_grad:
        raise NotImplementedError(
            "alibi requires a gradient, and cattn has none for it; detach it, or learn a bias"
        )


def _save(
    ctx: _Context, problem: Problem, inputs: Sequence[str], results: Sequence[Tensor]
) -> None:
    """`inputs` names the arguments that autograd sees, and `results` are the SAVED_RESULTS."""
    names, tensors, rest = [], [], {}
    for name, x in problem.items():
        if name in ARRAYS:
            names.append(name)
            tensors.append(x)
        elif name not in _FORWARDS_OWN:
            rest[name] = x
    names += SAVED_RESULTS
    tensors += results
    if results[0].dtype is torch.float32:  # then the output has no remainder
        del names[-2], tensors[-2]
    ctx.save_for_backward(*tensors)
    ctx.kept = inputs, names, rest
    ctx.set_materialize_grads(False)


def can_skip_operator(problem: Problem, tensors: list[Tensor]) -> bool:
    """For a backward pass. Where it is itself recorded, the operator refuses its derivative."""
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if is_recorded or not is_plain(tensors) or private.is_wrapper(problem["out"]):
        return False
    is_batched = "dlse" in problem and private.is_batched_gradient(problem["dlse"])
    return not (is_batched or private.is_batched_gradient(problem["dout"]))


def _transposed(fields: Problem) -> Problem:
    return {
        name: x.transpose(1, 2) if KINDS[name] in ("tokens", "remainder") else x
        for name, x in fields.items()
    }


def _differentiate(
    ctx: _Context, dout: Tensor | None, dlse: Tensor | None, *_of_remainders: Tensor | None
) -> tuple[Tensor | None, ...]:
    (inputs, names, rest), saved = ctx.kept, [*ctx.saved_tensors]
    problem: Problem = dict(zip(names, saved, strict=True), **rest)
    problem["dout"] = problem["q"].new_zeros(problem["out"].shape) if dout is None else dout
    saved.append(problem["dout"])
    if dlse is not None:
        problem["dlse"] = dlse
        saved.append(dlse)
    needed = dict(zip(inputs, ctx.needs_input_grad, strict=False))
    further = [name for name in LEARNED_ADDENDS if needed.get(name)]
    if can_skip_operator(problem, saved):
        found = new_gradients(problem, further) if further else {}
        found["dq"], found["dk"], found["dv"] = direct.backward(problem | found)
    else:
        operator = OPERATORS["attention_backward.all" if further else "attention_backward"]
        is_heads_first = problem.pop("sdpa_gqa", None) is not None  # which no operator takes
        problem = _transposed(problem) if is_heads_first else problem
        found = operator(problem | {f"with_d{name}": True for name in further})
        found = _transposed(found) if is_heads_first else found
    return tuple([found.get("d" + name) if needed[name] else None for name in needed])


class Attention(torch.autograd.Function):
    """The operator's autograd for plain tensors, without two trips through the dispatcher."""

    @staticmethod
    def forward(ctx: _Context, problem: Problem, *_learned: Tensor | None) -> object:
        results = cast("tuple[Tensor, ...]", _native.forward(direct.LIBRARY, problem))
        _save(ctx, problem, ("problem", *LEARNED), results)
        return results[:2]

    backward = staticmethod(_differentiate)


# Function.apply wraps this in slow preparations for torch.func, which takes the operators.
_apply: Callable[..., tuple[Tensor, Tensor]] = super(torch.autograd.Function, Attention).apply


def record(problem: Problem) -> Tensor | tuple[Tensor, Tensor]:
    """The forward pass of a problem that the extension can read."""
    results = _apply(problem | FOR_TRAINING, *map(problem.get, LEARNED))
    return results if "return_lse" in problem else results[0]


def _refuse_second_derivative(*_: object) -> None:
    raise NotImplementedError(
        "cattn has no second derivative: its backward pass cannot be differentiated. Use PyTorch's "
        "attention under sdpa_kernel(SDPBackend.MATH), which route_sdpa leaves alone; in "
        'transformers, with attn_implementation="sdpa"'
    )


def _register_kernel(operator: Operator, record: Callable[..., object]) -> None:
    """`record` takes the dispatch keys and the arguments of a call that needs a gradient."""

    def in_autograd(keys: object, *values: object) -> object:
        if private.is_in_forward_mode():
            refuse_tangents(tensors_of(operator.problem(values)))
        is_learned = any(isinstance(x, Tensor) and x.requires_grad for x in values)
        if is_learned and torch.is_grad_enabled():
            return record(keys, *values)
        return private.below_autograd(operator.overload, keys, values)

    library.impl(operator.name, in_autograd, "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]


def register(name: str, for_training: str, *backwards: str) -> None:
    """Gives the operators their autograd, and the first its autocast. Where that one is recorded
    it becomes the second, so a program that was exported for inference trains as well as any."""
    forward, training = OPERATORS[name], OPERATORS[for_training]

    def save(ctx: _Context, inputs: tuple[object, ...], output: tuple[Tensor, ...]) -> None:
        problem = training.problem(inputs)
        refuse_learned_slopes(problem)
        ctx.mark_non_differentiable(*output[2:])
        _save(ctx, problem, ("keys", *training.fields), output)

    def in_autocast(*values: object) -> tuple[Tensor, ...]:
        problem = forward.problem(values)
        autocast(problem)
        device = problem["q"].device.type
        with torch.autocast("cpu", enabled=False), torch.autocast(device, enabled=False):
            return tuple(forward(problem).values())

    for key in ("AutocastCPU", "AutocastCUDA"):
        library.impl(forward.name, in_autocast, key)  # type: ignore[no-untyped-call]
    _register_kernel(forward, lambda _keys, *values: training.overload(*values)[:2])
    _register_kernel(training, private.make_recorder(training.overload, save, _differentiate))
    for backward in map(OPERATORS.__getitem__, backwards):
        refuse = private.make_recorder(
            backward.overload, lambda *_: None, _refuse_second_derivative
        )
        _register_kernel(backward, refuse)
