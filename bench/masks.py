"""A problem's masks and slopes, as rules on indices and as tensors."""

import math
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from .call import per_race
from .inputs import Inputs
from .problem import BLOCK

Rule = Callable[[Tensor, Tensor, Tensor], Tensor]  # from the indices of sequences, queries and keys


def window(inputs: Inputs) -> tuple[int, int] | None:
    """How far a query sees to the left and to the right."""
    reach = inputs.problem.window - 1
    return (reach, 0 if inputs.problem.causal else reach) if reach >= 0 else None


def tree_mask(inputs: Inputs) -> Tensor:
    """[drafts, drafts]. A draft sees itself and its ancestors."""
    mask = torch.eye(inputs.problem.tree, dtype=torch.bool)
    for draft in range(1, len(mask)):
        mask[draft] |= mask[(draft - 1) // 2]
    return mask.to(inputs.device)


def block_mask(inputs: Inputs) -> Tensor:
    seen = inputs.problem.seen_blocks
    mask = torch.zeros(len(seen), len(seen), dtype=torch.bool)
    for row, blocks in enumerate(seen):
        mask[row, blocks] = True
    return mask.to(inputs.device)


def slopes(inputs: Inputs) -> Tensor:
    """ALiBi's usual ones, [heads] in fp32: a geometric series that ends at 1/256."""
    heads = inputs.problem.heads
    return torch.exp2(torch.arange(1, heads + 1, device=inputs.device) * (-8 / heads))


def position(inputs: Inputs) -> Callable[[Tensor, Tensor], Tensor]:
    """That of a sequence's query. Padding takes the last query's, so that no row is empty."""
    queries, keys = inputs.queries, inputs.keys
    if queries.is_even and keys.is_even:
        shift = keys.longest - queries.longest
        return lambda _, query: query + shift
    shifts, last = keys.lengths - queries.lengths, keys.lengths - 1
    return lambda sequence, query: torch.minimum(query + shifts[sequence], last[sequence])


@per_race
def visibility(inputs: Inputs) -> Rule:
    """Whether a query sees a key. FlexAttention compiles this, so it has no needless step."""
    problem, device, lengths = inputs.problem, inputs.device, inputs.keys.lengths
    prefix, reach, chunk = problem.prefix, problem.window, problem.chunk
    rules: list[Rule] = []  # these take the query's position
    if problem.causal:
        rules.append(
            (lambda _, p, k: (k <= p) | (k < prefix)) if prefix else lambda _, p, k: k <= p
        )
    elif not inputs.keys.is_even:
        rules.append(lambda s, _, k: k < lengths[s])
    if reach:
        rules.append(lambda _, p, k: k > p - reach)
    if reach and not problem.causal:
        rules.append(lambda _, p, k: k < p + reach)
    if chunk:
        rules.append(lambda _, p, k: k // chunk == p // chunk)
    if problem.documents:
        offsets = torch.tensor(problem.document_offsets, dtype=torch.int32, device=device)
        first, end = (x.repeat_interleave(offsets.diff()) for x in (offsets[:-1], offsets[1:]))
        rules.append(lambda _, p, k: k >= first[p])
        if not problem.causal:
            rules.append(lambda _, p, k: k < end[p])
    if problem.scattered:
        generator, shift = torch.Generator(device).manual_seed(0), problem.keys - problem.queries
        noise = torch.rand(problem.queries, problem.keys, generator=generator, device=device)
        half = noise.argsort() < problem.keys // 2
        rules.append(lambda _, p, k: half[p - shift, k])
    if problem.blocks:
        blocks = block_mask(inputs)
        rules.append(lambda _, p, k: blocks[p // BLOCK, k // BLOCK])
    if problem.image:
        width, radius = problem.image_width, problem.image // 2
        rules.append(lambda _, p, k: (p // width - k // width).abs() <= radius)
        rules.append(lambda _, p, k: (p % width - k % width).abs() <= radius)
    if dilation := problem.dilation:
        rules.append(lambda _, p, k: (p - k) % dilation == 0)
    if problem.tree:
        tree, last = tree_mask(inputs), problem.tree - 1
        # The first draft's position. A sequence with too many queries has none.
        drafts = lengths - inputs.queries.lengths * (inputs.queries.lengths <= problem.tree)
        rules.append(
            lambda s, p, k: (
                (k < drafts[s])
                | tree[(p - drafts[s]).clamp(0, last), (k - drafts[s]).clamp(0, last)]
            )
        )
    place = position(inputs)

    def is_visible(sequence: Tensor, query: Tensor, key: Tensor) -> Tensor:
        p = place(sequence, query)
        return reduce(torch.logical_and, [rule(sequence, p, key) for rule in rules] or [key >= 0])

    return is_visible


def mask_mod(inputs: Inputs) -> Callable[..., Tensor]:
    is_visible = visibility(inputs)
    return lambda batch, head, query, key: is_visible(batch, query, key)


def indices(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """Those of all sequences, queries and keys, which broadcast to [batch, 1, queries, keys]."""
    problem = inputs.problem
    sizes = problem.batch, problem.queries, problem.keys
    sequence, query, key = (torch.arange(size, device=inputs.device).int() for size in sizes)
    return sequence.view(-1, 1, 1, 1), query.view(1, 1, -1, 1), key.view(1, 1, 1, -1)


@per_race
def boolean_mask(inputs: Inputs) -> Tensor:
    """[batch or 1, 1, queries or 1, keys], true where the query sees the key."""
    return visibility(inputs)(*indices(inputs))


@per_race
def additive_mask(inputs: Inputs) -> Tensor:
    """The same in q's dtype: 0 where the query sees the key, and otherwise -infinity."""
    mask = boolean_mask(inputs)
    return inputs.q.new_full(mask.shape, -math.inf).masked_fill_(mask, 0)
