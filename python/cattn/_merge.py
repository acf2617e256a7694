"""Merging the results of the same queries over separate sets of keys."""

import re
from collections.abc import Iterable
from typing import Any

from cattn._attention import Array
from cattn._layers import find_layer
from cattn._library import type_name

_MOST_PARTS = 32  # in one call of the library


def _count_from(first: int, message: str) -> str:
    return re.sub(r"(?<=outs\[|lses\[)\d+", lambda index: str(first + int(index[0])), message)


def _check_into(into: Any, out_dtype: object) -> tuple[Any, Any]:
    if not isinstance(into, (tuple, list)) or len(into) != 2:
        raise TypeError(f"into is a {type_name(into)}; it must be the pair (out, lse), or None")
    if out_dtype is not None:
        raise TypeError("out_dtype and into are both given; into has a dtype of its own")
    return into[0], into[1]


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
    parts: list[Any] = list(outs)
    sums: list[Any] = list(lses)
    if not parts or len(parts) != len(sums):
        raise ValueError(
            f"outs has {len(parts)} parts and lses has {len(sums)}; they must have as many, and "
            "at least one"
        )
    layer = find_layer(parts[0], "outs[0]")
    into = None if into is None else _check_into(into, out_dtype)
    out_dtype = parts[0].dtype if out_dtype is None else out_dtype
    while len(parts) > _MOST_PARTS:  # from the end, so that no part changes its index
        first = len(parts) - _MOST_PARTS
        try:
            out, lse = layer.merge(parts[first:], sums[first:], layer.FP32, None)
        except (TypeError, ValueError) as error:
            raise type(error)(_count_from(first, str(error))) from None
        parts[first:], sums[first:] = [out], [lse]
    merged: tuple[Array, Array] = layer.merge(parts, sums, out_dtype, into)
    return merged
