"""The one JAX primitive, which is any call of the library: its types and its lowering."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from cattn import _native
from cattn._fields import Problem
from cattn._folding import Shape
from cattn._records import Shaped
from cattn.arrays import HOST
from cattn.jax import program
from cattn.jax.program import Pass, View

Arrays = dict[str, jax.Array]


class Call(NamedTuple):
    """All of a problem that is known when it is compiled.

    Each operand and each result has one more leading axis for each of `repeats`. An operand may
    have a size of 1 there, and also in its batch, and is then broadcast without a copy. A result
    with the name of an operand is that operand, changed in place.
    """

    which: Pass
    options: tuple[tuple[str, object], ...]
    operands: tuple[tuple[str, Shape], ...]
    results: tuple[tuple[str, Shape, np.dtype[Any]], ...] = ()
    repeats: Shape = ()

    def shapes_of_results(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(self.repeats + shape, dtype)
            for name, shape, dtype in self.results
        }

    def record(self, operands: Sequence[Shaped]) -> tuple[Problem, dict[str, View]]:
        """Its options, and where its arrays lie among XLA's buffers."""
        options, depth = dict(self.options), len(self.repeats)
        views = {
            name: program.view_of(buffer, operands[buffer], shape, depth)
            for buffer, (name, shape) in enumerate(self.operands)
        }
        for buffer, (name, x) in enumerate(self.shapes_of_results().items(), len(operands)):
            views[name] = program.view_of(buffer, x, None, depth)
        if "seed_array" in views:  # JAX has no 64-bit integers by default, so it holds their halves
            views["seed_array"] = views["seed_array"]._replace(
                dtype=np.dtype(np.int64), shape=(2,), strides=(8,)
            )
        if "v_cache" in options:  # the number of k_cache's columns that are the values
            keys = views["k_cache"]
            views["v_cache"] = keys._replace(shape=(*keys.shape[:-1], options.pop("v_cache")))  # type: ignore[arg-type]
        return options, views


primitive = Primitive("cattn")
primitive.multiple_results = True


def run(call: Call, operands: Mapping[str, jax.Array]) -> Arrays:
    """Its results by name. The operands are in the call's order."""
    results = call.shapes_of_results()
    fresh = [x.shape for name, x in results.items() if name not in operands]
    if any(map(math.prod, fresh or [operands["k"].shape])):
        return dict(zip(results, primitive.bind(*operands.values(), call=call), strict=True))
    # XLA refuses to put a call that launches nothing into a CUDA graph.
    first = next(iter(operands.values()))
    return {
        name: operands[name] if name in operands else jnp.zeros_like(first, x.dtype, x.shape)
        for name, x in results.items()
    }


@functools.partial(jax.jit, static_argnames="call")
def _compiled(*operands: jax.Array, call: Call) -> Any:
    return primitive.bind(*operands, call=call)


def _run_now(*operands: jax.Array, call: Call) -> Any:
    with jax.disable_jit(False):
        return _compiled(*operands, call=call)


def _find_types(*operands: ShapedArray, call: Call) -> list[ShapedArray]:
    """Under shard_map the results vary over the same axes of the mesh as all the operands do."""
    for (name, _), x in zip(call.operands, operands, strict=True):
        if any(x.sharding.spec):
            raise NotImplementedError(
                f"{name} is sharded as {x.sharding.spec}; call cattn inside jax.shard_map, with "
                "the batch or the heads divided"
            )
    like = operands[0]
    sharding = like.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        ShapedArray(x.shape, x.dtype, sharding=sharding, manual_axis_type=like.manual_axis_type)
        for x in call.shapes_of_results().values()
    ]


def _lower(device: int, context: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    options, views = call.record(context.avals_in)  # type: ignore[arg-type]
    stated = call.which, options, views, call.repeats, device
    names, results = [name for name, _ in call.operands], list(context.avals_out)
    aliases = {names.index(name): n for n, (name, *_) in enumerate(call.results) if name in names}
    if device != HOST:  # on the host it depends on the threads, so the library allocates it
        results.append(ShapedArray((max(program.workspace_bytes(*stated), 1),), np.uint8))
    rule = jax.ffi.ffi_lowering("cattn", operand_output_aliases=aliases)
    values = rule(context.replace(avals_out=results), *operands, **program.attributes(*stated))
    return list(values)[: len(call.results)]


primitive.def_impl(_run_now)
primitive.def_abstract_eval(_find_types)

# JAX compiles one program for all its GPUs, so the first plans for all.
mlir.register_lowering(primitive, functools.partial(_lower, HOST), platform="cpu")
mlir.register_lowering(primitive, functools.partial(_lower, 0), platform="cuda")
for _platform in ("cpu", "CUDA"):
    jax.ffi.register_ffi_target("cattn", _native.xla_handler(), platform=_platform)
