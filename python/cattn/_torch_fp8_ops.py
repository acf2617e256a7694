"""The operators `cattn::quantize`, `cattn::attention_fp8` and `cattn::cache_attention_fp8`.

They take a `Quantized` as its data, its scale and its block, and then the dtype that q stands for.
"""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from cattn import _native, _torch_cache_ops
from cattn._fp8 import Quantized, open_checked, shape_of_scales
from cattn._library import Modifiers, Prepared, Rules, Sequences, wants_fp32
from cattn._torch_direct import check_modifiers, convert_sequences
from cattn._torch_library import LIBRARY
from cattn._torch_options import OPTIONS, unflatten
from cattn._torch_schemas import define, library, output_shapes, refuse_stray_meta

_Q, _K, _V = (f"Tensor {x}, Tensor {x}_scale, int? {x}_block" for x in "qkv")
_RESULTS = "(Tensor out, Tensor lse)"
define("quantize(Tensor x, int block, bool rotate) -> (Tensor data, Tensor scale)")
define(
    f"attention_fp8({_Q}, {_K}, {_V}, ScalarType dtype, ScalarType? out_dtype=None, {OPTIONS})"
    f" -> {_RESULTS}"
)
define(f"cache_attention_fp8({_Q}, ScalarType dtype, {_torch_cache_ops.AFTER_Q}) -> {_RESULTS}")
quantize = torch.ops.cattn.quantize.default
attention_fp8 = torch.ops.cattn.attention_fp8.default
cache_attention_fp8 = torch.ops.cattn.cache_attention_fp8.default


def _new_quantized(x: Tensor, block: int, _rotate: bool) -> tuple[Tensor, Tensor]:
    data = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    return data, x.new_empty(shape_of_scales(x.shape, block), dtype=torch.float32)


def quantize_directly(x: Tensor, block: int, rotate: bool) -> tuple[Tensor, Tensor]:
    data, scale = _new_quantized(x, block, rotate)
    _native.quantize(LIBRARY, x, data, scale, block, rotate)
    return data, scale


def prepare_directly(
    q: Any,
    k: Any,
    v: Any,
    sequences: Sequences | None,
    rules: Rules,
    modifiers: Modifiers | None,
    out_dtype: Any,
) -> Prepared:
    if sequences is not None:
        sequences = convert_sequences(sequences, q.data)
    if modifiers is not None:
        check_modifiers(q, k, sequences, modifiers)
    fp32_out = out_dtype is not None and wants_fp32(out_dtype, q.dtype, torch.float32)
    qkv = open_checked(q), open_checked(k), open_checked(v)
    return LIBRARY, *qkv, sequences, rules, modifiers, fp32_out


def _split(arguments: tuple[Any, ...]) -> tuple[list[Quantized], Any, tuple[Any, ...]]:
    """q, k and v, then out_dtype and the options, which the dispatcher may have left out."""
    qkv = [Quantized._make((*arguments[i : i + 3], False, arguments[9])) for i in (0, 3, 6)]
    return qkv, arguments[10] if len(arguments) > 10 else None, arguments[11:]


def _attend(*arguments: Any) -> Any:
    (q, k, v), out_dtype, options = _split(arguments)
    sequences, rules, modifiers, _ = unflatten(*options)
    return _native.forward(*prepare_directly(q, k, v, sequences, rules, modifiers, out_dtype), True)


def _attend_shapes(*arguments: Any) -> Any:
    (q, k, v), out_dtype, options = _split(arguments)
    refuse_stray_meta(*arguments)
    offsets = options[0] if options else None
    return output_shapes(offsets, v.data, out_dtype or q.dtype, q=q.data, k=k.data, v=v.data)


def _attend_to_cache(q: Tensor, scale: Tensor, block: int | None, dtype: Any, *rest: Any) -> Any:
    return _torch_cache_ops.attend(Quantized(q, scale, block, dtype=dtype), *rest)


def _cache_shapes(q: Tensor, scale: Tensor, _block: int | None, dtype: Any, *rest: Any) -> Any:
    k_cache, v_cache, out_dtype, *options = rest
    return _torch_cache_ops.attend_shapes(q, k_cache, v_cache, out_dtype or dtype, *options, scale)


for _name, _real, _fake in (
    ("quantize", quantize_directly, _new_quantized),
    ("attention_fp8", _attend, _attend_shapes),
    ("cache_attention_fp8", _attend_to_cache, _cache_shapes),
):
    for _key in ("CPU", "CUDA"):
        library.impl(_name, _disable_dynamo(_real), _key)  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"cattn::{_name}", _fake, lib=library)
