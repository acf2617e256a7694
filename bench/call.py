"""What a contender hands to the race, and what helps it to."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .cases import Case
from .inputs import Inputs


@dataclass(frozen=True)
class Call:
    """One attention call, with all that can be done beforehand already done."""

    run: Callable[[], Any]  # gives the output, or for the backward the inputs' gradients
    # Views what `run` returns as [batch, seq, heads, dim]. It is not timed.
    view: Callable[[Any], Any]
    note: str = ""
    # Set only by a yardstick that computes no attention, and so has nothing to check.
    own_flop: float | None = None


def swap_heads(tensor: Tensor) -> Tensor:
    """Between [batch, seq, heads, dim] and [batch, heads, seq, dim]."""
    return tensor.transpose(1, 2)


def peer_layout(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """[batch, heads, seq, dim]. GPU kernels read such views in place; a CPU likes copies."""
    q, k, v = (swap_heads(x) if x.is_cuda else swap_heads(x).contiguous() for x in inputs.qkv)
    return q, k, v


def refuse(case: Case, *modifiers: str) -> None:
    """Raises if the case has any of these."""
    for modifier in modifiers:
        if getattr(case, modifier):
            raise ValueError(f"this peer is not set up for {modifier}")


def on_one_thread(call: Call) -> Call:
    def run() -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return call.run()
        finally:
            torch.set_num_threads(threads)

    return replace(call, run=run)


def backward_of(forward: Call, inputs: Inputs, dout: Tensor) -> Call:
    """Runs a forward on inputs that require gradients, and gives its backward as the call.

    Autograd launches the backward on the forward's stream, so that must be the one to be captured.
    """
    out = forward.view(forward.run())
    run = partial(torch.autograd.grad, out, inputs.given, dout, retain_graph=True)
    return Call(run, lambda gradients: gradients, forward.note)
