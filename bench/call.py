"""What a contender hands to the race."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Call:
    """One attention call, with all that can be done beforehand already done."""

    run: Callable[[], Tensor]
    # Views what `run` returns as [batch, queries, heads, dim]. It is not timed.
    view: Callable[[Tensor], Tensor]
    note: str = ""
    # Set only by a yardstick that computes no attention, and so has nothing to check.
    own_flop: float | None = None


def swap_heads(tensor: Tensor) -> Tensor:
    """Between [batch, seq, heads, dim] and [batch, heads, seq, dim]."""
    return tensor.transpose(1, 2)
