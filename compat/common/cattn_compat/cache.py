"""`flash_attn_with_kvcache`, of which flash-attn's is a part of FlashAttention-3's."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cattn
from cattn_compat.calls import Options, check_axes, without_autocast
from cattn_compat.fp8 import dequantized, for_each_head, is_fp8
from cattn_compat.rotary import find_positions, turn_at


class NewTokens(NamedTuple):
    """The arguments that describe an append, by the originals' names."""

    k: Tensor | None
    v: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_interleaved: bool
    cu_seqlens_k_new: Tensor | None = None
    rotary_seqlens: Tensor | None = None


def find_places(
    table: Tensor | None, cache_batch_idx: Tensor | None, cache_leftpad: Tensor | None
) -> Options:
    """The options that say where a sequence lies in the cache."""
    if table is not None and cache_batch_idx is not None:
        table, cache_batch_idx = table[cache_batch_idx], None
    return {"page_table": table, "cache_rows": cache_batch_idx, "k_starts": cache_leftpad}


def _check_pairs(new: NewTokens, cache_seqlens: int | Tensor | None) -> None:
    for name, value, needed_name, needed in (
        ("k", new.k, "v", new.v),
        ("k", new.k, "cache_seqlens", cache_seqlens),
        ("rotary_cos", new.rotary_cos, "rotary_sin", new.rotary_sin),
        ("rotary_cos", new.rotary_cos, "k and v", new.k),
    ):
        if value is not None and needed is None:
            raise ValueError(f"{name} is given; it needs {needed_name}")


def _latent_cache(k_cache: Tensor, v_cache: Tensor) -> Tensor:
    """Rows that hold a value and then its key, as the queries (qv, q) need."""
    value_dim = v_cache.shape[-1]
    if (
        k_cache.untyped_storage().data_ptr() == v_cache.untyped_storage().data_ptr()
        and k_cache.storage_offset() == v_cache.storage_offset() + value_dim
        and k_cache.shape[:-1] == v_cache.shape[:-1]
        and k_cache.stride() == v_cache.stride()
        and k_cache.stride(-1) == 1
    ):
        shape = (*v_cache.shape[:-1], value_dim + k_cache.shape[-1])
        return v_cache.as_strided(shape, v_cache.stride())
    warnings.warn(
        "with qv, each call copies k_cache and v_cache, unless they are "
        "cache[..., value_dim:] and cache[..., :value_dim] of one tensor",
        stacklevel=2,
    )
    return torch.cat((v_cache, k_cache), -1)


def _must_be_copied(cache: Tensor) -> bool:
    """A GPU reads a cache in pieces of 16 bytes."""
    steps = (cache.shape[-1], *cache.stride()[:-1])
    return cache.is_cuda and any(step * cache.element_size() % 16 for step in steps)


def _padded(x: Tensor) -> Tensor:
    padded = x.new_zeros((*x.shape[:-1], (x.shape[-1] + 15) // 16 * 16))
    padded[..., : x.shape[-1]] = x
    return padded


def _rotary_of(new: NewTokens) -> cattn.Rotary | None:
    cos, sin = new.rotary_cos, new.rotary_sin
    if new.k is None or cos is None or sin is None:
        return None
    if is_fp8(new.k):  # which is appended from fp32
        cos, sin = cos.float(), sin.float()
    return cattn.Rotary(cos, sin, new.rotary_interleaved)


def _step(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Any,
    new: NewTokens,
    places: Options,
    options: Options,
    qv: Tensor | None,
    q_descale: Tensor | None,
) -> Any:
    offsets, q_offsets, k_lengths = new.cu_seqlens_k_new, options.get("q_offsets"), cache_seqlens
    if new.k is not None and new.v is not None:
        k_lengths = cache_seqlens + (new.k.shape[1] if offsets is None else offsets.diff())
        appended: Options = {
            "k": dequantized(new.k, places.get("k_scale"), offsets),
            "v": dequantized(new.v, places.get("v_scale"), offsets),
        }
        first = cache_seqlens if new.rotary_seqlens is None else new.rotary_seqlens
        rotary = appended["rotary"] = _rotary_of(new)
        # cattn's own positions are the same, but would not count the left padding.
        if rotary is not None and (first is not cache_seqlens or places["k_starts"] is not None):
            appended["positions"] = find_positions(new.k, first, offsets)

        # Without a rule that depends on position, all queries stand at the first new key.
        advancing = bool(options["causal"] or options["window"] or options.get("chunk"))
        is_paired = offsets is q_offsets and q.shape[:-2] == new.k.shape[:-2]
        is_paired = is_paired and options.get("q_lengths") is None  # unused queries have keys too
        turn_alike = rotary is None or advancing or (offsets is None and q.shape[1] == 1)
        if is_paired and turn_alike and qv is None and not is_fp8(q) and not is_fp8(new.k):
            options = options | appended  # one call does it all
        else:
            if rotary is not None:
                dtype = torch.bfloat16 if is_fp8(q) else q.dtype  # so it is not quantised twice
                q = dequantized(q, for_each_head(q, q_descale), q_offsets)
                positions = find_positions(q, first, q_offsets, advancing)
                q = turn_at(q, rotary.cos, rotary.sin, positions, rotary.interleaved).to(dtype)
            cattn.append(
                k_cache, v_cache, k_lengths=k_lengths, offsets=offsets, **appended, **places
            )
    if qv is not None:
        q, k_cache = torch.cat((qv, q), -1), _latent_cache(k_cache, v_cache)
        v_cache = k_cache[..., : qv.shape[-1]]
    queries: Any = cattn.Quantized(q, for_each_head(q, q_descale)) if is_fp8(q) else q
    return cattn.cache_attention(
        queries, k_cache, v_cache, k_lengths, _literal=True, **places, **options
    )


def attend_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: int | Tensor | None,
    new: NewTokens,
    places: Options,
    options: Options,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
) -> Any:
    """`places` are for the append too, and `options` for the attention alone."""
    _check_pairs(new, cache_seqlens)
    q_offsets = options.get("q_offsets")
    check_axes("q", q, "cu_seqlens_q", q_offsets)
    if new.k is not None:
        check_axes("k", new.k, "cu_seqlens_k_new", new.cu_seqlens_k_new)
    sequences = q.shape[0] if q_offsets is None else q_offsets.shape[0] - 1
    if places["page_table"] is None and places["cache_rows"] is None and len(k_cache) > sequences:
        k_cache, v_cache = k_cache[:sequences], v_cache[:sequences]
    with torch.no_grad(), without_autocast(q):
        if qv is not None or not (_must_be_copied(k_cache) or _must_be_copied(v_cache)):
            return _step(q, k_cache, v_cache, cache_seqlens, new, places, options, qv, q_descale)

        # As in the original, the step runs on copies whose rows end in zeros.
        if options["scale"] is None:
            options = options | {"scale": q.shape[-1] ** -0.5}
        if new.k is not None and new.v is not None:
            new = new._replace(k=_padded(new.k), v=_padded(new.v))
        copies = _padded(k_cache), _padded(v_cache)
        results = _step(_padded(q), *copies, cache_seqlens, new, places, options, None, q_descale)
        if new.k is not None:
            for cache, copy in zip((k_cache, v_cache), copies, strict=True):
                cache.copy_(copy[..., : cache.shape[-1]])
        if isinstance(results, Tensor):
            return results[..., : v_cache.shape[-1]]
        return results[0][..., : v_cache.shape[-1]], results[1]
