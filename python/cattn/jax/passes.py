"""What each pass reads and gives, and the gradients of attention."""

import functools
from collections.abc import Collection
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from cattn._fields import LEARNED, LEARNED_ADDENDS, SAVED_RESULTS, Problem, written
from cattn._folding import Shape
from cattn._fp8 import shape_of_scales
from cattn._quant_blocks import count_value_columns
from cattn.arrays import HOST
from cattn.jax import program, vmap  # noqa: F401 (vmap registers its rule)
from cattn.jax.arguments import Constants
from cattn.jax.primitive import Arrays, Call, primitive, run
from cattn.jax.program import Pass

Options = tuple[tuple[str, object], ...]
Results = dict[str, tuple[Shape, Any]]

_DECIDE_THE_RESULTS = ("out_dtype", "return_lse")


def state(which: Pass, options: Options, arrays: Arrays) -> Call:
    """Without its results."""
    return Call(which, options, tuple((name, x.shape) for name, x in arrays.items()))


def _run(which: Pass, options: Options, arrays: Arrays, results: Results) -> Arrays:
    options = tuple(each for each in options if each[0] not in _DECIDE_THE_RESULTS)
    listed = tuple((name, shape, jnp.dtype(dtype)) for name, (shape, dtype) in results.items())
    return run(state(which, options, arrays)._replace(results=listed), arrays)


def _like(x: jax.Array) -> tuple[Shape, Any]:
    return x.shape, x.dtype


def _written_in_place(options: Options, arrays: Arrays) -> Results:
    return {name: _like(arrays[name]) for name in written(dict(options) | arrays) if name in arrays}


def _forward(options: Options, arrays: Arrays, for_training: bool = False) -> Arrays:
    problem: Problem = dict(options) | arrays
    q = problem["q"]
    *batch, queries, heads, _ = q.shape
    shape = (*batch, queries, heads, count_value_columns(problem))
    dtype = jnp.dtype(problem.get("out_dtype", problem.get("dtype", q.dtype)))
    results: Results = {"out": (shape, dtype)}
    if for_training or "return_lse" in problem:
        results["lse"] = (*batch, heads, queries), np.float32
    if for_training:
        results["lse_remainder"] = results["lse"]
        if dtype != np.float32:
            results["out_remainder"] = shape, np.uint8
    if "cos" in problem:
        results["rotated_q"] = _like(q)
    found = _run(Pass.FORWARD, options, arrays, results | _written_in_place(options, arrays))
    found.pop("rotated_q", None)
    return found


def _backward(options: Options, arrays: Arrays, further: Collection[str] = ()) -> Arrays:
    results = {f"d{name}": _like(arrays[name]) for name in (*"qkv", *further)}
    return _run(Pass.BACKWARD, options, arrays, results)


# ---- Gradients ----

# The keys of the second say which further gradients are wanted, since no flag can be saved.
_Saved = tuple[Arrays, dict[str, None]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: Options, arrays: Arrays) -> Arrays:
    return _forward(options, arrays)


def _attend_and_save(options: Options, primals: dict[str, Any]) -> tuple[Arrays, _Saved]:
    if "alibi" in primals and primals["alibi"].perturbed:
        raise NotImplementedError(
            "alibi is differentiated, and cattn has no gradient for it; use "
            "jax.lax.stop_gradient, or learn a bias"
        )
    arrays = {name: x.value for name, x in primals.items()}
    found = checkpoint_name(_forward(options, arrays, for_training=True), "cattn")
    asked_for = ("out", "lse") if "return_lse" in dict(options) else ("out",)
    further = [name for name in LEARNED_ADDENDS if name in primals and primals[name].perturbed]
    return {name: found[name] for name in asked_for}, (arrays | found, dict.fromkeys(further))


def _differentiate(options: Options, saved: _Saved, upstream: dict[str, Any]) -> tuple[object]:
    arrays, further = saved
    given = {f"d{name}": x for name, x in upstream.items() if not isinstance(x, SymbolicZero)}
    dout = given["dout"] if "dout" in given else jnp.zeros_like(arrays["out"])
    given["dout"] = dout.astype(arrays["q"].dtype)
    found = _backward(options, arrays | given, further)
    inputs = [name for name in arrays if name not in SAVED_RESULTS]
    return ({name: found.get(f"d{name}") if name in LEARNED else None for name in inputs},)


_attend.defvjp(_attend_and_save, _differentiate, symbolic_zeros=True)


def _refuse_derivative(*_: object, call: Call) -> NoReturn:
    """Only attention itself has a rule, so whatever reaches the primitive has none."""
    names = dict(call.operands) | dict(call.options)
    if "k_cache" in names:
        reason = "a cache has no gradients; use cattn.attention"
    elif "dtype" in names or "q_block" in names:
        reason = "FP8 has no gradients; use 16-bit inputs"
    else:
        raise NotImplementedError(
            "cattn has no second derivative: its backward pass cannot be differentiated"
        )
    raise NotImplementedError(f"{reason}, or jax.lax.stop_gradient")


ad.primitive_jvps[primitive] = _refuse_derivative

# ---- The passes, compiled ----


def _varying_alike(arrays: Arrays) -> Arrays:
    """Under shard_map. The gradient of an array that all shards share is then summed over them."""
    axes = {name: jax.typeof(x).manual_axis_type.varying for name, x in arrays.items()}
    missing = {name: frozenset().union(*axes.values()) - own for name, own in axes.items()}
    return {
        name: jax.lax.pcast(x, tuple(sorted(missing[name])), to="varying") if missing[name] else x
        for name, x in arrays.items()
    }


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def run_pass(which: Pass, constants: Constants, arrays: Arrays) -> Arrays:
    """The library judges the problem here, when it is traced, and not in each call."""
    options, arrays = tuple(each[:2] for each in constants), _varying_alike(arrays)
    problem: Problem = dict(options) | arrays
    if which is Pass.BACKWARD and arrays["dout"].dtype == arrays["out"].dtype == np.float32:
        arrays["dout"] = arrays["dout"].astype(arrays["q"].dtype)
    program.plan(which, *state(which, options, arrays).record([*arrays.values()]), HOST)
    if which is Pass.FORWARD:
        has_gradients = "k_cache" not in problem and "dtype" not in problem
        return _attend(options, arrays) if has_gradients else _forward(options, arrays)
    if which is Pass.BACKWARD:
        return _backward(options, arrays)
    if which is Pass.APPEND:
        return _run(which, options, arrays, _written_in_place(options, arrays))
    shape = arrays["q"].shape
    scales = shape_of_scales(shape, problem["q_block"])
    results: Results = {"out": (shape, jnp.float8_e4m3fn), "q_scale": (scales, np.float32)}
    return _run(which, options, arrays, results)
