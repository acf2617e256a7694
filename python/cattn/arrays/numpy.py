"""The NumPy layer. Its bfloat16 and its FP8 are those of ml_dtypes."""

import importlib
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cattn import _native
from cattn._errors import NUMBERS, label, type_name
from cattn._fields import (
    ADDENDS,
    ARRAYS,
    INDICES,
    KINDS,
    LEARNED_ADDENDS,
    MASK_CAPTURED,
    SCALES,
    VECTORS,
    Problem,
    count_sequences,
    leader_of,
    written,
)
from cattn._fp8 import shape_of_scales
from cattn._functions import tracing
from cattn._functions.closures import with_indexable_arrays
from cattn._records import Summary
from cattn.arrays import (
    HOST,
    LARGEST_INDEX,
    Library,
    check_captured_integers,
    check_length,
    check_scale,
    to_integers,
)

Array = NDArray[np.generic]

# NumPy knows the name bfloat16 once ml_dtypes is imported, as it is if q has that dtype.
LIBRARY = Library[Array]({HOST: lambda shape, _strides, dtype: np.empty(shape, dtype)}, NUMBERS)
FLOAT32, BFLOAT16, _ = NUMBERS
IS_IMMUTABLE = False


def expect_array(name: str, value: object, like: str) -> Array:
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{name} is a {type_name(value)}; it must be a NumPy array, like {like}")
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; it must be a plain one")
    return value


def _copy(array: Array, convert: Callable[[Array], Array]) -> Array:
    """It is read-only, and stays broadcast where the array is."""
    stored = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    return np.broadcast_to(convert(stored), array.shape)


def _is_lent_as_it_is(array: Array) -> bool:
    return array.dtype.isnative and array.flags.aligned


def _readable(name: str, array: Array) -> Array:
    # The array interface shows both dtypes of ml_dtypes only as opaque bytes.
    if array.dtype.kind == "V" and array.dtype.type.__name__ not in ("bfloat16", "float8_e4m3fn"):
        raise TypeError(f"{name} has dtype {array.dtype}; it must be float32, bfloat16 or float16")
    if _is_lent_as_it_is(array):
        return array
    return _copy(array, lambda x: x.astype(x.dtype.newbyteorder("=")))


def _is_other_float(array: Array) -> bool:
    name = array.dtype.type.__name__
    return name not in NUMBERS and (array.dtype.kind == "f" or name.startswith("float"))


def _to_float32(array: Array) -> Array:
    """A finite number stays finite, since only -inf hides a key."""
    wide = array if array.itemsize > 4 else array.astype(np.float32)
    largest = float(np.finfo(np.float32).max)
    return np.where(np.isinf(wide), wide, wide.clip(-largest, largest)).astype(np.float32)


def _to_int32(name: str, array: Array) -> Array:
    if array.size:
        check_captured_integers(name, array.min().item(), array.max().item())
    return array.astype(np.int32)


def _indices(name: str, values: object, is_vector: bool, like: str) -> Array:
    if not isinstance(values, np.ndarray) and hasattr(values, "__dlpack__"):
        raise TypeError(f"{name} is a {type_name(values)}; it must be a NumPy array or a list")
    if is_vector and not (isinstance(values, np.ndarray) and values.dtype.kind == "i"):
        return np.array(to_integers(name, values), np.int64)
    if isinstance(values, (list, tuple, range)):
        try:
            values = np.array(values)
        except ValueError:
            raise TypeError(f"{name} must be an array, or lists of one length") from None
    array = expect_array(name, values, like)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {array.dtype}; it must be int32 or int64")
    if array.dtype.kind == "u" and array.itemsize == 8:
        array = array.clip(None, np.uint64(LARGEST_INDEX))
    dtype = np.int32 if array.dtype == np.int32 else np.int64
    return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"])


def lend(name: str, value: object, problem: Problem, is_written: bool) -> Array:
    known, like = label(name, problem), leader_of(problem)
    if name in INDICES:
        return _indices(known, value, name in VECTORS, like)
    if name in SCALES and not isinstance(value, np.ndarray):
        check_scale(known, value.item() if isinstance(value, np.generic) else value)
        return np.array(value, np.float32)
    array = expect_array(known, value, like)
    if KINDS[name] == "cache":  # it is never copied
        if not _is_lent_as_it_is(array):
            raise ValueError(f"{name} must be aligned and in native byte order")
        if is_written and not array.flags.writeable:
            raise ValueError(f"{name} is read-only; an append needs it writable")
    elif is_written and not (array.flags.writeable and _is_lent_as_it_is(array)):
        raise ValueError(f"{known} must be writable, aligned and in native byte order")
    is_captured = KINDS[name] == "captured" and not is_written
    if (is_captured or name in ADDENDS) and _is_other_float(array):
        return _copy(array, _to_float32)
    if is_captured and array.dtype.kind in "iu" and array.dtype.name not in ("uint8", "int32"):
        return _copy(array, lambda x: _to_int32(known, x))
    return _readable(known, array)


def _dtype_name(name: str, value: DTypeLike) -> str:
    try:
        return str(np.dtype(value).name)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; it must be a NumPy dtype") from None


def _lendable(given: Problem) -> Problem:
    problem, targets = dict(given), written(given)
    for name, value in given.items():
        if name in ARRAYS:
            problem[name] = lend(name, value, given, name in targets)
        elif KINDS[name] == "dtype":
            problem[name] = _dtype_name(name, value)
    if "k_length" in problem:
        check_length(problem["k_length"])
        problem["k_lengths"] = np.full(count_sequences(problem), problem.pop("k_length"), np.int32)
    return problem


def forward(problem: Problem) -> Array | tuple[Array, Array]:
    return _native.forward(LIBRARY, _lendable(problem))


def backward(given: Problem) -> tuple[Array, Array, Array]:
    problem = _lendable(given)
    if problem["dout"].dtype == problem["out"].dtype == np.float32:
        problem["dout"] = problem["dout"].astype(problem["q"].dtype, copy=False)
    converted = [f"d{x}" for x in LEARNED_ADDENDS if f"d{x}" in given and _is_other_float(given[x])]
    for name in converted:
        problem[name] = np.empty(given[name].shape, np.float32)
    gradients = _native.backward(LIBRARY, problem)
    for name in converted:
        given[name][...] = problem[name]
    return gradients


def append(problem: Problem) -> None:
    _native.append(LIBRARY, _lendable(problem))


def plan(problem: Problem, backward: bool) -> tuple[str, int, int, int]:
    return (_native.plan_backward if backward else _native.plan_forward)(
        LIBRARY, _lendable(problem)
    )


def merge(outs: list[Array], lses: list[Array], results: Problem) -> tuple[Array, Array]:
    parts, sums = [
        [_readable(f"{name}[{i}]", x) for i, x in enumerate(arrays)]
        for name, arrays in (("outs", outs), ("lses", lses))
    ]
    if "out" not in results:
        return _native.merge(LIBRARY, _lendable(results), parts, sums)
    for name, x in results.items():
        lend(name, x, results, True)
    _native.merge(LIBRARY, results, parts, sums)
    return results["out"], results["lse"]


def quantize(name: str, x: Array, block: int, rotate: bool) -> tuple[Array, Array]:
    data = np.empty(x.shape, importlib.import_module("ml_dtypes").float8_e4m3fn)
    scale = np.empty(shape_of_scales(x.shape, block), np.float32)
    fields = {"q": _readable(name, x), "out": data, "q_scale": scale, "q_block": block}
    _native.quantize(LIBRARY, fields, rotate)
    return data, scale


def summarize(mask_or_bias: object) -> Summary:
    array = expect_array("mask_or_bias", mask_or_bias, "q")
    if array.dtype != bool:
        return Summary(array, None)
    snapshot = _copy(array, np.copy)
    data = np.empty(_native.plan_summary(LIBRARY, snapshot, {}), np.uint8)
    _native.summarize(LIBRARY, snapshot, {"mask_summary": data})
    return Summary(array, data, snapshot)


def trace(name: str, function: tracing.Function, _q: object) -> tracing.Trace:
    dtypes = np.dtype(bool), np.dtype(np.int32), np.dtype(np.float32)
    words, views = tracing.trace(name, with_indexable_arrays(function), dtypes, "cpu")
    return tracing.Trace(words, [getattr(x, "__dict__", {}).get("source", x) for x in views])


def summarize_mask_mod(problem: Problem) -> Array:
    for name in problem.keys() & MASK_CAPTURED:
        problem[name] = _copy(lend(name, problem[name], problem, False), np.copy)
    lent = _lendable(problem)
    data = np.empty(_native.plan_mask_mod_summary(LIBRARY, lent), np.uint8)
    _native.summarize_mask_mod(LIBRARY, lent | {"mask_mod_summary": data})
    return data


def draw_seed(_q: object) -> object:
    return np.random.randint(2**62, size=2, dtype=np.int64)
