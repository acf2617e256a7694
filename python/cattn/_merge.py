"""Merging the results of the same queries over separate sets of keys."""

from collections.abc import Iterable

from cattn._errors import spell, type_name
from cattn._fields import Problem
from cattn._records import Array
from cattn.arrays import Layer, layer_of

_MOST_PARTS = 32  # in one call of the library


def _check_parts(
    layer: Layer[Array], outs: list[Array], lses: list[Array], into: tuple[Array, Array] | None
) -> None:
    """The library may see only some of the parts at a time, and the operator sees no `into`."""
    first = layer.expect_array("outs[0]", outs[0], "outs[0]").shape
    if len(first) not in (3, 4):
        raise ValueError(
            f"outs[0] has shape {spell(first)}; it must be [batch, queries, heads, value_dim] or "
            "[tokens, heads, value_dim]"
        )
    *batch, queries, heads, _ = first
    of_lse = (*batch, heads, queries)
    named = [(f"outs[{i}]", x, first) for i, x in enumerate(outs)]
    named += [(f"lses[{i}]", x, of_lse) for i, x in enumerate(lses)]
    if into is not None:
        named += [("into[0]", into[0], first), ("into[1]", into[1], of_lse)]
    for name, x, wanted in named:
        if layer.expect_array(name, x, "outs[0]").shape != wanted:
            raise ValueError(f"{name} has shape {spell(x.shape)}; it must be {spell(wanted)}")


def merge(
    outs: Iterable[Array],
    lses: Iterable[Array],
    *,
    out_dtype: object = None,
    into: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """The (out, lse) over all the keys, from those over each of any number of parts.

    lse = ln(sum(exp(lses[i]))) and out = sum(exp(lses[i] - lse) outs[i]), in float32. A part's row
    has no effect if its LSE is -inf. With torch tensors it is differentiable in both arguments.

    Args:
        outs: Each [batch, queries, heads, value_dim], or each [tokens, heads, value_dim]. Parts in
            float32 (`out_dtype` of the attention calls) avoid rounding twice.
        lses: Each float32 [batch, heads, queries] or [heads, tokens].
        out_dtype: float32, bfloat16 or float16. By default it is that of outs[0].
        into: (out, lse) to overwrite in place of new arrays, with no gradient. Each may be the very
            same view as that of the first part, and otherwise overlaps nothing.
    """
    parts, sums = list(outs), list(lses)
    if not parts or len(parts) != len(sums):
        raise ValueError(
            f"outs has {len(parts)} parts and lses has {len(sums)}; they must have as many, and "
            "at least one"
        )
    if into is not None and (not isinstance(into, (tuple, list)) or len(into) != 2):
        raise TypeError(f"into is a {type_name(into)}; it must be the pair (out, lse), or None")
    if into is not None and out_dtype is not None:
        raise TypeError("out_dtype and into are both given; into has a dtype of its own")
    layer = layer_of(parts[0], "outs[0]")
    _check_parts(layer, parts, sums, into)
    results: Problem = {
        "out_dtype": parts[0].dtype if out_dtype is None else out_dtype,
        "return_lse": True,
    }
    if into is not None:
        results = {"out": into[0], "lse": into[1]}
    while len(parts) > _MOST_PARTS:
        first = len(parts) - _MOST_PARTS
        partial = {"out_dtype": layer.FLOAT32, "return_lse": True}
        out, lse = layer.merge(parts[first:], sums[first:], partial)
        parts[first:], sums[first:] = [out], [lse]
    return layer.merge(parts, sums, results)
