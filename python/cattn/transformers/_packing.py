"""Several documents in each row of a batch, as arguments of `cattn.packed_attention`.

`documents` is [batch, tokens], and numbers each row's documents from 0. `real` has that shape, and
is false at the padding. Offsets count over all the rows laid end to end.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cattn.torch.private import surely
from cattn.transformers._tracing import is_tracing


class Packing(NamedTuple):
    options: dict[str, Any]  # offsets and lengths
    # A trace cannot look whether a padded batch is packed. It makes a packed call for these rows,
    # bool [batch], and a dense call for the others. Each call skips the other's rows.
    rows: Tensor | None = None


def are_of_tokens(position_ids: Tensor | None, batch: int, tokens: int) -> bool:
    """Whether they hold one position for each token, unlike those along an image's axes."""
    if position_ids is None or position_ids.ndim != 2:
        return False
    rows, columns = position_ids.shape
    return surely(columns == tokens) and (surely(rows == batch) or surely(rows == 1))


def restarts(position_ids: Tensor, real: Tensor | None) -> Tensor:
    """True where a row's positions return to their least, which is how flash attention in
    transformers finds a document. So each repeat of the least begins one, and no skip does."""
    if real is None:
        real = torch.ones_like(position_ids, dtype=torch.bool)
    least = torch.where(real, position_ids, position_ids.amax()).amin(1, keepdim=True)
    return (position_ids == least) & real & (real.cumsum(1) > 1)


def same_document(documents: Tensor) -> Tensor:
    """[batch, 1, tokens, tokens], for a layer that has a mask or a bias of that size anyway."""
    return documents[:, None, :, None] == documents[:, None, None]


def documents_of(offsets: Tensor, batch: int, tokens: int) -> Tensor:
    marks = offsets.new_zeros(batch * tokens + 1).index_fill(0, offsets.long(), 1)
    return marks[:-1].view(batch, tokens).cumsum(1)


def pack(
    documents: Tensor, real: Tensor | None = None, rows: Tensor | None = None
) -> tuple[Packing, Tensor | None]:
    """Also tells whether padding lies only between documents, as lengths need."""
    if real is not None:  # left padding becomes a document without keys
        documents = documents + (~real[:, :1] & (real.cumsum(1) > 0))
    counts = documents[:, -1:] + 1
    numbers = (documents + counts.cumsum(0) - counts).flatten()
    # A trace cannot depend on how many documents there are. It makes room for one at each token,
    # and leaves those empty that it does not need.
    most = numbers.shape[0] if is_tracing(documents) else int(numbers[-1]) + 1

    def count(tokens: Tensor) -> Tensor:
        # Inductor 2.11 cannot lower searchsorted on a view for a GPU, so the tokens are counted.
        ones = tokens.expand_as(documents).flatten().int()
        return ones.new_zeros(most).index_add(0, numbers, ones)

    sizes = count(torch.ones_like(documents))
    offsets = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).int()
    if real is None:
        return Packing({"q_offsets": offsets}), None
    if rows is not None:
        sizes, real = count(rows[:, None]), real & rows[:, None]
    # A real token after padding must begin a document, or its document has a hole.
    follows_padding = real & ~real.roll(1, 1) & (real.cumsum(1) > 1)
    has_hole = follows_padding & (documents == documents.roll(1, 1))
    lengths = {"q_lengths": sizes, "k_lengths": count(real), "query_position": 0}
    return Packing({"q_offsets": offsets, **lengths}, rows), ~has_hole.any()


def offsets_if_they_fit(
    q: Tensor, q_offsets: Tensor, k: Tensor, k_offsets: Tensor, must_differ: bool = False
) -> dict[str, Any]:
    """These offsets if both end at their last tokens, or else those of whole rows. It does not wait
    for the device, so the result has room for either."""
    batch = q.shape[0]
    size = max(q_offsets.shape[0], batch + 1)
    fit = (q_offsets[-1] == batch * q.shape[1]) & (k_offsets[-1] == batch * k.shape[1])
    if must_differ:
        fit = fit & (q_offsets != k_offsets).any()
    rows = torch.arange(size, dtype=q_offsets.dtype, device=q_offsets.device).clamp(max=batch)

    def chosen(offsets: Tensor, tokens: int) -> Tensor:
        given = torch.cat([offsets, offsets[-1:].expand(size - offsets.shape[0])])
        return torch.where(fit, given, rows * tokens)

    return {"q_offsets": chosen(q_offsets, q.shape[1]), "k_offsets": chosen(k_offsets, k.shape[1])}
