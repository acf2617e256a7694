"""`S_dmask`, the attention weights with dropout's choice in their signs. It is for debugging.

cattn never stores the weights, but attending to the columns of an identity matrix brings them out.
So the rules of attention are not stated a second time here.
"""

from typing import Any

import torch
from torch import Tensor

from cattn_compat.calls import Options, attend

ROUNDING = 128  # of both lengths
TILE_KEYS = 2**30  # a weight is relative to the largest in its tile, and this makes a row one tile
_DROPOUT = ("dropout", "seed")
_SEQUENCES = ("q_offsets", "k_offsets", "k_lengths", "k_starts")

Longest = tuple[Any, Any]
"""The most queries and keys of a packed sequence, as integers or 0-dim tensors."""


def weights_shape(q: Tensor, sequences: int, longest: Longest) -> tuple[int, ...]:
    queries, keys = [(length + ROUNDING - 1) // ROUNDING * ROUNDING for length in longest]
    return sequences, q.shape[-2], queries, keys


def _read_weights(q: Tensor, k: Tensor, options: Options) -> Tensor:
    """fp32 [batch, heads, queries, keys], where the keys are a multiple of ROUNDING."""
    key = torch.arange(k.shape[1], device=k.device)
    parts = []
    for columns in key.view(-1, ROUNDING):
        v = (key[:, None, None] == columns).to(k.dtype).expand(*k.shape[:3], -1).contiguous()
        parts.append(attend(q, k, v, options | {"out_dtype": torch.float32}, False))
    return torch.cat(parts, -1).transpose(1, 2)


def _padded(x: Tensor, options: Options, side: str, size: int) -> tuple[Tensor, Tensor]:
    """The sequences of q or k as [sequences, size, heads, dim], and their lengths."""
    offsets = options.get(f"{side}_offsets")
    if offsets is None:
        offsets = torch.arange(len(x) + 1, device=x.device) * x.shape[1]
        x = x.flatten(0, 1)
    offsets = offsets.to(x.device)
    lengths, starts = options.get(f"{side}_lengths"), options.get(f"{side}_starts")
    lengths = offsets.diff() if lengths is None else lengths
    starts = 0 if starts is None else starts
    tokens = (offsets[:-1] + starts)[:, None] + torch.arange(size, device=x.device)
    return x[tokens.clamp(max=len(x) - 1)], lengths - starts


@torch.no_grad()
def signed_weights(q: Tensor, k: Tensor, options: Options, longest: Longest) -> Tensor:
    """exp(score - the row's largest), negated where dropout drops it, in q's dtype."""
    sequences = len(options["q_offsets"]) - 1 if "q_offsets" in options else len(q)
    shape = weights_shape(q, sequences, (int(longest[0]), int(longest[1])))
    if 0 in shape or not q.numel() or not k.numel():
        return q.new_zeros(shape)
    q, q_lengths = _padded(q, options, "q", shape[2])
    k, k_lengths = _padded(k, options, "k", shape[3])
    rules = {name: x for name, x in options.items() if name not in _DROPOUT + _SEQUENCES}
    weights = _read_weights(q, k, rules | {"q_lengths": q_lengths, "k_lengths": k_lengths})
    weights = weights / weights.amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)

    # With equal scores no weight underflows, so only dropout makes one 0.
    dropout = {name: options[name] for name in _DROPOUT}
    is_kept = _read_weights(torch.zeros_like(q), torch.zeros_like(k), dropout) != 0
    return torch.where(is_kept, weights, -weights).to(q.dtype).contiguous()
