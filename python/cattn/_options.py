"""The options of the public calls. Each is off by default, or if it is None.

Query i stands at position p = query_position + i among the keys. Key j is visible if every rule
that is given allows it.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from cattn._records import BlockMask, MaskModSummary, Rotary, Shaped, Summary

Indices = Shaped | Sequence[int]
Table = Indices | Sequence[Sequence[int]]
Window = tuple[int | None, int | None]
ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]
MaskMod = Callable[[Any, Any, Any, Any], Any]


class ScoreOptions(TypedDict, total=False):
    """These hold for any part of the scores by itself, so every call takes them."""

    causal: bool
    """Allow only j <= p."""
    window: Window | None
    """(left, right) allows p - left <= j <= p + right. None is no bound."""
    scale: float | None
    """By default dim ** -0.5."""
    softcap: float | None
    """Above 0: score = softcap * tanh(score / softcap)."""
    sinks: Shaped | None
    """[heads]: one more score for each query, which has no value."""


class PositionOptions(TypedDict, total=False):
    chunk: int | None
    """Allow only j // chunk == p // chunk."""
    alibi: Shaped | None
    """Slopes, [heads] or [batch, heads]: score -= alibi * |p - j|."""


class _Common(ScoreOptions, PositionOptions, total=False):
    mask: Shaped | Summary | None
    """Allow only where it is true. It broadcasts to [batch, heads, queries, keys]."""
    bias: Shaped | Summary | None
    """Like mask, in any float dtype, and added to the scores. -inf hides a key."""
    block_mask: BlockMask | None
    """Allow only the blocks that are true."""
    score_mod: ScoreMod | None
    """score = score_mod(score, batch, head, query, key), after any soft cap. The tensors that it
    captures get gradients."""
    mask_mod: MaskMod | MaskModSummary | None
    """Allow only where mask_mod(batch, head, query, key) is true."""
    q_lengths: Indices | None
    """[batch]: how many queries each sequence uses. The rest is padding."""
    q_starts: Indices | None
    """[batch]: how many of those, at the start, are padding too. Queries count from there."""
    k_starts: Indices | None
    """Likewise for the keys."""
    _literal: bool
    """For the stand-ins of other interfaces: take a call that has two readings as C does."""


class _Pass(_Common, total=False):
    k_lengths: Indices | None
    """Like q_lengths."""
    query_position: int | None
    """By default the last query stands at the last key. 0 is PyTorch's convention."""
    dropout: float
    """The share of the weights to drop. The rest are divided by 1 - dropout."""
    seed: int | tuple[int, int] | Shaped | None
    """An integer, (seed, offset), or those two as an int64 array on q's device. By default it is
    drawn from PyTorch's generator for that device, or from numpy.random."""
    deterministic: bool
    """Make a GPU's backward pass give the same bits each time, as all else does."""


class _Forward(TypedDict, total=False):
    invariant: bool
    """Make a query's bits depend only on its own scores and values. It is slower."""
    out_dtype: object
    """q's dtype or float32."""
    out: Shaped | None
    """An array to overwrite in place of a new output. There is then no gradient."""


class AttentionOptions(_Pass, _Forward, total=False):
    pass


class Statistics(TypedDict, total=False):
    """Each adds a float32 result after out and any lse, in this order. All are detached. The
    weights are those before dropout, and their keys count as k's tokens or a cache's rows do."""

    return_row_max: bool
    """Like lse: each query's largest score, or -inf if it sees no key."""
    return_key_totals: bool
    """[batch, kv_heads, keys]: each key's weights, summed over its queries and their heads."""
    return_weights: Sequence[int] | None
    """[batch, heads, n, keys]: the weights of these n queries, which count as q's tokens do."""


class AttentionStatistics(AttentionOptions, Statistics, total=False):
    pass


class JvpOptions(_Pass, total=False):
    tq: Shaped | None
    """The tangent of q, in its shape and dtype. None counts as 0."""
    tk: Shaped | None
    tv: Shaped | None
    tbias: Shaped | None
    tsinks: Shaped | None
    out_dtype: object
    """q's dtype or float32, for out and its tangent."""


class BackwardOptions(_Pass, total=False):
    dlse: Shaped | None
    """The gradient of lse, in float32."""
    dq: Shaped | None
    """An array to overwrite in place of a new one, such as a view of a packed gradient."""
    dk: Shaped | None
    dv: Shaped | None
    dbias: Shaped | None
    """An array like bias, to overwrite with its gradient."""
    dsinks: Shaped | None
    dcaptured: Sequence[tuple[Shaped, Shaped]] | None
    """Pairs of an array that score_mod captures, and a contiguous float32 array of its shape, to
    overwrite with its gradient."""


class SummaryOptions(TypedDict, total=False):
    """As the calls that take the summary will have them."""

    q_lengths: Indices | None
    k_lengths: Indices | None
    q_starts: Indices | None
    k_starts: Indices | None
    query_position: int | None


class _Places(TypedDict, total=False):
    page_table: Table | None
    """[sequences, pages]. Row j of sequence s is in page page_table[s, j // size]."""
    cache_rows: Indices | None
    """[sequences]; without pages, each sequence's place in the cache's batch."""
    k_scale: Shaped | float | None
    """An FP8 element stands for itself times this: float32 [kv_heads] or [sequences, kv_heads]."""
    v_scale: Shaped | float | None
    slots: Table | None
    """One for each new token, which goes to row slot % size of page slot // size; -1 skips it."""
    rotary: Rotary | None
    """Turns the new keys on their way, and in `cache_attention` a copy of q."""
    positions: Table | None
    """One for each new token, for rotary. By default it is its index among its sequence's keys."""


class CacheOptions(_Common, _Forward, _Places, total=False):
    q_offsets: Indices | None
    """[sequences + 1]; packs q, k and v as in `packed_attention`."""
    k: Shaped | None
    """One new key for each query, to append first."""
    v: Shaped | None
    tree_mask: Shaped | None
    """bool, [n, n] or [sequences, n, n], for speculative drafts. In a sequence of m <= n queries,
    query i sees the j-th of the last m keys only where it is true."""


class CacheStatistics(CacheOptions, Statistics, total=False):
    pass


class AppendOptions(_Places, total=False):
    offsets: Indices | None
    """Which tokens each sequence has, as q_offsets, q_lengths and q_starts say of queries."""
    lengths: Indices | None
    starts: Indices | None
    k_starts: Indices | None


def list_options(
    function: Callable[..., object], options: type, rest: str | None = None, **defaults: object
) -> None:
    """Makes `help` and `inspect.signature` show each option of a TypedDict in place of the
    function's `**options`. `rest` names any other keywords that it takes."""
    signature = inspect.signature(function)
    *parameters, collected = signature.parameters.values()
    for name, annotation in options.__annotations__.items():
        if not name.startswith("_"):
            default = defaults.get(name, annotation() if annotation in (bool, float) else None)
            parameters.append(
                inspect.Parameter(
                    name, collected.KEYWORD_ONLY, default=default, annotation=annotation
                )
            )
    if rest is not None:
        parameters.append(inspect.Parameter(rest, collected.VAR_KEYWORD))
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
