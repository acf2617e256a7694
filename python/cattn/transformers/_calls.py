"""cattn's calls for one layer. `q`, `k` and `v` are [batch, tokens, heads, dim], `options` say
which keys a query sees, and `given` holds the layer's keywords."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cattn import attention, cache_attention, packed_attention

Options = dict[str, Any]

SCORE_KEYWORDS = {"deterministic", "s_aux", "sinks", "softcap"}
_MOST_DECODED_QUERIES = 8
_NOT_FOR_A_CACHE = ("mask", "bias", "dropout", "query_position", "deterministic")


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


attend_dense = functools.partial(_call, _dense)
attend_packed = functools.partial(_call, _packed)
