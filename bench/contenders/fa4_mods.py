"""Score functions and masks as FlashAttention-4 takes them: functions in its compiler's language.

Their arguments are small vectors. A mask's blocks are sorted beforehand, as for FlexAttention.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .. import masks
from ..inputs import Inputs
from ..problem import BLOCK, TABLE_REACH, Problem
from ..score_mods import CAP

cutlass, cute = import_module("cutlass"), import_module("cutlass.cute")
sparsity = import_module("flash_attn.cute.block_sparsity")


def alibi_options(inputs: Inputs) -> dict[str, Any]:
    """The slope is computed, since a function that reads a tensor is not vectorised."""
    step = -8 / inputs.problem.heads

    def score_mod(
        score: Any,
        batch: Any,
        head: Any,
        q_idx: Any,
        kv_idx: Any,
        seqlen_info: Any,
        aux_tensors: Any,
    ) -> Any:
        position = q_idx + (seqlen_info.seqlen_k - seqlen_info.seqlen_q)
        slope = cute.math.exp2((head.to(cutlass.Float32) + 1.0) * step, fastmath=True)
        return score - slope * cute.math.absf((position - kv_idx).to(cutlass.Float32))

    return {"score_mod": cute.jit(score_mod), "score_mod_bwd": cute.jit(_unchanged)}


def _unchanged(
    dscore: Any,
    score: Any,
    batch: Any,
    head: Any,
    q_idx: Any,
    kv_idx: Any,
    seqlen_info: Any,
    aux_tensors: Any,
) -> Any:
    return dscore


def _table(
    score: Any, batch: Any, head: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
) -> Any:
    distance = cutlass.min(cutlass.max(q_idx[0] - kv_idx[0], -TABLE_REACH), TABLE_REACH)
    return score + aux_tensors[0][head[0], distance + TABLE_REACH]


def _forgetting(
    score: Any, batch: Any, head: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
) -> Any:
    sums = aux_tensors[0]
    return score + (sums[batch[0], head[0], q_idx[0]] - sums[batch[0], head[0], kv_idx[0]])


def score_options(inputs: Inputs) -> dict[str, Any]:
    """For the functions of score_mods.py. The cap is one that it has built in."""
    score = inputs.problem.score
    if score == "alibi":
        return alibi_options(inputs)
    if score == "cap":
        return {"softcap": CAP}
    return {
        "score_mod": cute.jit(_table if score == "table" else _forgetting),
        "score_mod_bwd": cute.jit(_unchanged),
        "aux_tensors": inputs.captured,
    }


def _in_range(batch: Any, head: Any, q: Any, k: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
    return (k >= aux_tensors[0][q[0]]) & (k < aux_tensors[1][q[0]])


def _in_mask(batch: Any, head: Any, q: Any, k: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
    return cute.full_like(k, aux_tensors[0][q[0], k[0]].to(cutlass.Int32)) != 0


def _on_a_lattice(problem: Problem) -> Any:
    """An image's or a dilated window's rule, which reads no tensor."""
    width, radius, reach, step = (
        problem.image_width,
        problem.image // 2,
        problem.window,
        problem.dilation,
    )

    def in_image(batch: Any, head: Any, q: Any, k: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
        down, across = q // width - k // width, q % width - k % width
        return (down <= radius) & (down >= -radius) & (across <= radius) & (across >= -radius)

    def dilated(batch: Any, head: Any, q: Any, k: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
        return (k <= q) & (q - k < reach) & ((q - k) % step == 0)

    return in_image if problem.image else dilated


def _sorted_blocks(inputs: Inputs, first: Tensor, end: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Which blocks of so many keys have some visible pairs, and which have only those."""
    problem = inputs.problem
    if problem.image or problem.dilation:
        mask = masks.boolean_mask(inputs)[0, 0]
        mask = torch.nn.functional.pad(mask, (0, -problem.keys % width, 0, -len(mask) % BLOCK))
        tiles = mask.view(len(mask) // BLOCK, BLOCK, -1, width).transpose(1, 2).flatten(2)
        return tiles.any(2) & ~tiles.all(2), tiles.all(2)
    # The last block of queries is filled up with the last query.
    rows = torch.arange(-(-len(first) // BLOCK) * BLOCK).clamp(max=len(first) - 1).view(-1, BLOCK)
    (least_first, most_first), (least_end, most_end) = (
        x[rows].aminmax(dim=1, keepdim=True) for x in (first, end)
    )
    starts = torch.arange(0, problem.keys, width, device=inputs.device)
    some = (
        masks.block_mask(inputs)
        if problem.blocks
        else (least_first < starts + width) & (starts < most_end)
    )
    full = some & (most_first <= starts) & (starts + width <= least_end) & (not problem.scattered)
    return some & ~full, full


def _lists(partial: Tensor, full: Tensor, width: int) -> Any:
    lists = []
    for chosen in (partial, full):
        order = chosen.byte().argsort(dim=-1, descending=True, stable=True)
        lists += [x.int()[None, None].contiguous() for x in (chosen.sum(-1), order)]
    return sparsity.BlockSparseTensorsTorch(*lists, block_size=(BLOCK, width))


def mask_options(inputs: Inputs) -> dict[str, Any]:
    """Only a scattered mask is read. In most others, a query has a range of keys."""
    problem = inputs.problem
    positions = range(problem.keys - problem.queries, problem.keys)
    ranges = [problem.key_range(position, problem.keys) for position in positions]
    first, end = (
        torch.tensor(bounds, dtype=torch.int32, device=inputs.device)
        for bounds in ([x.start for x in ranges], [x.stop for x in ranges])
    )
    options = {"mask_mod": cute.jit(_in_range), "aux_tensors": [first, end]}
    if problem.scattered:
        mask = masks.boolean_mask(inputs)[0, 0].byte()
        options = {"mask_mod": cute.jit(_in_mask), "aux_tensors": [mask]}
    if problem.image or problem.dilation:
        options = {"mask_mod": cute.jit(_on_a_lattice(problem))}
    if problem.page_size:  # it takes no lists of blocks with pages
        return options
    # A block must fit its kernel's tile, which has fewer keys at d 256.
    width, narrow = (80, 64) if problem.dim == 256 and not problem.blocks else (BLOCK, BLOCK)
    options["block_sparse_tensors"] = _lists(*_sorted_blocks(inputs, first, end, width), width)
    if problem.backward:
        partial, full = _sorted_blocks(inputs, first, end, narrow)
        options["block_sparse_tensors_bwd"] = _lists(partial.T, full.T, narrow)
    return options
