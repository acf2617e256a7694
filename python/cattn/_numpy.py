"""The NumPy layer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cattn import _native
from cattn._library import (
    APPENDED_NAMES,
    GIVEN_NAMES,
    HOST,
    SEQUENCE_NAMES,
    TARGET_NAMES,
    Cache,
    Given,
    Gradients,
    Library,
    Modifiers,
    NewTokens,
    Prepared,
    Rules,
    Sequences,
    Targets,
    call_with_clamped,
    check_length,
    check_scale,
    convert_arrays,
    count_sequences,
    found_scales,
    to_int32,
    type_name,
    wants_fp32,
)
from cattn._modifiers import NUMBERS, Summary, check, check_gradient

# NumPy knows the name bfloat16 once ml_dtypes is imported, as it is if q has that dtype.
LIBRARY = Library({HOST: lambda shape, _strides, dtype: np.empty(shape, dtype)}, NUMBERS)

FP32 = np.float32


def expect_array(name: str, array: object, like: str = "q") -> NDArray[Any]:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{name} is a {type_name(array)}; it must be a NumPy array, like {like}")
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; it must be a plain one")
    return array


def _native_order(array: NDArray[Any]) -> NDArray[Any]:
    """Aligned too. A copy stays broadcast where the array is."""
    if array.dtype.isnative and array.flags.aligned:
        return array
    stored = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    return np.broadcast_to(stored.astype(array.dtype.newbyteorder("=")), array.shape)


def readable(name: str, value: object, like: str = "q") -> NDArray[Any]:
    array = expect_array(name, value, like)
    if array.dtype.type.__name__ not in NUMBERS:
        hint = " (FP8 goes in a cattn.Quantized)" * (array.dtype.name == "float8_e4m3fn")
        raise TypeError(
            f"{name} has dtype {array.dtype}; it must be float32, bfloat16 or float16{hint}"
        )
    return _native_order(array)


def _writable(name: str, array: object) -> object:
    if array is not None and not (
        (same := readable(name, array)) is array and same.flags.writeable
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


def read_dtype(name: str, value: Any) -> "np.dtype[Any]":
    try:
        dtype: np.dtype[Any] = np.dtype(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; it must be a NumPy dtype") from None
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
    q, k, v = readable("q", q), readable("k", k), readable("v", v)
    return LIBRARY, q, k, v, *prepare_options(q, k, sequences, rules, modifiers, out_dtype)


def prepare_options(
    q: Any,
    k: Any,
    sequences: Sequences | None,
    rules: Rules,
    modifiers: Modifiers | None,
    out_dtype: Any,
) -> tuple[Sequences | None, Rules, Modifiers | None, bool]:
    if sequences is not None:
        sequences = tuple(map(_indices, SEQUENCE_NAMES, sequences))
    if modifiers is not None:
        modifiers = convert_arrays(modifiers, lambda name, x: _native_order(expect_array(name, x)))
        check(q, k, sequences, modifiers)
    fp32_out = out_dtype is not None and wants_fp32(
        read_dtype("out_dtype", out_dtype), q.dtype, np.dtype("f4")
    )
    return sequences, rules, modifiers, fp32_out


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
    out, lse, dout = map(readable, GIVEN_NAMES, given[:3])
    dlse = None if given[3] is None else readable("dlse", given[3])
    if dout.dtype == out.dtype == np.float32:
        dout = dout.astype(shared[1].dtype, copy=False)
    dq, dk, dv, dbias, dsinks = map(_writable, TARGET_NAMES, into)
    modifiers = shared[-1] or Modifiers()
    check_gradient("dbias", dbias, modifiers.bias)
    check_gradient("dsinks", dsinks, modifiers.sinks)
    return _native.backward(*shared, deterministic, out, lse, dout, dlse, dq, dk, dv, dbias, dsinks)


def in_place(name: str, value: object, like: str, is_written: bool) -> NDArray[Any]:
    """A cache, which is never copied."""
    array = expect_array(name, value, like)
    if array.dtype.type.__name__ not in (*NUMBERS, "float8_e4m3fn"):
        wanted = "float32, bfloat16, float16 or float8_e4m3fn"
        raise TypeError(f"{name} has dtype {array.dtype}; it must be {wanted}")
    if not (array.dtype.isnative and array.flags.aligned):
        raise ValueError(f"{name} must be aligned and in native byte order")
    if is_written and not array.flags.writeable:
        raise ValueError(f"{name} is read-only; an append needs it writable")
    return array


def _table(name: str, values: Any, like: str) -> NDArray[np.int32] | None:
    """Like `_indices`, for any shape. It refuses no value, since unused entries may be anything."""
    if values is None:
        return None
    if isinstance(values, (list, tuple, range)):
        try:
            values = np.array(values)
        except ValueError:
            raise TypeError(f"{name} must be an array, or lists of one length") from None
    array = expect_array(name, values, like)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {array.dtype}; it must be int32 or int64")
    if array.dtype != np.int32:
        array = array.astype(np.float64).clip(-(2**31), 2**31 - 1)
    return np.require(array, np.int32, ["C_CONTIGUOUS", "ALIGNED"])


def read_scale(name: str, scale: Any, like: str) -> NDArray[Any] | None:
    if scale is None:
        return None
    if isinstance(scale, np.ndarray):
        if scale.dtype.type is not np.float32:
            raise TypeError(f"{name} has dtype {scale.dtype}; it must be float32")
        return readable(name, scale, like)
    check_scale(name, scale.item() if isinstance(scale, np.generic) else scale)
    return np.array(scale, np.float32)


def prepare_cache(
    like: str,
    tokens: NDArray[Any],
    names: tuple[str, ...],
    sequences: Sequences,
    cache: Cache,
    new: NewTokens | None,
) -> tuple[Sequences, Cache, Any]:
    """`tokens` is q or the new keys, and `like` its name."""
    offsets, _, lengths, k_lengths, *starts = sequences
    offsets = _indices(names[0], offsets)
    if isinstance(k_lengths, np.ndarray) and k_lengths.ndim == 0:
        k_lengths = k_lengths.item()
    if isinstance(k_lengths, (int, np.integer)):
        check_length(k_lengths)
        k_lengths = np.full(count_sequences(tokens, offsets), k_lengths, np.int32)
    sequences = tuple(map(_indices, names, (offsets, None, lengths, k_lengths, *starts)))
    page_table, cache_rows, k_scale, v_scale, tree, scale_block = cache
    cache = (
        _table("page_table", page_table, like),
        _table("cache_rows", cache_rows, like),
        read_scale("k_scale", k_scale, like),
        read_scale("v_scale", v_scale, like),
        None if tree is None else _native_order(expect_array("tree_mask", tree)),
        scale_block,
    )
    if new is not None:
        named = zip(("k", "v", "rotary.cos", "rotary.sin"), new[:4], strict=True)
        arrays = [None if x is None else readable(name, x, like) for name, x in named]
        new = (*arrays, _table("slots", new[4], like), _table("positions", new[5], like), *new[6:])
        for name, found, given in zip(
            ("k_cache", "v_cache"), found_scales(cache, new), (k_scale, v_scale), strict=True
        ):
            if found is not None:
                _writable(f"{name}.scale", given)
    return sequences, cache, new


def cache_attention(
    q: Any,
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
    q = readable("q", q)
    k_cache = in_place("k_cache", k_cache, "q", new is not None)
    v_cache = in_place("v_cache", v_cache, "q", new is not None and new[1] is not None)
    sequences, cache, new = prepare_cache("q", q, SEQUENCE_NAMES, sequences, cache, new)
    *_, modifiers, fp32_out = prepare_options(q, q, sequences, rules, modifiers, out_dtype)
    arguments = (q, k_cache, v_cache, sequences, rules, modifiers, cache, new, fp32_out, return_lse)
    return call_with_clamped(_native.cache_forward, LIBRARY, *arguments)


def append(k_cache: Any, v_cache: Any, sequences: Sequences, cache: Cache, new: NewTokens) -> None:
    k_cache = in_place("k_cache", k_cache, "k", True)
    if v_cache is not None:
        v_cache = in_place("v_cache", v_cache, "k", new[1] is not None)
    prepared = prepare_cache("k", new[0], APPENDED_NAMES, sequences, cache, new)
    call_with_clamped(_native.append, LIBRARY, None, k_cache, v_cache, *prepared)


def merge(outs: list[Any], lses: list[Any], out_dtype: Any, into: Any) -> tuple[Any, Any]:
    parts, sums = [
        tuple(readable(f"{name}[{i}]", x, "outs[0]") for i, x in enumerate(arrays))
        for name, arrays in (("outs", outs), ("lses", lses))
    ]
    wanted = read_dtype("out_dtype", out_dtype).name
    if wanted not in NUMBERS:
        raise TypeError(f"out_dtype is {out_dtype!r}; it must be float32, bfloat16 or float16")
    for i, target in enumerate(into or ()):
        _writable(f"into[{i}]", expect_array(f"into[{i}]", target, "outs[0]"))
    return _native.merge(LIBRARY, parts, sums, NUMBERS.index(wanted), into)


def summarize(mask_or_bias: object) -> Summary:
    array = expect_array("mask_or_bias", mask_or_bias)
    if array.dtype != bool and array.dtype.type.__name__ not in NUMBERS:
        raise TypeError(
            f"mask_or_bias has dtype {array.dtype}; it must be bool, float32, bfloat16 or float16"
        )
    array = _native_order(array)
    data = np.empty(_native.plan_summary(LIBRARY, array), np.uint8)
    return Summary(array, _native.summarize(LIBRARY, array, data))


def draw_seed(_q: object) -> object:
    return np.random.randint(2**62, size=2, dtype=np.int64)
