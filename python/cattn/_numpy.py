"""The NumPy layer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cattn import _native
from cattn._library import (
    GIVEN_NAMES,
    HOST,
    SEQUENCE_NAMES,
    TARGET_NAMES,
    Given,
    Gradients,
    Library,
    Modifiers,
    Prepared,
    Rules,
    Sequences,
    Targets,
    convert_arrays,
    to_int32,
    type_name,
    wants_fp32,
)
from cattn._modifiers import NUMBERS, Summary, check, check_gradient

# NumPy knows the name bfloat16 once ml_dtypes is imported, as it is if q has that dtype.
_LIBRARY = Library({HOST: lambda shape, _strides, dtype: np.empty(shape, dtype)}, NUMBERS)


def _expect_array(name: str, array: object) -> NDArray[Any]:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{name} is a {type_name(array)}; it must be a NumPy array, like q")
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; it must be a plain one")
    return array


def _native_order(array: NDArray[Any]) -> NDArray[Any]:
    """Aligned too. A copy stays broadcast where the array is."""
    if array.dtype.isnative and array.flags.aligned:
        return array
    stored = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    return np.broadcast_to(stored.astype(array.dtype.newbyteorder("=")), array.shape)


def _readable(name: str, value: object) -> NDArray[Any]:
    array = _expect_array(name, value)
    if array.dtype.type.__name__ not in NUMBERS:
        raise TypeError(f"{name} has dtype {array.dtype}; it must be float32, bfloat16 or float16")
    return _native_order(array)


def _writable(name: str, array: object) -> object:
    if array is not None and not (
        (readable := _readable(name, array)) is array and readable.flags.writeable
    ):
        raise ValueError(f"{name} must be writable, aligned and in native byte order")
    return array


def _indices(name: str, values: Any) -> NDArray[np.int32] | None:
    if values is None:
        return None
    if isinstance(values, np.ndarray) and values.dtype == np.int32:
        return np.require(values, requirements=["C_CONTIGUOUS", "ALIGNED"])
    if hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray):
        raise TypeError(f"{name} is a {type_name(values)}; it must be a NumPy array or a list")
    return np.array(to_int32(name, values), np.int32)


def _dtype(out_dtype: Any) -> "np.dtype[Any]":
    try:
        dtype: np.dtype[Any] = np.dtype(out_dtype)
    except TypeError:
        raise TypeError(f"out_dtype is {out_dtype!r}; it must be a NumPy dtype") from None
    return dtype


def prepare(
    q: Any,
    k: Any,
    v: Any,
    sequences: Sequences | None,
    rules: Rules,
    modifiers: Modifiers | None,
    out_dtype: Any,
) -> Prepared:
    q, k, v = _readable("q", q), _readable("k", k), _readable("v", v)
    if sequences is not None:
        sequences = tuple(map(_indices, SEQUENCE_NAMES, sequences))
    if modifiers is not None:
        modifiers = convert_arrays(modifiers, lambda name, x: _native_order(_expect_array(name, x)))
        check(q, k, sequences, modifiers)
    fp32_out = out_dtype is not None and wants_fp32(_dtype(out_dtype), q.dtype, np.dtype("f4"))
    return _LIBRARY, q, k, v, sequences, rules, modifiers, fp32_out


def forward(
    q: Any,
    k: Any,
    v: Any,
    sequences: Sequences | None,
    rules: Rules,
    out_dtype: Any,
    return_lse: bool,
    deterministic: bool,
) -> Any:
    return forward_any(q, k, v, sequences, rules, None, out_dtype, return_lse, deterministic)


def forward_any(
    q: Any,
    k: Any,
    v: Any,
    sequences: Sequences | None,
    rules: Rules,
    modifiers: Modifiers | None,
    out_dtype: Any,
    return_lse: bool,
    _deterministic: bool,
) -> Any:
    return _native.forward(*prepare(q, k, v, sequences, rules, modifiers, out_dtype), return_lse)


def backward(
    q: Any,
    k: Any,
    v: Any,
    sequences: Sequences,
    rules: Rules,
    modifiers: Modifiers | None,
    deterministic: bool,
    given: Given,
    into: Targets,
) -> Gradients:
    shared = prepare(q, k, v, sequences, rules, modifiers, None)[:-1]
    out, lse, dout = map(_readable, GIVEN_NAMES, given[:3])
    dlse = None if given[3] is None else _readable("dlse", given[3])
    if dout.dtype == out.dtype == np.float32:
        dout = dout.astype(shared[1].dtype, copy=False)
    dq, dk, dv, dbias, dsinks = map(_writable, TARGET_NAMES, into)
    modifiers = shared[-1] or Modifiers()
    check_gradient("dbias", dbias, modifiers.bias)
    check_gradient("dsinks", dsinks, modifiers.sinks)
    return _native.backward(*shared, deterministic, out, lse, dout, dlse, dq, dk, dv, dbias, dsinks)


def summarize(mask_or_bias: object) -> Summary:
    array = _expect_array("mask_or_bias", mask_or_bias)
    if array.dtype != bool and array.dtype.type.__name__ not in NUMBERS:
        raise TypeError(
            f"mask_or_bias has dtype {array.dtype}; it must be bool, float32, bfloat16 or float16"
        )
    array = _native_order(array)
    data = np.empty(_native.plan_summary(_LIBRARY, array), np.uint8)
    return Summary(array, _native.summarize(_LIBRARY, array, data))


def draw_seed(_q: object) -> object:
    return np.random.randint(2**62, size=2, dtype=np.int64)
