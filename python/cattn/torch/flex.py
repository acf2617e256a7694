"""From the arguments of PyTorch's flex_attention to those of cattn's attention.

Here tensors are [batch, heads, tokens, dim].
"""

from typing import Any

import torch
from torch import Tensor

from cattn._attention import attention
from cattn._errors import spell, type_name
from cattn._functions.fields import serves_shape
from cattn._options import ScoreMod
from cattn._records import BlockMask
from cattn.arrays import on_first_use
from cattn.torch.sdpa import laid_out_like

_theirs = on_first_use("torch.nn.attention.flex_attention")


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type_name(x)}; it must be a torch.Tensor")
        if x.is_nested:
            raise NotImplementedError(f"{name} is a nested tensor; use cattn.packed_attention")
        if x.ndim != 4:
            raise ValueError(
                f"{name} has shape {spell(x.shape)}; it must be [batch, heads, tokens, dim]"
            )
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(
            f"query has {query.shape[1]} heads and key has {key.shape[1]}; that needs enable_gqa"
        )


def _listed_blocks(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    """From the list of each row's blocks to bools, [batch, heads, rows, columns]."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    listed = indices.long().clamp(0, columns).where(is_listed, columns)
    blocks = is_listed.new_zeros(*indices.shape[:-1], columns + 1).scatter(-1, listed, True)
    return blocks[(None,) * (4 - blocks.ndim)][:, :, :rows, :columns]


def _options_of_lists(mask: Any, queries: int, keys: int) -> dict[str, Any]:
    """As in PyTorch's kernels, a block is hidden unless it is listed, and mask_mod decides only in
    those that are not listed as full."""
    (height, width), mask_mod = mask.BLOCK_SIZE, mask.mask_mod
    shape = -(-queries // height), -(-keys // width)
    blocks = _listed_blocks(mask.kv_num_blocks, mask.kv_indices, *shape)
    if mask.full_kv_num_blocks is not None:
        full = _listed_blocks(mask.full_kv_num_blocks, mask.full_kv_indices, *shape)
        blocks = blocks | full

        def mask_mod(b: Any, h: Any, q: Any, k: Any) -> Any:  # clamping broadcasts the first axes
            return full[b, h, q // height, k // width] | mask.mask_mod(b, h, q, k)

    if mask.mask_mod is _theirs.module.noop_mask:
        mask_mod = None
    return {"block_mask": BlockMask(blocks, (height, width)), "mask_mod": mask_mod}


def _options_of(mask: Any, q: Tensor, k: Tensor) -> dict[str, Any]:
    if mask is None:
        return {}
    if not isinstance(mask, _theirs.module.BlockMask):
        raise TypeError(
            f"block_mask is a {type_name(mask)}; it must be PyTorch's BlockMask, as "
            "cattn.flex.create_block_mask makes it"
        )
    lengths = q.shape[1], k.shape[1]
    if tuple(mask.seq_lengths) != lengths:
        raise ValueError(
            f"block_mask was made for the lengths {spell(mask.seq_lengths)}; query and key have "
            f"{spell(lengths)}"
        )
    summary = getattr(mask, "summary", None)
    if summary is None or summary.function is not mask.mask_mod:
        return _options_of_lists(mask, *lengths)
    return {"mask_mod": summary if serves_shape(summary, q.shape) else summary._replace(data=None)}


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None,
    block_mask: object,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    return_aux: Any,
) -> Any:
    _check_tensors(query, key, value, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given; use return_aux alone")
    q, k, v = [x.transpose(1, 2) for x in (query, key, value)]
    if k.shape[0] != q.shape[0] and k.shape[0] == 1:
        k, v = [x.expand(q.shape[0], -1, -1, -1) for x in (k, v)]
    wants_lse = return_lse if return_aux is None else return_aux.lse
    wants_max = return_aux is not None and return_aux.max_scores
    results = attention(
        q,
        k,
        v,
        score_mod=score_mod,
        scale=scale,
        return_lse=wants_lse,
        return_row_max=wants_max,
        **_options_of(block_mask, q, k),
    )
    out, *rest = results if wants_lse or wants_max else [results]
    out = laid_out_like(query, out.transpose(1, 2))
    if return_aux is None:
        return (out, rest[0]) if return_lse else out
    lse, row_max = rest[0] if wants_lse else None, rest[-1] if wants_max else None
    return out, _theirs.module.AuxOutput(lse=lse, max_scores=row_max)
