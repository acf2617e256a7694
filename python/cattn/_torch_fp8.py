"""The PyTorch layer for FP8: straight to the extension, or through the operators."""

from typing import Any

import torch
from torch import Tensor

from cattn import _fp8, _native, _torch_cache_ops
from cattn import _torch_fp8_ops as operators
from cattn._fp8 import Quantized
from cattn._fp8 import backward as backward
from cattn._library import (
    SEQUENCE_NAMES,
    Cache,
    Modifiers,
    NewTokens,
    Prepared,
    Rules,
    Sequences,
    wants_fp32,
)
from cattn._torch import draw_seed as _draw_seed
from cattn._torch import named_tensors
from cattn._torch_cache import check_tensors, scale_tensor, to_tensors
from cattn._torch_direct import can_call_without_gradients, expect_tensor, is_plain
from cattn._torch_options import flatten


def _can_call_directly(tensors: dict[str, Tensor]) -> bool:
    return can_call_without_gradients(tensors, "FP8", "16-bit inputs")


def quantize(name: str, x: Any, block: int, rotate: bool) -> Quantized:
    _fp8.check_input(name, expect_tensor(name, x), rotate)
    call = operators.quantize_directly if _can_call_directly({name: x}) else operators.quantize
    data, scale = call(x, block, rotate)
    return Quantized(data, scale, block, rotate, x.dtype)


def _complete(name: str, x: Quantized) -> Quantized:
    data = expect_tensor(f"{name}.data", x.data, "q.data")
    scale = scale_tensor(f"{name}.scale", 1.0 if x.scale is None else x.scale, data)
    x = Quantized(data, scale, x.block, x.rotated, torch.bfloat16 if x.dtype is None else x.dtype)
    _fp8.check_one(name, x)
    return x


def _complete_all(q: Quantized, k: Any, v: Any) -> tuple[Quantized, Quantized, Quantized]:
    q = _complete("q", q)
    _fp8.check_together(q, k, v)
    return q, _complete("k", k), _complete("v", v)


def _tensors_of(name: str, x: Quantized) -> dict[str, Tensor]:
    return {f"{name}.data": x.data, f"{name}.scale": x.scale}


def prepare(q: Quantized, k: Any, v: Any, *rest: Any) -> Prepared:
    return operators.prepare_directly(*_complete_all(q, k, v), *rest)


def forward(q: Quantized, k: Any, v: Any, sequences: Sequences, rules: Rules, *rest: Any) -> Any:
    return forward_any(q, k, v, sequences, rules, None, *rest)


def forward_any(
    q: Quantized,
    k: Any,
    v: Any,
    sequences: Sequences | None,
    rules: Rules,
    modifiers: Modifiers | None,
    out_dtype: Any,
    return_lse: bool,
    _deterministic: bool,
) -> Any:
    q, k, v = _complete_all(q, k, v)
    tensors = {**_tensors_of("q", q), **_tensors_of("k", k), **_tensors_of("v", v)}
    if _can_call_directly({**tensors, **named_tensors(modifiers)}) and is_plain(*(sequences or ())):
        prepared = operators.prepare_directly(q, k, v, sequences, rules, modifiers, out_dtype)
        return _native.forward(*prepared, return_lse)
    if out_dtype is not None:
        wants_fp32(out_dtype, q.dtype, torch.float32)
    qkv = [part for x in (q, k, v) for part in (x.data, x.scale, x.block)]
    options = flatten(sequences, rules, modifiers, False)
    results = operators.attention_fp8(*qkv, q.dtype, out_dtype, *options)
    return results if return_lse else results[0]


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
    sequences, cache, _ = to_tensors(q.data, SEQUENCE_NAMES, sequences, cache, None)
    caches = {
        "k_cache": expect_tensor("k_cache", k_cache, "q.data"),
        "v_cache": expect_tensor("v_cache", v_cache, "q.data"),
    }
    named = {**_tensors_of("q", q), **caches, **named_tensors(modifiers)}
    if check_tensors("q.data", named, SEQUENCE_NAMES, sequences, cache, None):
        return _torch_cache_ops.attend_directly(
            q, k_cache, v_cache, sequences, rules, modifiers, cache, None, out_dtype, return_lse
        )
    if out_dtype is not None:
        wants_fp32(out_dtype, q.dtype, torch.float32)
    m = Modifiers() if modifiers is None else modifiers
    options = _torch_cache_ops.flatten_options(sequences, rules, m, cache)
    results = operators.cache_attention_fp8(
        q.data, q.scale, q.block, q.dtype, k_cache, v_cache, out_dtype, *options
    )
    return results if return_lse else results[0]


def draw_seed(q: Quantized) -> Tensor:
    return _draw_seed(q.data)
