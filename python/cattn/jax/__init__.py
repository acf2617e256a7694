"""cattn in JAX. The calls of `cattn` take JAX's arrays, and this has a stand-in for jax.nn's.

Importing it tells XLA of the library, and makes cattn's records pytrees in which only the arrays
are traced.
"""

from collections.abc import Sequence
from typing import Any

import jax

from cattn._records import BlockMask, QuantBlocks, Quantized, Rotary
from cattn.jax import primitive  # noqa: F401
from cattn.jax.stand_in import dot_product_attention

__all__ = ["dot_product_attention"]


def _register(record: Any, arrays: int) -> None:
    """Its first so many members are arrays."""

    def flatten(x: Sequence[object]) -> tuple[Sequence[object], tuple[object, ...]]:
        return x[:arrays], tuple(x[arrays:])

    jax.tree_util.register_pytree_node(record, flatten, lambda rest, first: record(*first, *rest))


_register(BlockMask, 1)
_register(QuantBlocks, 1)
_register(Quantized, 2)
_register(Rotary, 2)
