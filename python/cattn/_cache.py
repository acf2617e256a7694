"""The calls on a KV cache. Each states a problem, and hands it to its array library's layer."""

from typing import TYPE_CHECKING, Any, Literal, overload

from cattn._fields import Problem
from cattn._options import AppendOptions, CacheOptions, CacheStatistics, Indices, list_options
from cattn._problem import Call
from cattn._records import Array, QuantBlocks, Quantized, Shaped
from cattn.arrays import layer_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

CACHE_ATTENTION = Call("cache_attention", CacheStatistics)
APPEND = Call("append", AppendOptions)

Cache = Shaped | QuantBlocks
_RECORDS = (Quantized, QuantBlocks)


def _state_lengths(problem: Problem, k_lengths: Any) -> None:
    """They may be one number for all."""
    if k_lengths is None:
        return
    kind = type(k_lengths)
    if kind.__module__ == "numpy" and k_lengths.ndim == 0:
        k_lengths, kind = k_lengths.item(), type(k_lengths.item())
    if kind is bool:
        raise TypeError(f"k_lengths is {k_lengths}; it must be an integer, an array or None")
    problem["k_length" if issubclass(kind, int) or kind.__name__ == "SymInt" else "k_lengths"] = (
        k_lengths
    )


def _new_caches(problem: Problem, k_cache: object, v_cache: object) -> tuple[object, ...]:
    """What a layer of immutable arrays has left in the record, in the forms that were given."""
    caches = []
    for side, given in (("k", k_cache), ("v", v_cache)):
        new = problem.get(f"{side}_cache")
        if isinstance(given, Quantized):
            new = given._replace(data=new, scale=problem.get(f"found_{side}_scale", given.scale))
        elif isinstance(given, QuantBlocks):
            new = given._replace(data=new)
        caches.append(new)
    return tuple(caches)


@overload
def cache_attention(
    q: Quantized,
    k_cache: Cache,
    v_cache: Cache | int,
    k_lengths: Indices | int | None,
    *,
    return_lse: bool = ...,
    **options: "Unpack[CacheOptions]",
) -> Any: ...
@overload
def cache_attention(
    q: Array,
    k_cache: Cache,
    v_cache: Cache | int,
    k_lengths: Indices | int | None,
    *,
    return_lse: Literal[False] = ...,
    **options: "Unpack[CacheOptions]",
) -> Array: ...
@overload
def cache_attention(
    q: Array,
    k_cache: Cache,
    v_cache: Cache | int,
    k_lengths: Indices | int | None,
    *,
    return_lse: Literal[True],
    **options: "Unpack[CacheOptions]",
) -> tuple[Array, Array]: ...
@overload
def cache_attention(
    q: Array,
    k_cache: Cache,
    v_cache: Cache | int,
    k_lengths: Indices | int | None,
    *,
    return_lse: bool,
    **options: "Unpack[CacheOptions]",
) -> Array | tuple[Array, Array]: ...
@overload
def cache_attention(
    q: Shaped,
    k_cache: Cache,
    v_cache: Cache | int,
    k_lengths: Indices | int | None,
    *,
    return_lse: bool = ...,
    **options: "Unpack[CacheStatistics]",
) -> Any: ...
def cache_attention(
    q: Shaped,
    k_cache: Cache,
    v_cache: Cache | int,
    k_lengths: Indices | int | None,
    *,
    return_lse: bool = False,
    **options: "Unpack[CacheStatistics]",
) -> Any:
    """`attention` over a KV cache, which is read in place. It has no gradients.

    A sequence's last query stands at its last key. Rows that no query sees may hold anything, and
    a page without a row that some query sees is not looked up. Drafts count as seen, whatever a
    tree mask says.

    Args:
        q: [batch, queries, heads, dim], or with q_offsets [tokens, heads, dim]. Over an FP8 cache
            it may be `Quantized`.
        k_cache: [batch or pages, tokens, kv_heads, dim], in any strides but the last, which is 1.
            It is in q's dtype or float8_e4m3fn, or on a CPU in 16 bits under a float32 q. As a
            `Quantized` it brings its own scales, which may go by page or by block. On a CPU it
            may be `QuantBlocks`, and the two caches need not be alike.
        v_cache: Likewise, with value_dim. For latent attention it is k_cache[..., :value_dim], or
            in JAX, which has no views, the number value_dim.
        k_lengths: [sequences], or one number for all: how many rows are filled, counting the new
            tokens and any left padding. None means all, and then new tokens need slots.
        options: The pages, new tokens to append first, and the rest of `CacheOptions`, which
            describes each. Here `causal` is on by default.

    Returns:
        out or (out, lse), and any statistics, as from `attention` or `packed_attention`. With JAX's
        arrays and new tokens, the new k_cache and v_cache follow.
    """
    problem: Problem = {"q": q, "k_cache": k_cache, "v_cache": v_cache}
    if "causal" not in options:
        problem["causal"] = True
    _state_lengths(problem, k_lengths)
    is_quantized = type(q) is Quantized or type(k_cache) in _RECORDS or type(v_cache) in _RECORDS
    CACHE_ATTENTION.state(problem, options, is_quantized)
    if return_lse:
        problem["return_lse"] = True
    layer = layer_of(problem["q"])
    results = layer.forward(problem)
    if layer.IS_IMMUTABLE and "k" in problem:
        return *(results if return_lse else [results]), *_new_caches(problem, k_cache, v_cache)
    return results


def append(
    k_cache: Cache,
    v_cache: Cache | int | None,
    k: Shaped,
    v: Shaped | None,
    k_lengths: Indices | int | None = None,
    **options: "Unpack[AppendOptions]",
) -> Any:
    """Writes new tokens into a KV cache in place, and quantises them if it is quantised. JAX's
    arrays cannot change, so with those it returns the new (k_cache, v_cache).

    They become the last of each sequence, so k_lengths counts them already. It may be None only
    with slots. In a `Quantized` cache with a block of 1, the new tokens' scales are found and
    written too.

    Args:
        k_cache, v_cache, k_lengths: As in `cache_attention`.
        k, v: [batch, tokens, kv_heads, dim]. With offsets, or with slots of one axis, they are
            [tokens, kv_heads, dim]. In latent attention v is None, and v_cache may be.
        options: Where the tokens go, and the rest of `AppendOptions`, which describes each.
    """
    if v_cache is None and v is not None:
        raise TypeError("v is given; it needs v_cache")
    problem: Problem = {"k": k, "k_cache": k_cache}
    if v_cache is not None:
        problem["v_cache"] = v_cache
    if v is not None:
        problem["v"] = v
    _state_lengths(problem, k_lengths)
    APPEND.state(problem, options, type(k_cache) in _RECORDS or type(v_cache) in _RECORDS)
    layer = layer_of(k, "k")
    layer.append(problem)
    return _new_caches(problem, k_cache, v_cache) if layer.IS_IMMUTABLE else None


list_options(cache_attention, CacheStatistics, causal=True)
list_options(append, AppendOptions)
