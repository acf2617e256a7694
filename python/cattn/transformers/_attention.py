"""One layer's attention. transformers gives [batch, heads, tokens, dim], and the calls here take
`q`, `k` and `v` as [batch, tokens, heads, dim]."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import pad
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from cattn import attention, cache_attention, packed_attention
from cattn.torch.private import assert_async
from cattn.transformers._keywords import check_keywords
from cattn.transformers._mask import CompactMask, make_mask
from cattn.transformers._packing import documents_of, offsets_if_they_fit, same_document

Options = dict[str, Any]

_HONOURED = {
    "block_indices", "cu_seq_lens_k", "cu_seq_lens_q", "deterministic", "indices", "is_causal",
    "output_attentions", "position_bias", "position_ids", "s_aux", "sinks", "sliding_window",
    "softcap",
}  # fmt: skip
_MOST_DECODED_QUERIES = 8
_NOT_FOR_A_CACHE = ("mask", "bias", "dropout", "query_position", "deterministic")
_PACKED_AND_PADDED = (
    "the batch is packed, and also has padding or a static cache; with cu_seq_lens_q it can have "
    "neither, so pack it by position_ids alone"
)


def _check_sizes(mask: CompactMask, queries: int, keys: int) -> None:
    made_for, options = (mask.request.queries, mask.request.keys), mask.options
    if (queries, keys) == made_for:
        return
    # Where every query sees the same keys, models do not always tell transformers the true sizes.
    has_positions = mask.rules is not None and mask.rules.has_positions
    has_spans = options.get("k_starts") is not None or options.get("k_lengths") is not None
    if has_positions or mask.packing is not None or (has_spans and keys != made_for[1]):
        raise ValueError(
            f"the attention mask was made for {list(made_for)} queries and keys, and this layer "
            f'has {[queries, keys]}; if the model resizes its mask, use "eager" attention'
        )


def _is_causal(module: Any, given: Options) -> bool:
    """A layer that says nothing sees every key, as in eager attention."""
    causal = given.get("is_causal")
    return bool(getattr(module, "is_causal", False) if causal is None else causal)


def _causal_mask(q: Tensor, size: int | None) -> CompactMask:
    """For a causal layer that got position_ids but no mask."""
    function = masking_utils.causal_mask_function
    if size is not None:
        function = masking_utils.sliding_window_causal_mask_function(size)
    return make_mask(q.shape[0], q.shape[1], q.shape[1], mask_function=function, device=q.device)


def _without_mask(module: Any, queries: int, given: Options) -> Options:
    """The layer's own word counts only if the model made no mask."""
    causal, size = _is_causal(module, given), given.get("sliding_window")
    options: Options = {"causal": causal}
    if size is not None:
        options["window"] = (size - 1, size - 1)
    if causal and queries > 1 and given.get("cu_seq_lens_q") is None:
        options["query_position"] = 0
    return options


def _restrict(options: Options, visible: Tensor) -> None:
    options["mask"] = options["mask"] & visible if "mask" in options else visible


def _starts_as_mask(options: Options, keys: int) -> None:
    """cattn would index a mask or a bias from the end of the left padding."""
    starts = options.pop("k_starts", None)
    options.pop("q_starts", None)
    if starts is not None:
        _restrict(options, torch.arange(keys, device=starts.device) >= starts[:, None, None, None])


def _selected(indices: Tensor, heads: int, keys: int) -> Tensor:
    """The mask for [batch, queries, top_k] or [batch, groups, queries, top_k], in which an index
    that is out of range selects nothing."""
    indices = indices[:, None] if indices.ndim == 3 else indices
    indices = indices.long().masked_fill((indices < 0) | (indices >= keys), keys)
    mask = indices.new_zeros((*indices.shape[:3], keys + 1), dtype=torch.bool)
    mask, groups = mask.scatter(3, indices, True)[..., :keys], indices.shape[1]
    return mask if groups in (1, heads) else mask.repeat_interleave(heads // groups, 1)


def _has_aligned_rows(x: Tensor) -> bool:
    """A GPU reads a cache only in place, in pieces of 16 bytes. A compiler shows no addresses."""
    batch, token, head, column = x.stride()
    if column != 1 or not batch % 8 == head % 8 == token % 8 == x.shape[3] % 8 == 0:
        return False
    if torch.compiler.is_compiling():
        return x.transpose(1, 2).is_contiguous()
    return x.storage_offset() % 8 == 0


def _is_decoding(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    """Whether `cache_attention` takes the call. On a GPU only it splits a long row among blocks."""
    # Asking this of a symbolic length would tie an exported program to one side of the bound.
    if torch.is_grad_enabled() or not statically_known_true(q.shape[1] <= _MOST_DECODED_QUERIES):
        return False
    for name in options:
        if name in _NOT_FOR_A_CACHE:
            return False
    device = "cuda" if q.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else q.dtype
    return k.dtype == v.dtype == dtype and _has_aligned_rows(k) and _has_aligned_rows(v)


def _dense(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    if _is_decoding(q, k, v, options):
        return cache_attention(q, k, v, options.pop("k_lengths", None), **options)
    return attention(q, k, v, **options)


def _packed(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    results: Any = packed_attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), **options)
    if not options.get("return_lse"):
        return results.unflatten(0, q.shape[:2])
    out, lse = results
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def _call(
    function: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, options: Options, given: Options
) -> Any:
    """Adds the options that do not depend on which keys a query sees."""
    options.update(scale=given["scale"], softcap=given.get("softcap"), invariant=given["invariant"])
    for name in ("dropout", "deterministic"):
        if given.get(name):
            options[name] = given[name]
    sinks = given.get("sinks") if given.get("s_aux") is None else given["s_aux"]
    if sinks is None or sinks.ndim == 1:
        options["sinks"] = sinks
        return function(q, k, v, options)
    # A sink for each query, [batch, heads, queries, 1], takes its share of the row's softmax.
    out, lse = function(q, k, v, options | {"return_lse": True, "out_dtype": torch.float32})
    return (out * (lse[..., None] - sinks).sigmoid().transpose(1, 2)).to(q.dtype)


def _given_offsets(module: Any, q: Tensor, k: Tensor, mask: Any, given: Options) -> Options:
    """Models pass the offsets of their text to their other towers too."""
    offsets = given["cu_seq_lens_q"]
    is_tower = mask is None or hasattr(getattr(module, "config", None), "patch_size")
    if is_tower and q.shape[1] == k.shape[1] and not _is_causal(module, given):
        return {"q_offsets": offsets_if_they_fit(offsets, *q.shape[:2])}
    return {"q_offsets": offsets, "k_offsets": given.get("cu_seq_lens_k")}


def _check_unpadded(mask: CompactMask) -> None:
    _, queries, keys, *_ = mask.request
    has_spare_keys = mask.options.get("k_lengths") is not None and queries != keys
    if has_spare_keys or (mask.real is not None and not is_tracing(mask.real)):
        raise ValueError(_PACKED_AND_PADDED)
    if mask.real is not None:
        assert_async(mask.real.all(), _PACKED_AND_PADDED)


def attend(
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
    """For transformers' AttentionInterface: [batch, queries, heads, value_dim], and no weights."""
    check_keywords(module, given, _HONOURED)
    if given.get("output_attentions"):
        raise NotImplementedError(
            'output_attentions is set, and cattn never forms the weights; use "eager" attention'
        )
    given.update(dropout=dropout, scale=scaling, invariant=invariant)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] != k.shape[0]:  # as where learned queries meet a batch of keys
        batch = k.shape[0] if q.shape[0] == 1 else q.shape[0]
        q, k, v = [x.expand(batch, -1, -1, -1) for x in (q, k, v)]
    mask, (batch, queries, heads, _), keys = attention_mask, q.shape, k.shape[1]
    if isinstance(mask, CompactMask):
        mask = mask.as_the_model_left_it()
    is_by_head = isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[1] == heads
    if given.get("block_indices") is not None and not is_by_head:
        raise NotImplementedError(
            'this model gives its attention block_indices and no mask that holds them; use "eager"'
        )
    bias, indices = given.get("position_bias"), given.get("indices")
    has_offsets = given.get("cu_seq_lens_q") is not None
    position_ids = None if has_offsets or queries != keys else given.get("position_ids")
    if mask is None and position_ids is not None and _is_causal(module, given):
        mask = _causal_mask(q, given.get("sliding_window"))

    if isinstance(mask, CompactMask):
        _check_sizes(mask, queries, keys)
        if mask.whole is not None and bias is None and indices is None:
            dropped = (0, 0, 0, 0, mask.request.kv_offset, 0)  # the window hides these zeros
            k, v, mask = pad(k, dropped), pad(v, dropped), mask.whole
        if has_offsets:
            _check_unpadded(mask)
        elif position_ids is not None and mask.awaits_position_ids:
            mask = mask.with_position_ids(position_ids)
        if bias is not None or indices is not None or mask.rules is None:
            options = mask.dense_options()
        elif has_offsets:
            options = mask.rules.options()
        elif mask.packing is not None:
            return _attend_documents(q, k, v, mask, given), None
        else:
            options = dict(mask.options)
    elif mask is None:
        options = _without_mask(module, queries, given)
    else:
        options = {"mask": mask} if mask.dtype == torch.bool else {"bias": mask}
    if bias is not None or indices is not None:
        _starts_as_mask(options, keys)
    if bias is not None:
        options["bias"] = bias + options["bias"] if "bias" in options else bias
    if indices is not None:
        _restrict(options, _selected(indices, heads, keys))

    if has_offsets:
        offsets = _given_offsets(module, q, k, mask, given)
        if "mask" not in options and "bias" not in options:
            return _call(_packed, q, k, v, options | offsets, given), None
        if queries != keys:
            raise ValueError(
                "the batch is packed by cu_seq_lens_q, and this layer has a mask or a bias over "
                "other keys than its queries; put the documents in that mask instead"
            )
        _restrict(options, same_document(documents_of(offsets["q_offsets"], batch, queries)))
    return _call(_dense, q, k, v, options, given), None


def _attend_documents(q: Tensor, k: Tensor, v: Tensor, mask: CompactMask, given: Options) -> Tensor:
    assert mask.rules is not None and mask.packing is not None
    queries, (offsets, rows) = q.shape[1], mask.packing
    k_own, v_own = k[:, :queries], v[:, :queries]  # without a static cache's spare rows
    out: Tensor = _call(_packed, q, k_own, v_own, mask.rules.options() | offsets, given)
    if rows is None:
        return out
    options, rows = dict(mask.options), rows[:, None, None, None]
    if "mask" in options:
        _restrict(options, ~rows)
    return torch.where(rows, out, _call(_dense, q, k, v, options, given))
