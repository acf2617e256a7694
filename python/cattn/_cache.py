"""The calls on a KV cache. Each hands its arguments to the layer for its array library."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, overload

from cattn._attention import Array, Indices
from cattn._fp8 import Quantized, open_caches
from cattn._layers import find_layer, for_torch
from cattn._library import NewTokens, Window, type_name
from cattn._modifiers import gather

Table = Indices | Sequence[Sequence[int]]


class Rotary(NamedTuple):
    """Rotary embedding: a pair of columns (x, y) becomes (x cos - y sin, x sin + y cos)."""

    cos: Any  # [positions, pairs], in float32 or k's dtype
    sin: Any
    interleaved: bool = False  # the pairs are (0, 1), (2, 3), not (0, pairs), (1, pairs + 1)
    column: int = 0  # the first of the 2 * pairs columns that are turned


if TYPE_CHECKING:
    from typing_extensions import Unpack

    class Options(TypedDict, total=False):
        q_offsets: Indices | None
        q_lengths: Indices | None
        q_starts: Indices | None
        page_table: Table | None
        cache_rows: Indices | None
        k_starts: Indices | None
        k: object
        v: object
        slots: Table | None
        rotary: Rotary | None
        positions: Table | None
        k_scale: object
        v_scale: object
        tree_mask: object
        causal: bool
        scale: float | None
        window: Window | None
        chunk: int | None
        softcap: float | None
        alibi: object
        sinks: object
        invariant: bool
        out_dtype: object


def _new_tokens(k: Any, v: Any, slots: Any, rotary: Rotary | None, positions: Any) -> NewTokens:
    if k is None:
        raise TypeError("k is None; v, slots, rotary and positions need new keys")
    if rotary is None:
        if positions is not None:
            raise TypeError("positions is given; it needs rotary")
        return k, v, None, None, slots, None, False, 0
    if not isinstance(rotary, Rotary):
        raise TypeError(f"rotary is a {type_name(rotary)}; it must be a cattn.Rotary")
    cos, sin, interleaved, column = rotary
    if cos is None or sin is None:
        raise TypeError("rotary.cos or rotary.sin is None; both must be arrays")
    return k, v, cos, sin, slots, positions, interleaved, column


@overload
def cache_attention(
    q: Quantized,
    k_cache: Array | Quantized,
    v_cache: Array | Quantized,
    k_lengths: Indices | int | None,
    *,
    return_lse: bool = ...,
    **options: "Unpack[Options]",
) -> Any: ...
@overload
def cache_attention(
    q: Array,
    k_cache: Array | Quantized,
    v_cache: Array | Quantized,
    k_lengths: Indices | int | None,
    *,
    return_lse: Literal[False] = ...,
    **options: "Unpack[Options]",
) -> Array: ...
@overload
def cache_attention(
    q: Array,
    k_cache: Array | Quantized,
    v_cache: Array | Quantized,
    k_lengths: Indices | int | None,
    *,
    return_lse: Literal[True],
    **options: "Unpack[Options]",
) -> tuple[Array, Array]: ...
@overload
def cache_attention(
    q: Array,
    k_cache: Array | Quantized,
    v_cache: Array | Quantized,
    k_lengths: Indices | int | None,
    *,
    return_lse: bool,
    **options: "Unpack[Options]",
) -> Array | tuple[Array, Array]: ...
def cache_attention(
    q: Array | Quantized,
    k_cache: Array | Quantized,
    v_cache: Array | Quantized,
    k_lengths: Indices | int | None,
    *,
    q_offsets: Indices | None = None,
    q_lengths: Indices | None = None,
    q_starts: Indices | None = None,
    page_table: Table | None = None,
    cache_rows: Indices | None = None,
    k_starts: Indices | None = None,
    k: Any = None,
    v: Any = None,
    slots: Table | None = None,
    rotary: Rotary | None = None,
    positions: Table | None = None,
    k_scale: Any = None,
    v_scale: Any = None,
    tree_mask: Any = None,
    causal: bool = True,
    scale: float | None = None,
    window: Window | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    alibi: Any = None,
    sinks: Any = None,
    invariant: bool = False,
    return_lse: bool = False,
    out_dtype: object = None,
) -> Any:
    """`attention` over a KV cache, which is read in place. It has no gradients.

    A sequence's last query stands at its last key. Rows that no query sees may hold anything, and
    a page without a row that some query sees is not looked up. Drafts count as seen, whatever a
    tree mask says. The options that are not listed below are those of `attention`, but `causal` is
    on by default.

    Args:
        q: [batch, queries, heads, dim], or with q_offsets [tokens, heads, dim]. Over an FP8 cache
            it may be `Quantized`.
        k_cache: [batch or pages, tokens, kv_heads, dim], in any strides but the last, which is 1.
            It is in q's dtype or float8_e4m3fn, or on a CPU in 16 bits under a float32 q. As a
            `Quantized` it brings its own scales, which may go by page or by block.
        v_cache: Likewise, with value_dim. For latent attention it is k_cache[..., :value_dim].
        k_lengths: [sequences], or one number for all: how many rows are filled, counting the new
            tokens and any left padding. None means all, and then new tokens need slots.
        q_offsets: [sequences + 1]; packs q, k and v as in `packed_attention`.
        page_table: [sequences, pages]. Row j of sequence s is in page page_table[s, j // size].
        cache_rows: [sequences]; without pages, each sequence's place in the cache's batch.
        k, v: One new token for each query, to `append` first.
        slots, rotary, positions: As in `append`. A copy of q is turned as k is.
        k_scale, v_scale: An element of an FP8 cache stands for itself times this: a float, or
            float32 [kv_heads] or [sequences, kv_heads].
        tree_mask: bool, [n, n] or [sequences, n, n], for speculative drafts. In a sequence of
            m <= n queries, query i sees the j-th of the last m keys only where it is true. That
            goes for a short chunk of a prompt too, so give it a lower-triangular mask.

    Returns:
        out or (out, lse), as from `attention` or `packed_attention`.
    """
    new = modifiers = None
    if not (k is None and v is None and slots is None and rotary is None and positions is None):
        new = _new_tokens(k, v, slots, rotary, positions)
    if not (softcap is None and alibi is None and sinks is None):
        modifiers = gather(None, None, None, softcap, alibi, sinks, 0.0, None)
    sequences = (q_offsets, None, q_lengths, k_lengths, q_starts, k_starts)
    rules = (causal, scale, window, chunk, None, invariant)
    cache = (page_table, cache_rows, k_scale, v_scale, tree_mask, None)
    if type(k_cache) is Quantized or type(v_cache) is Quantized:
        q, k_cache, v_cache, cache = open_caches(q, k_cache, v_cache, cache, new is not None)
    layer = for_torch.layer if type(q).__module__ == "torch" else find_layer(q)
    return layer.cache_attention(
        q, k_cache, v_cache, sequences, rules, modifiers, cache, new, out_dtype, return_lse
    )


def append(
    k_cache: Array | Quantized,
    v_cache: Array | Quantized | None,
    k: Array,
    v: Array | None,
    k_lengths: Indices | int | None = None,
    *,
    offsets: Indices | None = None,
    lengths: Indices | None = None,
    starts: Indices | None = None,
    page_table: Table | None = None,
    cache_rows: Indices | None = None,
    k_starts: Indices | None = None,
    slots: Table | None = None,
    rotary: Rotary | None = None,
    positions: Table | None = None,
    k_scale: Any = None,
    v_scale: Any = None,
) -> None:
    """Writes new tokens into a KV cache in place, and quantises them if it is FP8.

    They become the last of each sequence, so k_lengths counts them already. It may be None only
    with slots. In a `Quantized` cache with a block of 1, the new tokens' scales are found and
    written too. The arguments that are not listed below are those of `cache_attention`.

    Args:
        k, v: [batch, tokens, kv_heads, dim]. With offsets, or with slots of one axis, they are
            [tokens, kv_heads, dim]. In latent attention v is None, and v_cache may be.
        offsets, lengths, starts: Which tokens each sequence has, as q_offsets and the like say.
        slots: One for each token, which then goes to row slot % size of page slot // size, or
            nowhere if its slot is -1.
        rotary: A `Rotary`, which turns k on its way.
        positions: One for each token, for rotary. By default it is its index among its sequence's
            keys, which count from k_starts. So rotary needs positions or k_lengths.
    """
    if v_cache is None and v is not None:
        raise TypeError("v is given; it needs v_cache")
    new = _new_tokens(k, v, slots, rotary, positions)
    sequences = (offsets, None, lengths, k_lengths, starts, k_starts)
    cache = (page_table, cache_rows, k_scale, v_scale, None, None)
    if type(k_cache) is Quantized or type(v_cache) is Quantized:
        _, k_cache, v_cache, cache = open_caches(None, k_cache, v_cache, cache, True)
    layer = for_torch.layer if type(k).__module__ == "torch" else find_layer(k, "k")
    layer.append(k_cache, v_cache, sequences, cache, new)
