"""The NumPy layer for FP8. Its dtypes are those of ml_dtypes."""

import importlib
from typing import Any

import numpy as np

from cattn import _fp8, _native, _numpy
from cattn._fp8 import Quantized, open_checked
from cattn._fp8 import backward as backward
from cattn._library import (
    SEQUENCE_NAMES,
    Cache,
    Modifiers,
    NewTokens,
    Prepared,
    Rules,
    Sequences,
    call_with_clamped,
)
from cattn._numpy import draw_seed as draw_seed

importlib.import_module("ml_dtypes")  # which teaches NumPy their names


def quantize(name: str, x: Any, block: int, rotate: bool) -> Quantized:
    x = _numpy.readable(name, x)
    _fp8.check_input(name, x, rotate)
    data = np.empty(x.shape, "float8_e4m3fn")
    scale = np.empty(_fp8.shape_of_scales(x.shape, block), np.float32)
    _native.quantize(_numpy.LIBRARY, x, data, scale, block, rotate)
    return Quantized(data, scale, block, rotate, x.dtype)


def _complete(name: str, x: Quantized) -> Quantized:
    data = _numpy.expect_array(f"{name}.data", x.data, "q.data")
    if data.dtype.type.__name__ != "float8_e4m3fn":
        raise TypeError(f"{name}.data has dtype {data.dtype}; it must be float8_e4m3fn")
    scale = _numpy.read_scale(f"{name}.scale", 1.0 if x.scale is None else x.scale, "q.data")
    dtype = _numpy.read_dtype(f"{name}.dtype", "bfloat16" if x.dtype is None else x.dtype)
    x = x._replace(scale=scale, dtype=dtype)
    _fp8.check_one(name, x)
    return x


def prepare(
    q: Quantized,
    k: Any,
    v: Any,
    sequences: Sequences | None,
    rules: Rules,
    modifiers: Modifiers | None,
    out_dtype: Any,
) -> Prepared:
    q = _complete("q", q)
    _fp8.check_together(q, k, v)
    k, v = _complete("k", k), _complete("v", v)
    rest = _numpy.prepare_options(q, k, sequences, rules, modifiers, out_dtype)
    return _numpy.LIBRARY, open_checked(q), open_checked(k), open_checked(v), *rest


def forward(q: Quantized, k: Any, v: Any, sequences: Sequences, rules: Rules, *rest: Any) -> Any:
    return forward_any(q, k, v, sequences, rules, None, *rest)


def forward_any(*arguments: Any) -> Any:
    *for_prepare, return_lse, _deterministic = arguments
    return _native.forward(*prepare(*for_prepare), return_lse)


def cache_attention(
    q: Quantized,
    k_cache: Any,
    v_cache: Any,
    sequences: Sequences,
    rules: Rules,
    modifiers: Modifiers | None,
    cache: Cache,
    new: NewTokens | None,
    out_dtype: Any,
    return_lse: bool,
) -> Any:
    _fp8.check_for_cache(q, new)
    q = _complete("q", q)
    k_cache = _numpy.in_place("k_cache", k_cache, "q.data", False)
    v_cache = _numpy.in_place("v_cache", v_cache, "q.data", False)
    sequences, cache, _ = _numpy.prepare_cache("q", q.data, SEQUENCE_NAMES, sequences, cache, None)
    *shared, fp32_out = _numpy.prepare_options(q, q, sequences, rules, modifiers, out_dtype)
    arguments = (open_checked(q), k_cache, v_cache, *shared, cache, None, fp32_out, return_lse)
    return call_with_clamped(_native.cache_forward, _numpy.LIBRARY, *arguments)
