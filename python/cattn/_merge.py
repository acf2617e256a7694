"""Merging the results of the same queries over separate sets of keys."""

import re
from collections.abc import Iterable
from typing import Any

from cattn._attention import Array
from cattn._layers import find_layer

_MOST_PARTS = 32  # in one call of the library


def _count_from(first: int, message: str) -> str:
    return re.sub(r"(?<=outs\[|lses\[)\d+", lambda index: str(first + int(index[0])), message)


def merge(
    outs: Iterable[Array], lses: Iterable[Array], *, out_dtype: object = None
) -> tuple[Array, Array]:
    """The (out, lse) over all the keys, from those over each of any number of parts.

    lse = ln(sum(exp(lses[i]))) and out = sum(exp(lses[i] - lse) outs[i]), in float32. A part's row
    has no effect if its LSE is -inf. With torch tensors it is differentiable in both arguments.

    Args:
        outs: Each [batch, queries, heads, value_dim], or each [tokens, heads, value_dim]. Parts in
            float32 (`out_dtype` of the attention calls) avoid rounding twice.
        lses: Each float32 [batch, heads, queries] or [heads, tokens].
        out_dtype: float32, bfloat16 or float16. By default it is that of outs[0].
    """
    parts: list[Any] = list(outs)
    sums: list[Any] = list(lses)
    if not parts or len(parts) != len(sums):
        raise ValueError(
            f"outs has {len(parts)} parts and lses has {len(sums)}; they must have as many, and "
            "at least one"
        )
    layer = find_layer(parts[0], "outs[0]")
    out_dtype = parts[0].dtype if out_dtype is None else out_dtype
    while len(parts) > _MOST_PARTS:  # from the end, so that no part changes its index
        first = len(parts) - _MOST_PARTS
        try:
            out, lse = layer.merge(parts[first:], sums[first:], layer.FP32)
        except (TypeError, ValueError) as error:
            raise type(error)(_count_from(first, str(error))) from None
        parts[first:], sums[first:] = [out], [lse]
    merged: tuple[Array, Array] = layer.merge(parts, sums, out_dtype)
    return merged
