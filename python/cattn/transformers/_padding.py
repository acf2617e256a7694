"""Padding and a cache's spare rows, as options of `cattn.attention`.

`real` is bool [batch, keys], and false at the padding. `position` is that of the first query among
the keys. A static cache counts its tokens on the device, and then it is a tensor.
"""

from typing import Any

import numpy
import torch
from torch import Tensor

from cattn.transformers._rules import Rules


def _spans(real: Tensor) -> Any:
    """[2, batch] on the host: where each row's real tokens start and end. It is None if a row has
    padding between them. This waits for the device."""
    rows, width = real.cpu().numpy(), real.shape[1]
    counts = numpy.array([numpy.count_nonzero(row) for row in rows])
    starts = numpy.where(counts > 0, rows.argmax(1), width)
    ends = width - rows[:, ::-1].argmax(1)
    return numpy.stack([starts, ends]) if (ends - starts == counts).all() else None


def padding_as_spans(
    real: Tensor, rules: Rules, queries: int, position: int
) -> dict[str, Any] | None:
    """Starts and lengths, by which the plain kernels skip padding, if they can describe it."""
    keys = real.shape[1]
    reach = position + queries if rules.causal else keys
    spans = _spans(real[:, :reach])
    if spans is None:
        return None
    has_left, has_right = spans[0].any(), (spans[1] < reach).any()
    starts = ends = None
    if has_left or has_right or reach < keys:
        starts, ends = torch.from_numpy(spans.astype("int32")).to(real.device, non_blocking=True)
    options = {
        "k_starts": starts if has_left else None,
        "k_lengths": ends if has_right or reach < keys else None,
    }
    if not rules.has_positions or (not has_right and reach == position + queries):
        return options  # the last query stands at the last key, as cattn assumes
    # Padded queries are skipped only if they see no key. A loss, a pooling or the next step of
    # generation may read the others.
    if position != 0 or queries != reach or (has_left and not rules.causal):
        return None
    return {**options, "query_position": 0, "q_starts": options["k_starts"]}


def can_place(rules: Rules, queries: int, keys: int, position: int | Tensor) -> bool:
    if isinstance(position, Tensor):
        return rules.causal or not rules.has_positions
    return not rules.causal or 0 <= position <= keys - queries


def placement(
    rules: Rules, batch: int, queries: int, keys: int, position: int | Tensor, device: Any
) -> dict[str, Any]:
    """The options that put the first query at this position among the keys."""
    if not rules.has_positions:
        return {}
    if isinstance(position, Tensor):
        lengths = (position + queries).int().repeat(batch)
        # With as many queries as keys, lengths for one side alone could be read two ways.
        both = {"q_lengths": torch.full_like(lengths, queries)} if queries == keys else {}
        return {"k_lengths": lengths, **both}
    if position + queries == keys:
        return {}
    if not rules.causal:
        return {"query_position": position}
    return {"k_lengths": torch.full((batch,), position + queries, dtype=torch.int32, device=device)}
