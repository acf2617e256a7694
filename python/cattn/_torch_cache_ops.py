"""The operators `cattn::append` and `cattn::cache_attention`, and the calls behind them.

Only the first writes, so a compiler need not keep order among the readers of a cache.
"""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd.graph import increment_version

from cattn import _native
from cattn._fp8 import Quantized, open_checked
from cattn._library import (
    APPENDED_NAMES,
    SEQUENCE_NAMES,
    Cache,
    Modifiers,
    NewTokens,
    Rules,
    Sequences,
    call_with_clamped,
    found_scales,
    wants_fp32,
)
from cattn._modifiers import check
from cattn._torch_direct import indices, table
from cattn._torch_library import LIBRARY
from cattn._torch_schemas import (
    define,
    flatten_rules,
    library,
    output_shapes,
    real,
    refuse_stray_meta,
)

_CACHE = "Tensor? page_table, Tensor? cache_rows, Tensor? k_scale, Tensor? v_scale"

# It turns q in place. A compiler leaves out the caller's copy where q has no other use. The scales
# that it finds, one for each token, come in place of k_scale and v_scale, which it only reads.
define(
    "append(Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor(c!)? q, Tensor? offsets, "
    f"Tensor? lengths, Tensor? k_lengths, Tensor? starts, Tensor? k_starts, {_CACHE}, "
    "Tensor k, Tensor? v, Tensor? cos, Tensor? sin, Tensor? slots, Tensor? positions, "
    "bool interleaved, SymInt column, int? cache_scale_block=None, "
    "Tensor(d!)? found_k_scale=None, Tensor(e!)? found_v_scale=None) -> ()"
)
AFTER_Q = (
    "Tensor k_cache, Tensor v_cache, ScalarType? out_dtype, "
    "Tensor? q_offsets, Tensor? q_lengths, Tensor? k_lengths, Tensor? q_starts, Tensor? k_starts, "
    f"{_CACHE}, Tensor? tree_mask, Tensor? sinks, Tensor? alibi, "
    "float? softcap, bool causal, float? scale, SymInt? window_left, SymInt? window_right, "
    "SymInt? chunk, bool invariant, int? cache_scale_block=None"
)
define(f"cache_attention(Tensor q, {AFTER_Q}) -> (Tensor out, Tensor lse)")
append = torch.ops.cattn.append.default
cache_attention = torch.ops.cattn.cache_attention.default


def _convert(
    beside: Tensor, names: tuple[str, ...], sequences: Sequences, cache: Cache, new: Any
) -> tuple[Sequences, Cache, Any]:
    """Brings all the integers to int32 on the device."""

    def tables(**named: Tensor | None) -> list[Tensor | None]:
        return [None if x is None else table(name, x, beside) for name, x in named.items()]

    named = zip(names, sequences, strict=True)
    sequences = tuple(None if x is None else indices(name, x, beside) for name, x in named)
    cache = (*tables(page_table=cache[0], cache_rows=cache[1]), *cache[2:])
    if new is not None:
        new = (*new[:4], *tables(slots=new[4], positions=new[5]), *new[6:])
    return sequences, cache, new


def note_writes(k_cache: Tensor, v_cache: Any, cache: Cache, new: NewTokens) -> None:
    """So that autograd notices if it had saved the old contents."""
    increment_version(k_cache)
    if new[1] is not None:
        increment_version(v_cache)
    for scale in found_scales(cache, new):
        if scale is not None:
            increment_version(scale)


def append_directly(
    q: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    sequences: Sequences,
    cache: Cache,
    new: NewTokens,
) -> None:
    converted = _convert(new[0], APPENDED_NAMES, sequences, cache, new)
    call_with_clamped(_native.append, LIBRARY, q, k_cache, v_cache, *converted)
    note_writes(k_cache, v_cache, cache, new)


def attend_directly(
    q: Tensor | Quantized,
    k_cache: Tensor,
    v_cache: Tensor,
    sequences: Sequences,
    rules: Rules,
    modifiers: Modifiers | None,
    cache: Cache,
    new: NewTokens | None,
    out_dtype: Any,
    return_lse: bool,
) -> Any:
    beside, given = (q.data, open_checked(q)) if isinstance(q, Quantized) else (q, q)
    sequences, cache, new = _convert(beside, SEQUENCE_NAMES, sequences, cache, new)
    if modifiers is not None:
        check(q, q, sequences, modifiers)
    fp32_out = out_dtype is not None and wants_fp32(out_dtype, q.dtype, torch.float32)
    arguments = (k_cache, v_cache, sequences, rules, modifiers, cache, new, fp32_out, return_lse)
    results = call_with_clamped(_native.cache_forward, LIBRARY, given, *arguments)
    if new is not None:
        note_writes(k_cache, v_cache, cache, new)
    return results


def _append(k_cache: Tensor, v_cache: Any, q: Any, offsets: Any, *rest: Any) -> None:
    sequences, new = (offsets, None, *rest[:4]), rest[8:16]
    block, *found = (*rest[16:], None, None, None)[:3]  # the dispatcher leaves out defaults
    scales = [x if y is None else y for x, y in zip(rest[6:8], found, strict=True)]
    cache = (*rest[4:6], *scales, None, block)
    if any(x is not y for x, y in zip(found_scales(cache, new), found, strict=True)):
        raise ValueError(
            "found_k_scale and found_v_scale must be just those scales that go by token"
        )
    append_directly(q, k_cache, v_cache, sequences, cache, new)


def flatten_options(
    sequences: Sequences, rules: Rules, m: Modifiers, cache: Cache
) -> tuple[Any, ...]:
    """The operator's arguments after out_dtype."""
    *bounds, _, invariant = flatten_rules(rules)
    modifiers = (m.sinks, m.alibi, real("softcap", m.softcap))
    return (sequences[0], *sequences[2:], *cache[:5], *modifiers, *bounds, invariant, cache[5])


def attend(
    q: Tensor | Quantized,
    k_cache: Tensor,
    v_cache: Tensor,
    out_dtype: Any,
    q_offsets: Any,
    *rest: Any,
) -> Any:
    block = rest[18] if len(rest) > 18 else None  # the dispatcher leaves out a default
    sequences, cache = (q_offsets, None, *rest[:4]), (*rest[4:9], block)
    sinks, alibi, softcap, causal, scale, left, right, chunk, invariant = rest[9:18]
    rules = (causal, scale, (left, right), chunk, None, invariant)
    modifiers = None
    if not (sinks is None and alibi is None and softcap is None):
        modifiers = Modifiers(sinks=sinks, alibi=alibi, softcap=softcap)
    return attend_directly(
        q, k_cache, v_cache, sequences, rules, modifiers, cache, None, out_dtype, True
    )


def _append_shapes(k_cache: Tensor, v_cache: Tensor | None, *rest: Any) -> None:
    """Inductor (2.11) writes a view such as caches[layer] at offset 0 if its offset is a product of
    dynamic sizes. So those sizes are made static, which a cache's can afford to be."""
    refuse_stray_meta(k_cache, v_cache, *rest)
    for cache in (k_cache, v_cache):
        offset = 0 if cache is None else cache.storage_offset()
        if isinstance(offset, torch.SymInt) and not offset.node.expr.is_Atom:
            for size in offset.node.expr.free_symbols:
                offset.node.shape_env.evaluate_expr(size)


def attend_shapes(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, out_dtype: Any, q_offsets: Any, *rest: Any
) -> Any:
    results = output_shapes(q_offsets, v_cache, out_dtype, q=q)
    refuse_stray_meta(q, k_cache, v_cache, q_offsets, *rest)
    return results


# Without fullgraph, the compiler may break its graph at an operator, and would then trace into it.
for _key in ("CPU", "CUDA"):
    library.impl("append", _disable_dynamo(_append), _key)  # type: ignore[no-untyped-call]
    library.impl("cache_attention", _disable_dynamo(attend), _key)  # type: ignore[no-untyped-call]
torch.library.register_fake(append, _append_shapes, lib=library)
torch.library.register_fake(cache_attention, attend_shapes, lib=library)
