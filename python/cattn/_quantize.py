"""Quantising q, k and v to FP8."""

from typing import Any, overload

from cattn._fp8 import Quantized, check_block
from cattn._layers import find_fp8_layer


@overload
def quantize(q: Any, *, rotate: bool = ..., block: int = ...) -> Quantized: ...
@overload
def quantize(
    q: Any, k: Any, v: Any, *, rotate: bool = ..., block: int = ...
) -> tuple[Quantized, Quantized, Quantized]: ...
def quantize(q: Any, k: Any = None, v: Any = None, *, rotate: bool = False, block: int = 1) -> Any:
    """Rounds q, k and v to FP8, with scales, for any of the attention calls. It has no gradients.

    Args:
        q, k, v: [batch, tokens, heads, dim] or [tokens, heads, dim]. For a cache, give q alone.
        rotate: First turn q and k by a Hadamard matrix. That leaves their products as they are,
            and spreads each outlier over its row.
        block: The tokens of a head that share a scale: a power of two. A block knows nothing of
            sequences, so for a padded or packed batch keep it at 1.

    Returns:
        A `Quantized` for each that is given.
    """
    check_block("block", block)
    if not isinstance(rotate, bool):
        raise TypeError(f"rotate is {rotate!r}; it must be True or False")
    if (k is None) != (v is None):
        raise TypeError("only one of k and v is given; give both, or q alone")
    layer = find_fp8_layer(q, "q")
    if k is None:
        return layer.quantize("q", q, block, rotate)
    return (
        layer.quantize("q", q, block, rotate),
        layer.quantize("k", k, block, rotate),
        layer.quantize("v", v, block, False),
    )
