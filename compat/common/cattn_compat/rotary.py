"""Rotary embedding in PyTorch's operators. cattn has a kernel for it only on the way to a cache."""

import torch
from torch import Tensor


def pairs_of(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)


def join_pairs(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack((first, second), -1 if interleaved else -2).flatten(-2)


def turn(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x is [..., tokens, heads, dim], and cos and sin are [..., tokens, pairs]."""
    columns = 2 * cos.shape[-1]
    if cos.shape != sin.shape or columns > x.shape[-1]:
        raise ValueError(
            f"cos and sin have shapes {list(cos.shape)} and {list(sin.shape)}; they must be equal, "
            f"with at most {x.shape[-1] // 2} columns"
        )
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos.unsqueeze(-2).to(wide), sin.unsqueeze(-2).to(wide)
    first, second = pairs_of(x[..., :columns], interleaved)
    turned = join_pairs(first * cos - second * sin, first * sin + second * cos, interleaved)
    turned = turned.to(x.dtype)
    return turned if columns == x.shape[-1] else torch.cat((turned, x[..., columns:]), -1)


def find_positions(
    x: Tensor, first: int | Tensor, offsets: Tensor | None, advancing: bool = True
) -> Tensor:
    """Of x's tokens, as int32 [batch, tokens], or with offsets [tokens].

    Each sequence counts from its `first`, or if not `advancing` stays there. A token that no
    sequence owns gets -1. Nothing waits for the device.
    """
    sequences = len(x) if offsets is None else len(offsets) - 1
    if isinstance(first, Tensor):
        first = first.to(x.device, torch.int32).expand(sequences)
    else:
        first = x.new_full((sequences,), first, dtype=torch.int32)
    token = torch.arange(x.shape[-3], dtype=torch.int32, device=x.device)
    if offsets is None:
        return first[:, None] + token * int(advancing)
    if sequences == 0:
        return torch.full_like(token, -1)
    offsets = offsets.to(x.device, torch.int32).contiguous()
    owner = (torch.searchsorted(offsets, token, right=True) - 1).clamp(0, sequences - 1)
    positions = first[owner] + (token - offsets[owner]) * int(advancing)
    return positions.masked_fill((token < offsets[0]) | (token >= offsets[-1]), -1)


def turn_at(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """cos and sin are [positions, pairs]. A token whose position is negative is left as it is."""
    rows, is_left = positions.clamp(min=0), positions[..., None] < 0
    return turn(
        x, cos[rows].masked_fill(is_left, 1), sin[rows].masked_fill(is_left, 0), interleaved
    )
