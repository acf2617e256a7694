"""Importing this module lets transformers load a model with `attn_implementation="cattn"`, or with
`"cattn_invariant"` for the invariant mode."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from transformers import AttentionInterface, AttentionMaskInterface

from cattn._attention import attention, packed_attention
from cattn._cache import cache_attention
from cattn._modifiers import spell
from cattn._torch_autocast import autocast_dtype
from cattn._transformers_mask import OTHER_WAYS, CompactMask, make_mask
from cattn._transformers_rules import label_mask_functions

__all__: list[str] = []

_MOST_DECODED_QUERIES = 8
_NOT_FOR_A_CACHE = ("mask", "bias", "dropout", "query_position", "deterministic")
_SPARSE_PATTERNS = ("indices", "block_indices")


def _added(x: Tensor, q: Tensor) -> Tensor:
    return x if x.dtype in (q.dtype, torch.float32) or not x.is_floating_point() else x.float()


def _from_compact(mask: CompactMask, query: Tensor, key: Tensor) -> dict[str, Any]:
    options, sizes = dict(mask.options), (query.shape[2], key.shape[2])
    if sizes == mask.shape[2:]:
        return options
    # Where every query sees the same keys, models do not always tell transformers the true sizes.
    has_positions = options.get("causal") or "window" in options
    has_spans = options.get("k_starts") is not None or options.get("k_lengths") is not None
    if has_positions or (has_spans and sizes[1] != mask.shape[3]):
        raise ValueError(
            f"the attention mask was made for {spell(mask.shape[2:])} queries and keys, and this "
            f"layer has {spell(sizes)}; if the model resizes its mask, {OTHER_WAYS}"
        )
    return options


def _without_mask(module: Any, query: Tensor, given: dict[str, Any]) -> dict[str, Any]:
    """The layer's own word counts only if the model made no mask, as with PyTorch's attention."""
    causal, size = given.get("is_causal"), given.get("sliding_window")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    options: dict[str, Any] = {"causal": bool(causal)}
    if size is not None:
        options["window"] = (size - 1, size - 1)
    if causal and query.shape[2] > 1 and given.get("cu_seq_lens_q") is None:
        options["query_position"] = 0
    return options


def _add_position_bias(options: dict[str, Any], bias: Tensor, keys: int) -> None:
    """cattn would index the bias from the end of the left padding, so that becomes a mask."""
    starts = options.pop("k_starts", None)
    options.pop("q_starts", None)
    if starts is not None:
        options["mask"] = torch.arange(keys, device=starts.device) >= starts[:, None, None, None]
    options["bias"] = bias + options["bias"] if "bias" in options else bias


def _has_aligned_rows(x: Tensor, is_compiling: bool) -> bool:
    """A GPU reads a cache only in place, in pieces of 16 bytes. A compiler shows no addresses."""
    batch, head, token, column = x.stride()
    return (
        column == 1
        and batch % 8 == head % 8 == token % 8 == x.shape[3] % 8 == 0
        and (x.is_contiguous() if is_compiling else x.storage_offset() % 8 == 0)
    )


def _is_decoding(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    """Whether `cache_attention` takes the call. On a GPU only it splits a long row among blocks."""
    if query.shape[2] > _MOST_DECODED_QUERIES or torch.is_grad_enabled():
        return False
    for name in options:
        if name in _NOT_FOR_A_CACHE:
            return False
    dtype, is_compiling = query.dtype, torch.compiler.is_compiling()
    if is_compiling or _is_any_autocast_enabled():
        dtype = autocast_dtype(query) or dtype
    return (
        key.dtype == value.dtype == dtype
        and _has_aligned_rows(key, is_compiling)
        and _has_aligned_rows(value, is_compiling)
    )


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Any, Any], options: dict[str, Any]
) -> Tensor:
    for name in ("mask", "bias", "k_starts", "k_lengths"):
        if options.get(name) is not None:
            raise ValueError(
                "the batch is packed, and also has padding, a custom mask, a position bias or a "
                "static cache; with cu_seq_lens_q or packed position_ids it can have none of those"
            )
    rows = (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
    out: Tensor = packed_attention(*rows, *offsets, **options)
    return out.view(*q.shape[:3], v.shape[3])


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: CompactMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    invariant: bool = False,
    **given: Any,
) -> tuple[Tensor, None]:
    """From [batch, heads, tokens, dim] to [batch, queries, heads, value_dim], and no weights."""
    for name in _SPARSE_PATTERNS:
        if given.get(name) is not None:
            raise NotImplementedError(f"this model gives its attention {name}; cattn takes none")
    if given.get("output_attentions"):
        raise NotImplementedError(
            'output_attentions is set, and cattn never forms the weights; use "eager" attention'
        )

    offsets = None
    if isinstance(attention_mask, CompactMask):
        options, offsets = _from_compact(attention_mask, query, key), attention_mask.offsets
    elif attention_mask is None:
        options = _without_mask(module, query, given)
    elif attention_mask.dtype == torch.bool:
        options = {"mask": attention_mask}
    else:
        options = {"bias": _added(attention_mask, query)}
    if given.get("position_bias") is not None:
        _add_position_bias(options, _added(given["position_bias"], query), key.shape[2])
    if given.get("s_aux") is not None:
        options["sinks"] = _added(given["s_aux"], query)
    if dropout:
        options["dropout"] = dropout
    if given.get("deterministic"):
        options["deterministic"] = True
    options.update(scale=scaling, softcap=given.get("softcap"), invariant=invariant)

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if given.get("cu_seq_lens_q") is not None:
        both = (given["cu_seq_lens_q"], given.get("cu_seq_lens_k"))
        return _attend_packed(q, k, v, both, options), None
    if offsets is not None:
        return _attend_packed(q, k, v, (offsets, offsets), options), None
    if _is_decoding(query, key, value, options):
        return cache_attention(q, k, v, options.pop("k_lengths", None), **options), None
    return attention(q, k, v, **options), None


label_mask_functions()
AttentionInterface.register("cattn", _attend)
AttentionInterface.register("cattn_invariant", functools.partial(_attend, invariant=True))
AttentionMaskInterface.register("cattn", make_mask)
AttentionMaskInterface.register("cattn_invariant", make_mask)
