"""All-to-all attention: each rank attends over the whole sequence, for a share of the heads."""

import math
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import cattn
from cattn._options import list_options
from cattn.distributed._arguments import AllToAllOptions, as_results, checking
from cattn.distributed._exchange import to_heads, to_tokens
from cattn.distributed._layout import Layout
from cattn.distributed._partition import even_cuts
from cattn.torch.autograd import refuse_learned_slopes
from cattn.torch.private import hidden_from_dynamo

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _kv_heads_of(heads: range, group: int) -> list[range]:
    """Those that the query heads read, with repeats if they are not read by equally many."""
    first, last = heads.start // group, (heads.stop - 1) // group
    readers = math.gcd(heads.start, heads.stop, group)
    if first == last or readers == group:
        return [range(first, last + 1)]
    return [range(head // group, head // group + 1) for head in heads[::readers]]


@hidden_from_dynamo
def all_to_all_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    *,
    return_lse: bool = False,
    **options: "Unpack[AllToAllOptions]",
) -> Any:
    """Like `ring_attention`, for at least as many query heads as ranks.

    The heads need not divide among the ranks, and a KV head goes to every rank that reads it.

    Args:
        options: `AllToAllOptions`, which add chunk and alibi. Packed documents share their slopes.
    """
    with checking(
        "all_to_all_attention", layout, (q, k, v), AllToAllOptions, options, return_lse
    ) as checked:
        q, k, v, agreed = checked
        heads = q.shape[2]
        if heads < layout.ranks:
            raise ValueError(
                f"q has {heads} heads; it needs one for each of the {layout.ranks} ranks, "
                "which ring_attention does not"
            )
        if torch.is_grad_enabled():
            refuse_learned_slopes({name: x for name, x in agreed.items() if x is not None})

    runs = [range(*ends) for ends in pairwise(even_cuts(heads, layout.ranks))]
    q_shares = [[run] for run in runs]
    kv_shares = [_kv_heads_of(run, heads // k.shape[2]) for run in runs]
    q, k, v = to_heads(layout._exchange(q.device, q_shares, kv_shares, kv_shares), q, k, v)
    for name, x in list(agreed.items()):
        if isinstance(x, Tensor):  # its last axis is the heads
            ours = runs[layout.rank]
            agreed[name] = x.expand(*x.shape[:-1], heads)[..., ours.start : ours.stop]

    if layout.offsets is None:
        out, lse = cattn.attention(q, k, v, return_lse=True, **agreed)
    else:
        q, k, v, offsets = q.squeeze(0), k.squeeze(0), v.squeeze(0), layout._offsets(q.device)
        out, lse = cattn.packed_attention(q, k, v, offsets, return_lse=True, **agreed)
        out, lse = out[None], lse[None]

    if not return_lse:
        return as_results(layout, to_tokens(layout._exchange(q.device, q_shares), out)[0], None)
    out, lse = to_tokens(layout._exchange(q.device, q_shares, q_shares), out, lse.mT[..., None])
    return as_results(layout, out, lse.squeeze(3).mT.contiguous())


list_options(all_to_all_attention, AllToAllOptions, rest="refused")
