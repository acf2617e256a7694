"""The members of cattn.arrays.Layer for JAX."""

from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from cattn import _native
from cattn._errors import NUMBERS
from cattn._fields import FOR_FURTHER_RESULTS, GRADIENTS, INDICES, Problem, written
from cattn._records import Summary
from cattn.arrays import HOST
from cattn.arrays.numpy import LIBRARY
from cattn.jax import program
from cattn.jax.arguments import Constants, dtype_name, refuse_function, split
from cattn.jax.arguments import expect_array as expect_array
from cattn.jax.passes import run_pass, state
from cattn.jax.primitive import Arrays
from cattn.jax.program import Pass

FLOAT32, BFLOAT16 = jnp.float32, jnp.bfloat16
IS_IMMUTABLE = True


def _record(
    which: Pass, constants: Constants, arrays: Arrays
) -> tuple[Problem, dict[str, program.View]]:
    operands = [jax.typeof(x) for x in arrays.values()]
    return state(which, tuple(each[:2] for each in constants), arrays).record(operands)


def _run(which: Pass, problem: Problem) -> Arrays:
    """If all the indices are on the host, their values are judged before any device sees them."""
    constants, arrays = split(problem)
    indices = {name: arrays[name] for name in INDICES.intersection(arrays)}
    if indices and not any(isinstance(x, jax.Array) for x in indices.values()):
        record = program.as_record(*_record(which, constants, arrays))
        _native.check_indices(LIBRARY, record | indices)
    results: Arrays = run_pass(which, constants, arrays)
    return results


def _refuse_targets(problem: Problem, names: tuple[str, ...], instead: str) -> None:
    for name in names:
        if name in problem:
            raise TypeError(f"{name} is given, and JAX's arrays cannot be overwritten; {instead}")


def forward(problem: Problem) -> jax.Array | tuple[jax.Array, jax.Array]:
    _refuse_targets(problem, ("out",), "use the result")
    if not FOR_FURTHER_RESULTS.isdisjoint(problem):
        raise NotImplementedError(
            "q is a jax.Array; tangents and statistics need NumPy's arrays or PyTorch's tensors"
        )
    results = _run(Pass.FORWARD, problem)
    if "k_cache" in problem:
        problem |= {name: results[name] for name in written(problem)}
    return (results["out"], results["lse"]) if "return_lse" in problem else results["out"]


def backward(problem: Problem) -> tuple[jax.Array, jax.Array, jax.Array]:
    _refuse_targets(problem, GRADIENTS, "use the results, or jax.vjp")
    results = _run(Pass.BACKWARD, problem)
    return results["dq"], results["dk"], results["dv"]


def append(problem: Problem) -> None:
    problem |= _run(Pass.APPEND, problem)


def plan(problem: Problem, backward: bool) -> tuple[str, int, int, int]:
    """For q's device, or while it is traced for JAX's default."""
    q, which = problem["q"], Pass.BACKWARD if backward else Pass.FORWARD
    is_traced = isinstance(q, jax.core.Tracer)
    platform = jax.default_backend() if is_traced else next(iter(q.devices())).platform
    return program.plan(which, *_record(which, *split(problem)), HOST if platform == "cpu" else 0)


def merge(
    outs: list[jax.Array], lses: list[jax.Array], results: Problem
) -> tuple[jax.Array, jax.Array]:
    """XLA fuses this into one pass, and JAX finds its gradients."""
    if "out" in results:
        raise TypeError("into is given, and JAX's arrays cannot be overwritten; use the results")
    dtype = dtype_name("out_dtype", results["out_dtype"])
    named = {"out_dtype": dtype} | {f"outs[{i}]": x.dtype.name for i, x in enumerate(outs)}
    for name, given in named.items():
        if given not in NUMBERS:
            raise TypeError(f"{name} is {given}; it must be float32, bfloat16 or float16")
    for i, x in enumerate(lses):
        if x.dtype != np.float32:
            raise TypeError(f"lses[{i}] has dtype {x.dtype}; it must be float32")
    stacked = jnp.stack(lses)  # [parts, ..., heads, queries]
    is_empty = stacked == -jnp.inf
    sees_nothing = is_empty.all(0)
    stacked = jnp.where(sees_nothing, 0, stacked)
    weights = jax.nn.softmax(stacked, 0).mT[..., None]
    out = sum(
        weight * jnp.where(empty.mT[..., None], 0, x)
        for weight, empty, x in zip(weights, is_empty, outs, strict=True)
    )
    return jnp.asarray(out, dtype), jnp.where(sees_nothing, -jnp.inf, jax.nn.logsumexp(stacked, 0))


def quantize(name: str, x: jax.Array, block: int, rotate: bool) -> tuple[jax.Array, jax.Array]:
    results = _run(Pass.QUANTIZE_ROTATED if rotate else Pass.QUANTIZE, {"q": x, "q_block": block})
    return results["out"], results["q_scale"]


def summarize(mask_or_bias: jax.Array) -> Summary:
    """A summary's size depends on the device, which tracing does not know. Each call makes one."""
    return Summary(mask_or_bias, None)


def trace(name: str, _function: object, _q: jax.Array) -> NoReturn:
    refuse_function(name)


def summarize_mask_mod(problem: Problem) -> NoReturn:
    refuse_function("mask_mod")


def draw_seed(_q: object) -> NoReturn:
    raise TypeError("seed is None; with dropout JAX needs one, such as a key of jax.random")
