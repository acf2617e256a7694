"""The gradients of attention, for its operator and for plain tensors alike."""

from collections.abc import Callable, Sequence
from typing import NoReturn, cast

import torch
from torch import Tensor

from cattn import _native
from cattn._fields import (
    ARRAYS,
    CAPTURED,
    FOR_TRAINING,
    KINDS,
    LEARNED,
    LEARNED_ADDENDS,
    SAVED_RESULTS,
    STATISTICS,
    TANGENTS,
    Problem,
)
from cattn.torch import direct, private
from cattn.torch.autocast import autocast
from cattn.torch.forward_mode import USE_MATH, push_forward, refuse_second_tangent
from cattn.torch.kernels import new_gradients
from cattn.torch.operator import OPERATORS, Operator, Results, library
from cattn.torch.tensors import Context, Named, is_plain, split_duals, tensors_of

_WITH_CAPTURED = (*LEARNED, *CAPTURED)
_INPUTS = ("problem", *_WITH_CAPTURED)  # of `Attention`, which may get only the first of them
_FORWARDS_OWN = ("out_dtype", *FOR_TRAINING, *STATISTICS)

_Recorder = Callable[..., tuple[Tensor, ...]]
# From an operator, its problem with the primals, and their tangents, to its results.
_Push = Callable[[Operator, Problem, Named], Results]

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
    if "score_mod" in problem:
        further += [name for name in CAPTURED if needed.get(name)]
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
        _save(ctx, problem, _INPUTS, results)
        return results[:2]

    backward = staticmethod(_differentiate)


# Function.apply wraps this in slow preparations for torch.func, which takes the operators.
_apply: Callable[..., tuple[Tensor, Tensor]] = super(torch.autograd.Function, Attention).apply


def record(problem: Problem) -> Tensor | tuple[Tensor, Tensor]:
    """The forward pass of a problem that the extension can read."""
    learned = _WITH_CAPTURED if "score_mod" in problem else LEARNED
    results = _apply(problem | FOR_TRAINING, *map(problem.get, learned))
    return results if "return_lse" in problem else results[0]


def _refuse_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        "cattn has no second derivative: its backward pass cannot be differentiated. For a JVP, "
        "call torch.func.jvp. " + USE_MATH
    )


def _refuse_derivative_of_tangent(*_: object) -> NoReturn:
    raise NotImplementedError(
        "cattn has no second derivative: a tangent cannot be differentiated, so detach it. "
        "Otherwise: " + USE_MATH
    )


def _differentiate_beside_tangents(ctx: _Context, *gradients: Tensor | None) -> object:
    """Within the level that gave its inputs their tangents, the gradients would need some too."""
    if private.is_in_forward_mode():
        raise NotImplementedError(
            "cattn has no second derivative: in forward mode the gradients would have tangents. "
            "Run the backward pass after leaving forward_ad.dual_level. Otherwise: " + USE_MATH
        )
    return _differentiate(ctx, *gradients)


def _make_recorder(operator: Operator, differentiate: Callable[..., object]) -> _Recorder:
    """For an operator whose first results are the SAVED_RESULTS."""

    def save(ctx: _Context, inputs: tuple[object, ...], output: tuple[Tensor, ...]) -> None:
        problem = operator.problem(inputs)
        refuse_learned_slopes(problem)
        ctx.mark_non_differentiable(*output[2:])
        _save(ctx, problem, ("results", *operator.fields), output[:4])

    return private.make_recorder(operator.overload, save, differentiate)


def _with_remainders(operator: Operator, values: tuple[object, ...]) -> tuple[object, ...]:
    if "return_remainders" not in operator.fields:
        return values
    return operator.arguments(operator.problem(values) | {"return_remainders": True})


def _record_forward(operator: Operator) -> _Recorder:
    record = _make_recorder(operator, _differentiate)

    def run(keys: object, *given: object) -> tuple[Tensor, ...]:
        values = _with_remainders(operator, given)
        return record(
            private.below_autograd(operator.overload, keys, values), *operator.spread(values)
        )

    return run


def _record_jvp(operator: Operator) -> _Recorder:
    """The tangents get a node of their own. So a backward pass that starts from the output never
    enters the graph that made the tangents, and only one that reaches them is refused."""
    record = _make_recorder(operator, _differentiate_beside_tangents)
    refuse = private.make_recorder(
        operator.overload, lambda *_: None, _refuse_derivative_of_tangent
    )

    def run(keys: object, *given: object) -> tuple[Tensor, ...]:
        values = _with_remainders(operator, given)
        results = private.below_autograd(operator.overload, keys, values)
        values = operator.spread(values)
        named = zip(operator.fields, values, strict=True)
        primals = [None if name in TANGENTS else x for name, x in named]
        return *record(results[:4], *primals), *refuse(results[4:], *values)

    return run


def _record_backward(operator: Operator) -> _Recorder:
    refuse = private.make_recorder(operator.overload, lambda *_: None, _refuse_second_derivative)
    return lambda keys, *values: refuse(
        private.below_autograd(operator.overload, keys, values), *values
    )


def _register_kernel(operator: Operator, record: _Recorder, push: _Push) -> None:
    """`record` takes the dispatch keys and the arguments of a call that needs a gradient."""

    def in_autograd(keys: object, *values: object) -> object:
        if private.kernel_may_get_tangents():
            problem = operator.problem(values)
            primals, tangents = split_duals(tensors_of(problem))
            if tangents:
                return tuple(push(operator, problem | primals, tangents).values())
        is_learned = any(isinstance(x, Tensor) and x.requires_grad for x in operator.spread(values))
        if is_learned and torch.is_grad_enabled():
            return record(keys, *values)
        return private.below_autograd(operator.overload, keys, values)

    library.impl(operator.name, in_autograd, "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]


def register(name: str, for_training: str, with_statistics: str, jvp: str, *backwards: str) -> None:
    """Gives the operators their autograd, and the first its autocast. Where that one is recorded
    it becomes the second, so a program that was exported for inference trains as well as any. In
    forward mode the first three become the fourth."""
    forward, training = OPERATORS[name], OPERATORS[for_training]

    def in_autocast(*values: object) -> tuple[Tensor, ...]:
        problem = forward.problem(values)
        autocast(problem)
        device = problem["q"].device.type
        with torch.autocast("cpu", enabled=False), torch.autocast(device, enabled=False):
            return tuple(forward(problem).values())

    for key in ("AutocastCPU", "AutocastCUDA"):
        library.impl(forward.name, in_autocast, key)  # type: ignore[no-untyped-call]
    _register_kernel(forward, lambda _keys, *values: training.overload(*values)[:2], push_forward)
    _register_kernel(training, _record_forward(training), push_forward)
    register_passes(with_statistics, jvp, *backwards)


def register_passes(forward: str, jvp: str, *backwards: str) -> None:
    """The first results of the first two are the SAVED_RESULTS."""
    _register_kernel(OPERATORS[forward], _record_forward(OPERATORS[forward]), push_forward)
    _register_kernel(OPERATORS[jvp], _record_jvp(OPERATORS[jvp]), refuse_second_tangent)
    for backward in map(OPERATORS.__getitem__, backwards):
        _register_kernel(backward, _record_backward(backward), refuse_second_tangent)
