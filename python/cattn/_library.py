"""What the NumPy and PyTorch layers share, and what they tell the extension."""

import array
import re
from collections.abc import Callable
from typing import Any, NamedTuple

HOST = -1
"""A device is a GPU's ordinal, or this."""

Window = tuple[int | None, int | None]

Rules = tuple[bool, float | None, Window | None, int | None, int | None, bool]
"""causal, scale, window, chunk, query_position, invariant"""

Sequences = tuple[Any, ...]
"""These arrays, each of which may be None. Offsets come together, but a cache has no k_offsets."""

SEQUENCE_NAMES = ("q_offsets", "k_offsets", "q_lengths", "k_lengths", "q_starts", "k_starts")
APPENDED_NAMES = ("offsets", "k_offsets", "lengths", "k_lengths", "starts", "k_starts")

Cache = tuple[Any, ...]
"""Each or None: page_table, cache_rows, k_scale, v_scale, tree_mask; then cache_scale_block"""

NewTokens = tuple[Any, ...]
"""What is appended: k, then v, cos, sin, slots and positions, each or None; interleaved, column"""


class Modifiers(NamedTuple):
    """What changes scores or weights. The extension and the operators take it by position."""

    bias: Any = None
    sinks: Any = None
    alibi: Any = None
    bias_summary: Any = None
    mask: Any = None
    mask_summary: Any = None
    block_mask: Any = None
    seed_array: Any = None  # int64 [2], added to seed and seed_offset on the device
    block_queries: int = 0
    block_keys: int = 0
    softcap: float | None = None
    dropout: float = 0.0
    seed: int = 0
    seed_offset: int = 0


ARRAY_NAMES = (
    "bias",
    "sinks",
    "alibi",
    "bias's summary",
    "mask",
    "mask's summary",
    "block_mask",
    "seed",
)
"""The modifiers that are arrays come first. The user knows them by these names."""

ARRAYS = len(ARRAY_NAMES)

Given = tuple[Any, ...]
"""What the backward pass reads beside q, k and v: out, lse, dout, and dlse or None"""

GIVEN_NAMES = ("out", "lse", "dout", "dlse")

Gradients = tuple[Any, Any, Any]
"""dq, dk, dv"""

Targets = tuple[Any, ...]
"""Where gradients go: dq, dk and dv, each None for a new array; dbias and dsinks, None for none"""

TARGET_NAMES = ("dq", "dk", "dv", "dbias", "dsinks")

Allocator = Callable[[tuple[int, ...], tuple[int, ...], Any], Any]
"""From a shape, its contiguous strides and a dtype to an uninitialised array."""


class Library(NamedTuple):
    """How the extension reaches an array library. It reads the fields by position."""

    allocators: dict[int, Allocator]  # by device
    dtypes: tuple[object, object, object]  # fp32, bf16 and fp16, as the allocators take them
    to_dlpack: Callable[[Any], object] | None = None  # None: NumPy's array interface
    current_stream: Callable[[int], int] | None = None
    count_threads: Callable[[], int] | None = None  # None: every core
    openmp: int = 0  # the address of GOMP_parallel, or 0 for cattn's own threads
    exchange: object = None  # DLPack's exchange API, a faster to_dlpack and current_stream


Prepared = tuple[Library, Any, Any, Any, Sequences | None, Rules, Modifiers | None, bool]
"""The first arguments of a forward pass or a plan, of which the last is fp32_out"""


def type_name(value: object) -> str:
    """With its module, unless that is private. cattn's own types are known by the package's."""
    module, name = type(value).__module__, type(value).__qualname__
    if module.startswith("cattn."):
        return f"cattn.{name}"
    return name if module == "builtins" or "._" in f".{module}" else f"{module}.{name}"


def in_python_terms(message: str, leader: str, has_rows: bool) -> str:
    """The extension calls this on the library's errors about a cache. In `append`, k leads."""
    message = re.sub(r"(?<!>)\b[kv]\b", r"\g<0>_cache", message).replace("tokens->", "")
    if leader == "k":
        message = re.sub(r"\bq_(?=offsets|lengths|starts)", "", message).replace(" q has", " k has")
    if has_rows:
        message = re.sub(r"page_table\[(\d+), 0\](.*)page", r"cache_rows[\1]\2row", message)
    return message.replace("rotary_column", "rotary.column")


def to_int32(name: str, values: Any) -> "array.array[int]":
    """Converts offsets or lengths in host memory, refusing any value that would change."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, list | tuple | range):
        raise TypeError(f"{name} is {values!r}; it must be an array or a list of integers")
    for index, value in enumerate(listed):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name}[{index}] is {value!r}; it must be an integer")
        if not -(2**31) <= value < 2**31:
            raise ValueError(f"{name}[{index}] is {value}; it must fit in 32 bits")
    return array.array("i", listed)


def check_length(k_lengths: Any) -> None:
    """Of one number that stands for all sequences."""
    if isinstance(k_lengths, bool):
        raise TypeError(f"k_lengths is {k_lengths}; it must be an integer, an array or None")
    if not 0 <= k_lengths < 2**31:
        raise ValueError(f"k_lengths is {k_lengths}; it must be from 0 to {2**31 - 1}")


def check_scale(name: str, scale: object) -> None:
    """Of a cache's scale that is no array."""
    if isinstance(scale, bool) or not isinstance(scale, (int, float)):
        raise TypeError(f"{name} is a {type_name(scale)}; it must be a float or an array")
    if not 1e-45 < scale < 3.4e38:
        raise ValueError(f"{name} is {scale}; it must be above 0, and finite in float32")


def found_scales(cache: Cache, new: NewTokens) -> tuple[Any, Any]:
    """k_scale and v_scale if the append writes them, as it does those that go by token; or None."""
    _, _, k_scale, v_scale, _, block = cache
    if block != 1:
        return None, None
    finds_k = k_scale is not None and k_scale.ndim == 3
    finds_v = v_scale is not None and v_scale.ndim == 3 and new[1] is not None
    return k_scale if finds_k else None, v_scale if finds_v else None


def count_sequences(tokens: Any, offsets: Any) -> Any:
    """Of q or the new keys. The extension refuses what makes no sense here."""
    if offsets is not None:
        return max(offsets.shape[0] - 1, 0) if offsets.ndim else 0
    return tokens.shape[0] if tokens.ndim == 4 else 1


def convert_arrays(modifiers: Modifiers, convert: Callable[[str, Any], Any]) -> Modifiers:
    """Replaces each array that is given with convert(name, array)."""
    named = zip(ARRAY_NAMES, modifiers, strict=False)
    arrays = [None if x is None else convert(name, x) for name, x in named]
    return Modifiers._make((*arrays, *modifiers[ARRAYS:]))


def wants_fp32(out_dtype: object, q_dtype: object, fp32: object) -> bool:
    if out_dtype not in (q_dtype, fp32):
        raise TypeError(f"out_dtype is {out_dtype!r}; it must be q's dtype or {fp32}")
    return out_dtype == fp32


def call_with_clamped(native: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the extension with integers that a layer has clamped to 32 bits, as it must since
    unused entries may be anything. An error then quotes a limit as the bound that it is."""
    try:
        return native(*arguments)
    except ValueError as error:
        message = str(error)
        for limit, beyond in ((2**31 - 1, "more"), (-(2**31), "less")):
            message = re.sub(rf"(\] is|at position) {limit}\b", rf"\g<0> or {beyond}", message)
        error.args = (message,)
        raise
