"""Which keys the queries of one layer see, from its mask and its keywords. transformers gives
[batch, heads, tokens, dim], and here `q`, `k` and `v` are [batch, tokens, heads, dim]."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

from cattn.torch.private import assert_async, surely
from cattn.transformers._batching import BATCHING_KEYWORDS, attend_to_requests, check_cached_states
from cattn.transformers._calls import SCORE_KEYWORDS, Options, attend_dense, attend_packed
from cattn.transformers._keywords import check_keywords
from cattn.transformers._mask import CompactMask, make_mask
from cattn.transformers._own_attention import EAGER_ONLY
from cattn.transformers._packed_cache import is_marked, mark, refuse_if
from cattn.transformers._packing import documents_of, offsets_if_they_fit, same_document
from cattn.transformers._tracing import is_tracing

_HONOURED = SCORE_KEYWORDS | {
    "block_indices", "cu_seq_lens_k", "cu_seq_lens_q", "indices", "is_causal", "output_attentions",
    "position_bias", "position_ids", "sliding_window",
}  # fmt: skip
_PACKED_AND_PADDED = (
    "the batch is packed, and also has padding or a static cache; with cu_seq_lens_q it can have "
    "neither, so pack it by position_ids alone"
)
_PACKED_ON_EITHER_SIDE = (
    "cu_seq_lens_q reaches the cross-attention of an encoder-decoder whose sides have equally many "
    "tokens, so it could describe either or both; give each pair a row of its own"
)
_SELECTED_ACROSS_DOCUMENTS = (
    "the batch is packed by cu_seq_lens_q, and this model's indexer selects keys from other "
    "documents than a query's own; give each document a row of its own"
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
    """The layer's own word counts only if the model made no mask. One that is not causal then sees
    every key, as in eager attention, whatever window it names."""
    causal, size = _is_causal(module, given), given.get("sliding_window")
    options: Options = {"causal": causal}
    if causal and size is not None:
        options["window"] = (size - 1, 0)
    if causal and not surely(queries <= 1) and given.get("cu_seq_lens_q") is None:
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


def _is_cross_attention(module: Any, mask: Any, given: Options) -> bool:
    """The sizes cannot tell, since an encoder may have just as many tokens as the decoder."""
    if isinstance(mask, CompactMask):
        if mask.request.is_cross_attention:
            return True
        if mask.rules is not None and mask.rules.causal:
            return False
    return not _is_causal(module, given) and bool(
        getattr(module, "is_cross_attention", False)
        or getattr(module, "is_decoder", False)
        or "Cross" in type(module).__name__
    )


def _offsets_of(module: Any, q: Tensor, k: Tensor, mask: Any, given: Options) -> Options | None:
    """Models pass the offsets of their text to their other towers and cross-attention too. None if
    these are known not to be this layer's."""
    offsets, k_offsets = given["cu_seq_lens_q"], given.get("cu_seq_lens_k")
    config, is_cross = getattr(module, "config", None), _is_cross_attention(module, mask, given)
    if _is_causal(module, given) and not is_cross:
        return {"q_offsets": offsets, "k_offsets": k_offsets}
    if q.shape[1] == k.shape[1] and not is_cross:
        if mask is None or hasattr(config, "patch_size"):
            return offsets_if_they_fit(q, offsets, k, offsets)
        return {"q_offsets": offsets, "k_offsets": k_offsets}
    if q.shape[1] == k.shape[1] and getattr(config, "is_encoder_decoder", False):
        raise ValueError(_PACKED_ON_EITHER_SIDE)
    if k_offsets is None or k_offsets is offsets:
        return None
    # Offsets cannot be combined with such a mask, so it is worth waiting to see whose they are.
    has_mask = isinstance(mask, Tensor) or (mask is not None and mask.real is not None)
    if has_mask and not is_tracing(offsets) and torch.equal(offsets, k_offsets):
        return None
    return offsets_if_they_fit(q, offsets, k, k_offsets, must_differ=True)


def _check_unpadded(mask: CompactMask) -> None:
    _, queries, keys, *_ = mask.request
    has_spare_keys = mask.options.get("k_lengths") is not None and queries != keys
    if has_spare_keys or (mask.real is not None and not is_tracing(mask.real)):
        raise ValueError(_PACKED_AND_PADDED)
    if mask.real is not None:
        assert_async(mask.real.all(), _PACKED_AND_PADDED)


def _attend_documents(q: Tensor, k: Tensor, v: Tensor, mask: CompactMask, given: Options) -> Tensor:
    assert mask.rules is not None and mask.packing is not None
    queries, (offsets, rows) = q.shape[1], mask.packing
    k_own, v_own = k[:, :queries], v[:, :queries]  # without a static cache's spare rows
    out: Tensor = attend_packed(q, k_own, v_own, mask.rules.options() | offsets, given)
    if rows is None:
        return out
    options, rows = dict(mask.options), rows[:, None, None, None]
    if "mask" in options:
        _restrict(options, ~rows)
    return torch.where(rows, out, attend_dense(q, k, v, options, given))


def _refuse_what_cattn_lacks(q: Tensor, mask: Any, given: Options) -> None:
    if given.get("output_attentions"):
        raise NotImplementedError(
            'output_attentions is set, and cattn never stores all weights; use "eager" attention'
        )
    if given.get("block_indices") is None:
        return
    if not (isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[1] == q.shape[2]):
        raise NotImplementedError(
            'this model gives its attention block_indices and no mask that holds them; use "eager"'
        )


def _with_the_layers_documents(module: Any, q: Tensor, keys: int, mask: Any, given: Options) -> Any:
    """The mask, which also keeps apart the documents of any position_ids that it has not seen."""
    position_ids = given.get("position_ids")
    if position_ids is None or given.get("cu_seq_lens_q") is not None:
        return mask
    if mask is None and _is_causal(module, given) and surely(q.shape[1] == keys):
        mask = _causal_mask(q, given.get("sliding_window"))
    if not (isinstance(mask, CompactMask) and mask.awaits_position_ids):
        return mask
    if not surely(q.shape[1] == keys) or _is_cross_attention(module, mask, given):
        return mask
    return mask.with_position_ids(position_ids)


def _has_own_pattern(given: Options) -> bool:
    """Whether the layer brings a tensor over its queries and keys, which no offsets can index."""
    return given.get("position_bias") is not None or given.get("indices") is not None


def _options_of(module: Any, q: Tensor, keys: int, mask: Any, given: Options) -> Options:
    """All but the documents of cu_seq_lens_q."""
    if mask is None:
        options = _without_mask(module, q.shape[1], given)
    elif not isinstance(mask, CompactMask):
        options = {"mask": mask} if mask.dtype == torch.bool else {"bias": mask}
    elif given.get("cu_seq_lens_q") is None or mask.rules is None or _has_own_pattern(given):
        options = mask.dense_options()
    else:
        options = mask.rules.options()
    if _has_own_pattern(given):
        _starts_as_mask(options, keys)
    if (bias := given.get("position_bias")) is not None:
        options["bias"] = bias + options["bias"] if "bias" in options else bias
    if (indices := given.get("indices")) is not None:
        _restrict(options, _selected(indices, q.shape[2], keys))
    return options


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, given: Options) -> Any:
    offsets = None
    if given.get("cu_seq_lens_q") is not None:
        offsets = _offsets_of(module, q, k, mask, given)
        if offsets is None:
            given["cu_seq_lens_q"] = None
    if isinstance(mask, CompactMask):
        _check_sizes(mask, q.shape[1], k.shape[1])
        if offsets is not None:
            _check_unpadded(mask)
            cache = mask.request.cache
            if cache is not None and not is_marked(cache) and q.shape[1] == k.shape[1]:
                mark(cache, documents_of(offsets["q_offsets"], *q.shape[:2]))
        elif mask.packing is not None and not _has_own_pattern(given):
            return _attend_documents(q, k, v, mask, given)
        elif mask.whole is not None and not _has_own_pattern(given):
            dropped = (0, 0, 0, 0, mask.request.kv_offset, 0)  # the window hides these zeros
            k, v, mask = pad(k, dropped), pad(v, dropped), mask.whole
    options = _options_of(module, q, k.shape[1], mask, given)
    if offsets is not None:
        if "mask" not in options and "bias" not in options:
            return attend_packed(q, k, v, options | offsets, given)
        if q.shape[1] != k.shape[1]:
            raise ValueError(
                "the batch is packed by cu_seq_lens_q, and this layer has a mask or a bias over "
                "other keys than its queries; pack it by position_ids alone"
            )
        together = same_document(documents_of(offsets["q_offsets"], *q.shape[:2]))
        if isinstance(mask, Tensor) and getattr(module, "indexer", None) is not None:
            selected = mask if mask.dtype == torch.bool else mask == 0
            refuse_if((selected & ~together).any(), _SELECTED_ACROSS_DOCUMENTS)
        _restrict(options, together)
    return attend_dense(q, k, v, options, given)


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
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    is_batching = "write_index" in given
    check_keywords(module, given, BATCHING_KEYWORDS if is_batching else _HONOURED)
    _refuse_what_cattn_lacks(q, attention_mask, given)
    given.update(dropout=dropout, scale=scaling, invariant=invariant)
    if is_batching:
        check_cached_states(key, value, given)
        return attend_to_requests(module, q, k, v, attention_mask, given), None
    if not surely(q.shape[0] == k.shape[0]):  # as where learned queries meet a batch of keys
        batch = k.shape[0] if surely(q.shape[0] == 1) else q.shape[0]
        q, k, v = [x.expand(batch, -1, -1, -1) for x in (q, k, v)]
    if isinstance(attention_mask, CompactMask):
        attention_mask = attention_mask.as_the_model_left_it()
    elif attention_mask is None and type(getattr(module, "config", None)) in EAGER_ONLY:
        given["is_causal"] = False
    mask = _with_the_layers_documents(module, q, k.shape[1], attention_mask, given)
    return _attend(module, q, k, v, mask, given), None
