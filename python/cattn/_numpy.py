"""The NumPy layer."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cattn._library import HOST, Library, Rules, Sequences, to_int32, type_name, wants_fp32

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


def _indices(name: str, values: Any) -> NDArray[np.int32] | None:
    if values is None:
        return None
    if isinstance(values, np.ndarray) and values.dtype == np.int32:
        return np.require(values, requirements=["C_CONTIGUOUS", "ALIGNED"])
    if hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray):
        raise TypeError(f"{name} is a {type_name(values)}; it must be a NumPy array or a list")
    return np.array(to_int32(name, values), np.int32)


def call(
    function: Callable[..., Any],
    q: Any,
    k: Any,
    v: Any,
    sequences: Sequences | None,
    rules: Rules,
    out_dtype: Any,
    return_lse: bool,
) -> Any:
    q, k, v = _readable("q", q), _readable("k", k), _readable("v", v)
    if sequences is not None:
        names = ("q_offsets", "k_offsets", "q_lengths", "k_lengths")
        sequences = tuple(map(_indices, names, sequences))
    fp32_out = out_dtype is not None and wants_fp32(np.dtype(out_dtype), q.dtype, np.dtype("f4"))
    return function(_LIBRARY, q, k, v, sequences, rules, fp32_out, return_lse)
