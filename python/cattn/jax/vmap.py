"""The primitive under vmap. The mapped axis is folded into the batch. Where that would change the
result or expand a mask, the handler repeats the call on each example's part of the buffers."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from cattn._fields import INDICES, KINDS, Problem, count_sequences
from cattn._folding import Shape, fold
from cattn.jax.primitive import Arrays, Call, primitive, run


def _repeat(call: Call, arrays: Arrays, size: int) -> Arrays:
    return run(call._replace(repeats=(size, *call.repeats)), arrays)


def _fold_offsets(arrays: Arrays, shapes: dict[str, Shape], has_cache: bool) -> Arrays:
    """Each example's last sequence comes to own the unused tokens after it, so all need lengths. An
    offset or a length that is out of range for its example makes a length of -1."""
    folded = {}
    for side in "q" if has_cache else "qk":
        size, tokens, *_ = shapes[side if side in shapes else "k"]
        given = arrays.get(f"{side}_offsets", arrays["q_offsets"])
        given = jnp.broadcast_to(given, (size, given.shape[1]))
        offsets = given.clip(0, tokens)
        owned = jnp.diff(offsets)
        lengths = arrays.get(f"{side}_lengths", owned)
        is_valid = (offsets == given)[:, :-1] & (offsets == given)[:, 1:] & (lengths <= owned)
        starts = offsets[:, :-1] + tokens * jnp.arange(size, dtype=offsets.dtype)[:, None]
        folded[f"{side}_offsets"] = jnp.pad(starts.ravel(), (0, 1), constant_values=size * tokens)
        folded[f"{side}_lengths"] = jnp.where(is_valid, lengths, -1).ravel()
    return folded


def _merged(shape: Shape) -> Shape:
    return (shape[0] * shape[1], *shape[2:])


def _fold(call: Call, arrays: Arrays, mapped: set[str], shapes: dict[str, Shape]) -> Arrays:
    is_packed = "q_offsets" in arrays

    def is_turned(name: str) -> bool:
        return is_packed and KINDS[name] == "per_query"

    operands, seen = {}, dict(call.operands)
    for name, x in arrays.items():
        if name not in shapes:
            operands[name] = x[0]
            continue
        x = x.mT if is_turned(name) else x
        x = x.reshape(x.shape[:1] + (1,) * (len(shapes[name]) - x.ndim) + x.shape[1:])
        if name in mapped or name in INDICES or x.shape[1] != 1:
            x = jnp.broadcast_to(x, shapes[name])
        x, shape = x.reshape(_merged(x.shape)), _merged(shapes[name])
        operands[name], seen[name] = (x.T, shape[::-1]) if is_turned(name) else (x, shape)
    if is_packed:
        offsets = _fold_offsets(arrays, shapes, "k_cache" in arrays)
        operands |= offsets
        seen |= {name: x.shape for name, x in offsets.items()}

    results = tuple(
        (name, _merged(shapes[name])[:: -1 if is_turned(name) else 1], dtype)
        for name, _, dtype in call.results
    )
    found = run(call._replace(operands=tuple(seen.items()), results=results), operands)
    return {
        name: found[name].T.reshape(shapes[name]).mT
        if is_turned(name)
        else found[name].reshape(shapes[name][0], *shape)
        for name, shape, _ in call.results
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
