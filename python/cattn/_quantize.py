"""Quantising q, k and v to FP8."""

from typing import Any, overload

from cattn._fp8 import LARGEST_BLOCK, Quantized, check_block
from cattn._layers import find_fp8_layer


@overload
def quantize(q: Any, *, rotate: bool = ..., block: int | None = ...) -> Quantized: ...
@overload
def quantize(
    q: Any, k: Any, v: Any, *, rotate: bool = ..., block: int | None = ...
) -> tuple[Quantized, Quantized, Quantized]: ...
def quantize(
    q: Any, k: Any = None, v: Any = None, *, rotate: bool = False, block: int | None = 1
) -> Any:
    """Rounds q, k and v to FP8, with scales, for any of the attention calls. It has no gradients.

    Args:
        q, k, v: [batch, tokens, heads, dim] or [tokens, heads, dim]. One array may come alone:
            the queries for a cache, or a cache itself.
        rotate: First turn q and k by a Hadamard matrix. That leaves their products as they are,
            and spreads each outlier over its row.
        block: The tokens of a head that share a scale: a power of two, or None for all of them,
            with which attention is fastest. A block knows nothing of sequences, so for a padded
            or packed batch keep it at 1.

    Returns:
        A `Quantized` for each that is given.
    """
    if block is not None:
        check_block("block", block)
    if not isinstance(rotate, bool):
        raise TypeError(f"rotate is {rotate!r}; it must be True or False")
    if (k is None) != (v is None):
        raise TypeError("only one of k and v is given; give both, or q alone")
    layer = find_fp8_layer(q, "q")

    def one(name: str, x: Any, turn: bool) -> Quantized:
        result: Quantized = layer.quantize(name, x, block or LARGEST_BLOCK, turn)
        if block is None and result.scale.shape[-1] == 1:  # without tokens there is no scale
            return result._replace(scale=result.scale[..., 0], block=None)
        return result

    if k is None:
        return one("q", q, rotate)
    return one("q", q, rotate), one("k", k, rotate), one("v", v, False)
