"""A cache does not remember documents. So one that a packed prompt fills is marked with where each
row's last document starts, and later calls take what lies before that for left padding."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from cattn.torch.private import assert_async
from cattn.transformers._packing import are_of_tokens
from cattn.transformers._tracing import is_tracing

_STARTS = "_cattn_document_starts"  # [batch, 1]
_NOT_CONTINUED = (
    "the cache holds a packed prompt, and only the last document of each of its rows can go on; "
    "keep the rows in their order and give position_ids that count that document's tokens from 0, "
    "or give a 4-D attention_mask"
)


def refuse_if(condition: Tensor, message: str) -> None:
    if is_tracing(condition):
        assert_async(~condition, message)
    elif condition:
        raise ValueError(message)


def is_marked(cache: Any) -> bool:
    return getattr(cache, _STARTS, None) is not None


def mark(cache: Any, documents: Tensor) -> None:
    if cache is not None:
        setattr(cache, _STARTS, (documents < documents[:, -1:]).sum(1, keepdim=True))


def without_earlier_documents(
    cache: Any,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    shape: tuple[int, int, int],
    q_offset: int | Tensor,
) -> Tensor | None:
    """The padding mask of a call on a marked cache. `shape` is its batch, its queries, and its keys
    with those that the cache has dropped."""
    batch, queries, keys = shape
    # A cache may have been emptied, and compiled code marks it without looking at the positions.
    starts = getattr(cache, _STARTS) * (q_offset != 0)
    is_new = isinstance(q_offset, int) and q_offset == 0
    if is_new or (not is_tracing(starts) and not starts.any()):
        setattr(cache, _STARTS, None)
        return attention_mask
    if not are_of_tokens(position_ids, batch, queries) or starts.shape[0] != batch:
        refuse_if(starts.any(), _NOT_CONTINUED)
        return attention_mask

    real: Tensor = torch.arange(keys, device=starts.device) >= starts
    if attention_mask is not None:
        real = real & masking_utils.prepare_padding_mask(attention_mask, keys, 0)[:, :keys]
    own = torch.arange(queries, device=starts.device) + q_offset
    is_misplaced = real[:, own] & (real.cumsum(1)[:, own] - 1 != position_ids)
    refuse_if((((starts > 0) & is_misplaced) | (starts > q_offset)).any(), _NOT_CONTINUED)
    return real
