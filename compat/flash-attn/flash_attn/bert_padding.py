"""cattn's stand-in for flash-attn's helpers between padded and packed batches.

All are differentiable. Those that unpad wait for the device, since a shape depends on the mask.
"""

import importlib
from typing import Any

import torch
from torch import Tensor


def __getattr__(name: str) -> Any:
    """The original exports einops' `rearrange` by accident, and verl imports it from here."""
    if name == "rearrange":
        return importlib.import_module("einops").rearrange
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros, but for `values` at `indices`."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen rows, and all of them."""
    return index_first_axis(input, indices), input


def _unpad(
    hidden_states: Tensor, is_kept: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = is_kept.flatten().nonzero().flatten()
    cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(lengths.max()) if len(lengths) else 0
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, cu_seqlens, longest


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of [batch, tokens, ...] that either mask, [batch, tokens], selects.

    Returns:
        The tokens, their indices in the flattened batch, cu_seqlens, the longest length, and the
        lengths by `attention_mask` alone.
    """
    is_used = attention_mask.bool()
    is_kept = is_used if unused_mask is None else is_used | unused_mask.bool()
    return (
        *_unpad(hidden_states, is_kept, is_kept.sum(-1)),
        is_used.sum(-1, dtype=torch.int32),
    )


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Like `unpad_input`, less its last result, for rows that each hold several sequences.

    A row of `attention_mask_in_length`, [batch, tokens], lists their lengths and then zeros.
    """
    lengths = attention_mask_in_length
    is_kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpad(hidden_states, is_kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for padding."""
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.view(batch, seqlen, *padded.shape[1:])
