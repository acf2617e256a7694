"""What a contender hands to the race."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Call:
    """One attention call, with all that can be done beforehand already done."""

    run: Callable[[], Any]  # gives the output, or for the backward (dq, dk, dv)
    # Views what `run` returns as [batch, seq, heads, dim]. It is not timed.
    view: Callable[[Any], Any]
    note: str = ""
    # Set only by a yardstick that computes no attention, and so has nothing to check.
    own_flop: float | None = None


def swap_heads(tensor: Tensor) -> Tensor:
    """Between [batch, seq, heads, dim] and [batch, heads, seq, dim]."""
    return tensor.transpose(1, 2)
