"""The NumPy layer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cattn import _native
from cattn._library import (
    GIVEN_NAMES,
    GRADIENT_NAMES,
    HOST,
    SEQUENCE_NAMES,
    Given,
    Gradients,
    Library,
    Prepared,
    Rules,
    Sequences,
    to_int32,
    type_name,
    wants_fp32,
)

# NumPy knows the name bfloat16 once ml_dtypes is imported, as it is if q has that dtype.
_DTYPES = ("float32", "bfloat16", "float16")
_LIBRARY = Library({HOST: lambda shape, _strides, dtype: np.empty(shape, dtype)}, _DTYPES)


def _readable(name: str, array: object) -> NDArray[Any]:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{name} is a {type_name(array)}; it must be a NumPy array, like q")
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; it must be a plain one")
    if array.dtype.type.__name__ not in _DTYPES:
        raise TypeError(f"{name} has dtype {array.dtype}; it must be float32, bfloat16 or float16")
    if array.dtype.isnative and array.flags.aligned:
        return array
    return array.astype(array.dtype.newbyteorder("="))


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
    q: Any, k: Any, v: Any, sequences: Sequences | None, rules: Rules, out_dtype: Any
) -> Prepared:
    q, k, v = _readable("q", q), _readable("k", k), _readable("v", v)
    if sequences is not None:
        sequences = tuple(map(_indices, SEQUENCE_NAMES, sequences))
    fp32_out = out_dtype is not None and wants_fp32(_dtype(out_dtype), q.dtype, np.dtype("f4"))
    return _LIBRARY, q, k, v, sequences, rules, fp32_out


def forward(
    q: Any,
    k: Any,
    v: Any,
    sequences: Sequences | None,
    rules: Rules,
    out_dtype: Any,
    return_lse: bool,
    _deterministic: bool,
) -> Any:
    return _native.forward(*prepare(q, k, v, sequences, rules, out_dtype), return_lse)


def backward(
    q: Any,
    k: Any,
    v: Any,
    sequences: Sequences,
    rules: Rules,
    deterministic: bool,
    given: Given,
    into: Gradients,
) -> Gradients:
    shared = prepare(q, k, v, sequences, rules, None)[:-1]
    out, lse, dout = map(_readable, GIVEN_NAMES, given[:3])
    dlse = None if given[3] is None else _readable("dlse", given[3])
    if dout.dtype == out.dtype == np.float32:
        dout = dout.astype(shared[1].dtype, copy=False)
    dq, dk, dv = map(_writable, GRADIENT_NAMES, into)
    return _native.backward(*shared, deterministic, out, lse, dout, dlse, dq, dk, dv)
