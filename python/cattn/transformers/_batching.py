"""Continuous batching. The tokens of all requests lie in one row, over a cache of pages.

When every request decodes, transformers gives a table of pages, which are read in place. For any
other step, and for sliding windows, it gathers the keys itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface
from transformers.generation.continuous_batching import continuous_api, initialization

from cattn.transformers._calls import SCORE_KEYWORDS, Options, attend_packed, attend_paged

BATCHING_KEYWORDS = SCORE_KEYWORDS | {
    "block_table", "cached_states", "cu_seq_lens_k", "cu_seq_lens_q", "is_causal", "k_cache",
    "position_ids", "read_index", "sliding_window", "v_cache", "write_index",
    # Bounds, and what is meant for sampling
    "logits_indices", "logits_processor_args", "max_seqlen_k", "max_seqlen_q",
}  # fmt: skip
# In 5.17 an attention named so updates the cache. In later releases the model does.
_PAGED = "paged|"
_ATTENTION_UPDATES = f"{_PAGED}sdpa" in AttentionInterface()


def _window_of(module: Any, given: Options) -> int | None:
    """Not every model tells its attention. This is how the cache decides what to keep."""
    kinds = getattr(module.config, "layer_types", None)
    is_sliding = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    configured = getattr(module.config, "sliding_window", None) if is_sliding else None
    return given.get("sliding_window") or configured


def _noting_states(
    update: Callable[..., Any], is_ours: Callable[[Any], bool]
) -> Callable[..., Any]:
    """For the cache's method of that name, whose `kwargs` go on to the attention."""

    def noting(cache: Any, key_states: Any, value_states: Any, layer_idx: int, kwargs: Any) -> Any:
        states = update(cache, key_states, value_states, layer_idx, kwargs)
        if is_ours(cache.config):
            kwargs["cached_states"] = cache, *states
        return states

    return noting


def check_cached_states(key: Tensor, value: Tensor, given: Options) -> None:
    """Pages are of no use to a model that changes what the cache gives it, such as DiffLlama. That
    shows in its first step, which has a prompt, and from then on it gets gathered keys."""
    cache, cached_key, cached_value = given.get("cached_states") or (None, key, value)
    if cache is None or (key is cached_key and value is cached_value):
        return
    if given.get("block_table") is not None:
        raise NotImplementedError(
            "this model changes its keys or values after it has cached them, so cattn cannot read "
            "their pages; set max_blocks_per_request=0 in the ContinuousBatchingConfig"
        )
    cache.max_blocks_per_request = 0


def attend_to_requests(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, given: Options
) -> Any:
    """`q` is [1, tokens, heads, dim]. `k` and `v` hold the new tokens if there is a table of pages,
    and otherwise each request's keys end to end."""
    if mask is not None or not isinstance(given["cu_seq_lens_k"], Tensor):
        raise NotImplementedError(
            "this model's layers make a mask of their own, or pass over the cache of continuous "
            "batching, so cattn cannot serve it that way; use generate"
        )
    options: Options = {"causal": True, "q_offsets": given["cu_seq_lens_q"]}
    if (size := _window_of(module, given)) is not None:
        options["window"] = (size - 1, 0)
    if given.get("block_table") is None:
        return attend_packed(q, k, v, options | {"k_offsets": given["cu_seq_lens_k"]}, given)
    options.update(k_cache=given["k_cache"], v_cache=given["v_cache"])
    options.update(k_lengths=given["cu_seq_lens_k"].diff(), page_table=given["block_table"])
    return attend_paged(q, k, v, options, given)


def _update_and_attend(
    attend: Callable[..., tuple[Tensor, None]],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    cache: Any,
    **given: Any,
) -> tuple[Tensor, None]:
    """Does to the keywords what a model of a later release has done."""
    layer, value_dim = module.layer_idx, value.shape[3]
    if value_dim != key.shape[3]:  # the cache has one width for both
        value = pad(value, (0, key.shape[3] - value_dim))
    if isinstance(offsets := given["cu_seq_lens_k"], dict):
        is_full = cache.sliding_windows[layer] == 1
        given["cu_seq_lens_k"] = offsets["full_attention" if is_full else "sliding_attention"]
    if given["block_table"] is None:
        gathered = cache.update(key, value, layer, given["read_index"], given["write_index"])
        key, value = [x.transpose(0, 1)[None] for x in gathered]
    else:
        group, place = cache.layer_index_to_group_indices[layer]
        given["block_table"] = given["block_table"][group]
        given["k_cache"] = cache.key_cache[place].unflatten(0, (-1, cache.block_size))
        given["v_cache"] = cache.value_cache[place].unflatten(0, (-1, cache.block_size))
    out, _ = attend(module, query, key, value, attention_mask, **given)
    return out[..., :value_dim], None


def _all_layers_take_tables(config: Any) -> bool:
    """Later releases say so for each kind of layer. 5.17 drops the table itself."""
    kinds = getattr(initialization, "ATTN_TYPE_TO_ALLOCATOR", None)
    return kinds is None or all(
        kinds[x].supports_block_table for x in initialization.group_layers_by_attn_type(config)
    )


def admit_to_batching(attentions: dict[str, Callable[..., Any]]) -> None:
    """transformers refuses a name that it does not know, and keeps tables of pages, CUDA graphs and
    overlapped steps for flash attention. If a function below is gone, cattn gets gathered keys."""
    manager = continuous_api.ContinuousBatchingManager
    switch_others = manager.switch_to_cb_friendly_attn
    is_on_gpu = False  # the model of the manager that is being set up

    def is_ours(config: Any) -> bool:
        return str(config._attn_implementation).removeprefix(_PAGED) in attentions

    def switch(self: Any, model: Any, *arguments: Any, **named: Any) -> None:
        nonlocal is_on_gpu
        name, is_on_gpu = model.config._attn_implementation, model.device.type == "cuda"
        if not is_ours(model.config):
            switch_others(self, model, *arguments, **named)
        elif _ATTENTION_UPDATES and name in attentions:
            model.set_attn_implementation(_PAGED + name)
            self._original_attn_impl = name

    def needs_no_mask(original: Any, config: Any = None, **named: Any) -> bool:
        # That turns on CUDA graphs wherever there is a GPU, even if the model is not on it.
        return (is_on_gpu and not named and is_ours(config)) or bool(original(config, **named))

    def ensure_table(original: Any, config: Any, *arguments: Any, **named: Any) -> None:
        if not (is_ours(config) and _all_layers_take_tables(config)):
            original(config, *arguments, **named)

    def create_processor(self: Any) -> Any:
        """5.17 clears its inputs on one stream, and uploads the first step's on another."""
        processor = create_unordered(self)
        if is_ours(self.model.config) and self.model.device.type == "cuda":
            torch.cuda.synchronize(self.model.device)
        return processor

    manager.switch_to_cb_friendly_attn = switch
    wrappers: dict[str, Callable[..., Any]] = {
        "is_flash_attention_requested": needs_no_mask,
        "ensure_decode_fast_path_is_available": ensure_table,
        "ensure_block_table_is_available": ensure_table,
    }
    for name in wrappers.keys() & vars(initialization).keys():
        setattr(initialization, name, functools.partial(wrappers[name], vars(initialization)[name]))
    if not _ATTENTION_UPDATES:
        cache = continuous_api.PagedAttentionCache
        cache.update = _noting_states(cache.update, is_ours)
    else:
        create_unordered = manager._create_batch_processor
        manager._create_batch_processor = create_processor
        for name, attend in attentions.items():
            AttentionInterface.register(
                _PAGED + name, functools.partial(_update_and_attend, attend)
            )
