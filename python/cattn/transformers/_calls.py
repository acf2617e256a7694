"""cattn's calls for one layer. `q`, `k` and `v` are [batch, tokens, heads, dim], `options` say
which keys a query sees, and `given` holds the layer's keywords."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cattn import append, attention, cache_attention, packed_attention

Options = dict[str, Any]

SCORE_KEYWORDS = {"deterministic", "s_aux", "sinks", "softcap"}


def _dense(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    return attention(q, k, v, **options)


def _in_rows(results: Any, q: Tensor) -> Any:
    if not isinstance(results, tuple):
        return results.unflatten(0, q.shape[:2])
    out, lse = results
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def _packed(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    tokens = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    return _in_rows(packed_attention(*tokens, **options), q)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # a graph might copy the whole cache
def _paged(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    """Appends `k` and `v` to the cache among the options. Its two halves may be shifted views of
    one tensor, which one call would refuse to write."""
    places: Options = {"offsets": options["q_offsets"], "page_table": options["page_table"]}
    append(options["k_cache"], None, k[0], None, options["k_lengths"], **places)
    append(options["v_cache"], None, v[0], None, options["k_lengths"], **places)
    return _in_rows(cache_attention(q[0], **options), q)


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


attend_dense = functools.partial(_call, _dense)
attend_packed = functools.partial(_call, _packed)
attend_paged = functools.partial(_call, _paged)
