"""From the shapes that PyTorch's attention takes to the four axes of cattn's.

Here tensors are [*batch, heads, tokens, dim], and masks [*batch, heads, queries, keys].
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from cattn import _native
from cattn._attention import attention
from cattn._errors import check_modifier, spell, type_name
from cattn._fields import Problem
from cattn._problem import is_causal_bias
from cattn._records import Summary
from cattn.torch import autograd, direct
from cattn.torch.autocast import autocast
from cattn.torch.private import escapes_a_guard, is_watched, surely
from cattn.torch.tensors import merges, unexpanded

if TYPE_CHECKING:
    from torch.nn.attention.bias import CausalBias

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank else x[(None,) * (rank - x.ndim)]


def _is_one(size: int) -> bool:
    """A size that depends on data does not broadcast, even where it turns out to be 1."""
    return surely(size == 1)


def _common_shape(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> list[int] | None:
    """[*batch, heads] for tensors of one rank, or None if they do not fit each other."""
    if surely(q.shape[-1] != k.shape[-1]) or surely(k.shape[-2] != v.shape[-2]):
        return None
    shape = []
    for axis, given in enumerate(zip(q.shape[:-2], k.shape[:-2], v.shape[:-2], strict=True)):
        first, *others = [size for size in given if not _is_one(size)] or [1]
        is_grouped = enable_gqa and axis == q.ndim - 3 and not _is_one(given[0])
        for size in others:
            if surely(size != first) and not (is_grouped and size > 0 and first % size == 0):
                return None
        shape.append(first)
    return shape


def _spread(x: Tensor, batch: list[int], heads: int) -> Tensor:
    if not _is_one(x.shape[-3]) and surely(x.shape[-3] != heads):
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    shape = (*batch, heads, *x.shape[-2:])
    is_spread = all(surely(size == wanted) for size, wanted in zip(x.shape, shape, strict=True))
    return x if is_spread else x.expand(shape)


def _check_mask(mask: Tensor, scores: tuple[int, ...], q: Tensor) -> None:
    """The library judges the sizes that depend on data, when the call runs."""
    is_right = mask.dtype == torch.bool or mask.is_floating_point()
    is_right = is_right and mask.device == q.device and mask.ndim <= len(scores)
    for size, wanted in zip(reversed(mask.shape), reversed(scores), strict=False):
        is_right = is_right and not (surely(size != 1) and surely(size != wanted))
    if not is_right:
        check_modifier("attn_mask", mask, scores, "..., queries, keys", q)


def _fold(attend: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Brings many batch axes down to one. It may copy q, k and v, but never the mask.

    An axis along which the mask varies cannot merge with one along which it is broadcast. So the
    batch axes that are like the heads in this merge with the heads, and the others with each other.
    """
    if q.ndim == 4:
        return attend(q, k, v, mask)
    head, mask = q.ndim - 3, None if mask is None else _with_rank(mask, q.ndim)
    varying = [] if mask is None else [a for a in range(head + 1) if not _is_one(mask.shape[a])]
    wide = [axis for axis in range(head) if not _is_one(q.shape[axis])]
    inner = [axis for axis in wide if (axis in varying) == (head in varying)]
    outer = [axis for axis in range(head) if axis not in inner]
    if len(inner) == len(wide):
        outer, inner = list(range(head)), []
    if mask is not None and not (merges(mask, outer) and merges(mask, [*inner, head])):
        slices = zip(*[x.unbind(varying[0]) for x in (q, k, v, mask)], strict=True)
        return torch.stack([_fold(attend, *tensors) for tensors in slices], varying[0])

    order = [*outer, *inner, head, head + 1, head + 2]

    def merge(x: Tensor) -> Tensor:
        return x.permute(order).flatten(len(outer), head).flatten(0, len(outer) - 1)

    out = attend(merge(q), merge(k), merge(v), None if mask is None else merge(mask))
    out = out.reshape([*[q.shape[axis] for axis in order[:-1]], v.shape[-1]])
    return out.permute([order.index(axis) for axis in range(q.ndim)])


def laid_out_like(query: Tensor, out: Tensor) -> Tensor:
    """Callers `view` PyTorch's result, so they rely on its layout. Its fused kernels, which take
    four axes with contiguous rows, keep the order of the query's axes. The rest is contiguous."""
    if query.ndim != 4 or out.ndim != 4 or surely(query.stride(3) != 1):
        return out.contiguous()
    for axis in range(3):
        if _is_one(query.shape[axis]) and not _is_one(out.shape[axis]):
            return out.contiguous()
    strides, order = query.stride(), [0, 1, 2]
    for place in (0, 1, 0):  # a bubble sort, since a compiler cannot trace `sorted` over strides
        outer, inner = order[place], order[place + 1]
        if surely(strides[outer] > 0) and surely(strides[outer] < strides[inner]):
            order[place], order[place + 1] = inner, outer
    if order == [0, 2, 1]:  # cattn's own order
        return out
    return out.permute(*order, 3).contiguous().permute(*[order.index(a) for a in range(3)], 3)


def _check_tensors(query: object, key: object, value: object, mask: object) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type_name(x)}; it must be a torch.Tensor")
        if x.is_nested:
            raise NotImplementedError(f"{name} is a nested tensor; use cattn.packed_attention")
        if x.ndim < 2:
            raise ValueError(f"{name} has shape {spell(x.shape)}; it must be [..., tokens, dim]")
    if mask is not None and not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask is a {type_name(mask)}; it must be a torch.Tensor or None")


def _position_of_causal_bias(bias: "CausalBias", queries: int, keys: int, is_causal: bool) -> int:
    if is_causal:
        raise ValueError("attn_mask is a CausalBias; is_causal must then be False")
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"attn_mask is a CausalBias of shape {spell((bias.seq_len_q, bias.seq_len_kv))}; "
            f"it must be {spell((queries, keys))}, which is [queries, keys]"
        )
    return keys - queries if bias.variant.name == "LOWER_RIGHT" else 0


def _attend_if_plain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: object,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor | None:
    """An eager call on four axes that need no broadcasting. Four transposes and their gradients
    would take longer than a small call, so the extension reads this layout itself."""
    if escapes_a_guard():
        return None
    problem: Problem = {"q": q, "k": k, "v": v, "sdpa_gqa": bool(enable_gqa)}
    if is_causal:
        problem["causal"], problem["query_position"] = is_causal, 0
    if scale is not None:
        problem["scale"] = scale
    if mask is not None:
        problem["mask" if getattr(mask, "dtype", None) is torch.bool else "bias"] = mask
    try:
        out = _native.forward_if_plain(direct.LIBRARY, problem)
        if out is direct.NEEDS_AUTOGRAD:
            out = autograd.record(problem)
    except ValueError:
        return None  # the long way broadcasts, or names the fault as PyTorch's arguments have it
    return out if type(out) is Tensor else None


def _attend_on_other_axes(
    q: Tensor, k: Tensor, v: Tensor, mask: object, *rest: Any
) -> Tensor | None:
    """Likewise on any other number, if the batch axes are alike and the mask has none."""
    rank, batch = q.ndim, q.shape[:-3]
    if rank == 4 or not rank == k.ndim == v.ndim or not batch == k.shape[:-3] == v.shape[:-3]:
        return None
    inner = min(rank, 3)
    if getattr(mask, "ndim", 0) > inner:
        return None
    added = (None,) * (4 - rank)
    q, k, v = [x[added] if added else x.flatten(0, -4) for x in (q, k, v)]
    out = _attend_if_plain(q, k, v, mask, *rest)
    return None if out is None else out.contiguous().view(batch + out.shape[-inner:])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | Summary | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if not dropout_p:
        out = _attend_if_plain(query, key, value, attn_mask, is_causal, scale, enable_gqa)
        if out is not None:
            return out
    summary = attn_mask if isinstance(attn_mask, Summary) else None
    mask = attn_mask.tensor if isinstance(attn_mask, Summary) else attn_mask
    _check_tensors(query, key, value, mask)
    if not dropout_p and summary is None and not is_watched():
        out = _attend_on_other_axes(query, key, value, mask, is_causal, scale, enable_gqa)
        if out is not None:
            return out
    if isinstance(scale, Tensor) and scale.ndim == 0 and not scale.requires_grad:
        scale = scale.item()  # as PyTorch does
    position = 0
    if is_causal_bias(mask):
        position = _position_of_causal_bias(mask, query.shape[-2], key.shape[-2], is_causal)
        mask, summary, is_causal = None, None, True
    rank = max(query.ndim, key.ndim, value.ndim)
    cast = {"q": query, "k": key, "v": value}
    autocast(cast)  # before they are spread, which a cast would copy

    q, k, v = [_with_rank(x, max(rank, 4)) for x in cast.values()]
    shape = _common_shape(q, k, v, enable_gqa)
    if shape is None:
        raise ValueError(
            f"query, key and value have shapes {spell(query.shape)}, {spell(key.shape)} and "
            f"{spell(value.shape)}; they must be [..., queries, dim], [..., keys, dim] and "
            "[..., keys, value_dim], whose other axes broadcast. With enable_gqa, the heads of "
            "key and value need only divide those of query"
        )
    *batch, heads = shape
    kv_heads = v.shape[-3] if _is_one(k.shape[-3]) else k.shape[-3]
    if surely(heads == 0) or (not _is_one(v.shape[-3]) and surely(v.shape[-3] != kv_heads)):
        kv_heads = heads
    q, k, v = _spread(q, batch, heads), _spread(k, batch, kv_heads), _spread(v, batch, kv_heads)

    if mask is not None:
        _check_mask(mask, (*shape, q.shape[-2], k.shape[-2])[-rank:], q)
        if rank > 4 and mask.ndim > 3:  # the library will see another view than was summarized
            mask, summary = unexpanded(mask), None

    def attend_folded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        is_boolean = mask is not None and mask.dtype == torch.bool
        given = mask if summary is None else summary
        if rank != 4 and not dropout_p and surely(position == 0):
            out = _attend_if_plain(q, k, v, given, is_causal, scale, True)
            if out is not None:
                return out
        out = attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            mask=given if is_boolean else None,
            bias=None if is_boolean else given,
            dropout=dropout_p,
            causal=is_causal,
            query_position=position,
            scale=scale,
        )
        return out.transpose(1, 2)

    out = _fold(attend_folded, q, k, v, mask)
    return laid_out_like(query, out if rank >= 4 else out.squeeze(tuple(range(4 - rank))))
