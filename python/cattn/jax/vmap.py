"""The primitive under vmap. The mapped axis is folded into the batch. Where that would change the
result or expand a mask, the handler repeats the call on each example's part of the buffers."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from cattn._fields import INDICES, Problem, count_sequences
from cattn._folding import Shape, fold, fold_arrays, folded_shape, unfold
from cattn.jax.primitive import Arrays, Call, primitive, run


def _repeat(call: Call, arrays: Arrays, size: int) -> Arrays:
    return run(call._replace(repeats=(size, *call.repeats)), arrays)


def _fold(call: Call, arrays: Arrays, mapped: set[str], shapes: dict[str, Shape]) -> Arrays:
    is_packed = "q_offsets" in arrays
    operands, seen = fold_arrays(jnp, arrays, mapped, shapes), dict(call.operands)
    for name, x in operands.items():
        if name in INDICES:
            seen[name] = x.shape
        elif name in shapes:
            seen[name] = folded_shape(name, shapes, is_packed)
    results = tuple(
        (name, folded_shape(name, shapes, is_packed), dtype) for name, _, dtype in call.results
    )
    found = run(call._replace(operands=tuple(seen.items()), results=results), operands)
    return {
        name: unfold(name, found[name], shapes, shape, is_packed) for name, shape, _ in call.results
    }


def _map(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call
) -> tuple[list[jax.Array], list[int]]:
    """Each operand first gets the mapped axis in front, with a size of 1 if it lacks it."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    results = call.shapes_of_results()
    arrays, mapped = {}, set(results)
    for (name, _), x, axis in zip(call.operands, operands, axes, strict=True):
        arrays[name] = x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        if name in results:
            arrays[name] = jnp.broadcast_to(arrays[name], (size, *results[name].shape))
        elif axis is not None:
            mapped.add(name)

    shapes = None
    if not call.repeats and size:
        problem: Problem = {name: x for name, x in call.options if name != "v_cache"} | results
        stored = {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in arrays.items()}
        seen = {name: jax.ShapeDtypeStruct(shape, bool) for name, shape in call.operands}
        if sequences := count_sequences(seen):
            shapes = fold(problem | stored, mapped, size, sequences)
    found = _repeat(call, arrays, size) if shapes is None else _fold(call, arrays, mapped, shapes)
    return list(found.values()), [0] * len(found)


batching.primitive_batchers[primitive] = _map
