"""Ring attention: queries stay on their rank, and meet each rank's keys in turn."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from cattn._options import list_options
from cattn.distributed._arguments import RingOptions, as_results, checking
from cattn.distributed._layout import Layout
from cattn.distributed._links import connect
from cattn.distributed._ring_passes import Ring, Rows, backward, forward
from cattn.torch.private import hidden_from_dynamo
from cattn.torch.tensors import Context

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context[Ring],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        ring: Ring,
        out_dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        out, lse = forward(ring, q, k, v, sinks, out_dtype)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.set_materialize_grads(False)
        ctx.kept = ring
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Context[Ring], dout: Tensor | None, dlse: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        dout = q.new_zeros(out.shape) if dout is None else dout.to(q.dtype)
        with torch.autocast(q.device.type, enabled=False):
            return *backward(ctx.kept, Rows(q, out, lse, dout, dlse), k, v, sinks), None, None


@hidden_from_dynamo
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    *,
    return_lse: bool = False,
    **options: "Unpack[RingOptions]",
) -> Any:
    """This rank's shard of `cattn.attention` over the whole sequence, for any number of heads.

    All ranks of the layout's group call it together, and later its backward pass. If one has a bad
    argument, or they disagree, all raise an error.

    Args:
        q, k, v: This rank's shards, [batch, layout.local_length, heads, dim]. If the layout has
            offsets they have no batch axis, as in `cattn.packed_attention`.
        options: `RingOptions`, the same on all ranks. The gradient of the sinks is the sum of those
            that the ranks get. The other options of `cattn.attention` are errors unless they are
            off.

    Returns:
        out or (out, lse), for this rank's queries.
    """
    with checking("ring_attention", layout, (q, k, v), RingOptions, options, return_lse) as checked:
        q, k, v, agreed = checked
    steps = layout._steps(agreed.pop("window"), q.device)
    sinks, out_dtype = agreed.pop("sinks"), agreed.pop("out_dtype")
    ring = Ring(steps, connect(layout.group, q.device), agreed)
    out, lse = _RingAttention.apply(q, k, v, sinks, ring, out_dtype)  # type: ignore[no-untyped-call]
    return as_results(layout, out, lse if return_lse else None)


list_options(ring_attention, RingOptions, rest="refused")
