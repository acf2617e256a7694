"""The array libraries. Each has a layer, which lends the extension memory and an allocator.

A layer is a module with the members of `Layer`, imported on first use. PyTorch's is in cattn.torch,
and JAX's in cattn.jax.
"""

import importlib
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol

from cattn._errors import type_name
from cattn._fields import Problem
from cattn._records import Array, Summary

if TYPE_CHECKING:
    from cattn._functions.tracing import Function, Trace

HOST = -1
"""A device is a GPU's ordinal, or this."""

LARGEST_INDEX = 2**63 - 1
"""A larger uint64 becomes this and is refused. Wrapped around to -1, a slot would skip a token."""

Allocator = Callable[[tuple[int, ...], tuple[int, ...], Any], object]
"""From a shape, its contiguous strides and a dtype to an uninitialised array."""


class _Members(NamedTuple):
    allocators: dict[int, Allocator]  # by device
    dtypes: tuple[object, ...]  # fp32, bf16, fp16 and for training uint8, as allocators take them
    to_dlpack: Callable[..., object] | None = None  # None: NumPy's array interface
    current_stream: Callable[[int], int] | None = None
    count_threads: Callable[[], int] | None = None  # None: every core
    openmp: int = 0  # the address of GOMP_parallel, or 0 for cattn's own threads
    exchange: object = None  # DLPack's exchange API, a faster to_dlpack and current_stream

    # For forward_if_plain and append_if_plain. A call's arrays must have one of these two types.
    # The call runs if the guard for so many arrays says True of them or, which is slower, admit.
    tensor_type: type | None = None
    parameter_type: type | None = None
    guards: dict[int, Callable[..., bool]] | None = None
    admit: Callable[..., object] | None = None
    note_writes: Callable[[Problem], None] | None = None  # after it has written to any of them


class Library(_Members, Generic[Array]):
    """How the extension reaches the library whose arrays have that type."""

    __slots__ = ()


class Layer(Protocol[Array]):
    FLOAT32: object
    BFLOAT16: object
    IS_IMMUTABLE: bool  # then a call replaces the arrays that it writes, in the problem's record

    def expect_array(self, name: str, value: object, like: str) -> Array: ...
    def forward(self, problem: Problem) -> Array | tuple[Array, Array]: ...
    def backward(self, problem: Problem) -> tuple[Array, Array, Array]: ...
    def append(self, problem: Problem) -> None: ...
    def plan(self, problem: Problem, backward: bool) -> tuple[str, int, int, int]: ...
    def merge(
        self, outs: list[Array], lses: list[Array], results: Problem
    ) -> tuple[Array, Array]: ...
    def quantize(self, name: str, x: Array, block: int, rotate: bool) -> tuple[Array, Any]: ...
    def summarize(self, mask_or_bias: Array) -> Summary: ...
    def trace(self, name: str, function: "Function", q: Array) -> "Trace": ...
    def summarize_mask_mod(self, problem: Problem) -> Array | None: ...
    def draw_seed(self, q: Array) -> object: ...


def on_first_use(name: str) -> ModuleType:
    """Its attribute `module` is the module of that name.

    The holder is a module because torch.compile reads a module's attributes without tracing how
    they come about. With a dict, it would compile again after the first call had filled it.
    """
    holder = ModuleType(name)

    def load(attribute: str) -> ModuleType:
        if attribute != "module":
            raise AttributeError(attribute)
        module = vars(holder)["module"] = importlib.import_module(name)
        vars(holder).pop("__getattr__", None)  # or Python would not cache the look-up
        return module

    vars(holder)["__getattr__"] = load
    return holder


_numpy = on_first_use("cattn.arrays.numpy")
_jax = on_first_use("cattn.jax.layer")
torch_layer = on_first_use("cattn.torch.layer")


def layer_of(x: Array, name: str = "q") -> Layer[Array]:
    """Imports no library: if x belongs to one, the caller already has."""
    if type(x).__module__ == "torch" or isinstance(x, _class("torch", "Tensor")):
        return torch_layer.module  # type: ignore[no-any-return]
    if isinstance(x, _class("numpy", "ndarray")):
        return _numpy.module  # type: ignore[no-any-return]
    if isinstance(x, _class("jax", "Array")):
        return _jax.module  # type: ignore[no-any-return]
    raise TypeError(
        f"{name} is a {type_name(x)}; it must be a NumPy array, a torch.Tensor or a jax.Array"
    )


def _class(module: str, name: str) -> type | tuple[()]:
    return getattr(sys.modules.get(module), name, ())


def to_integers(name: str, values: object) -> list[int]:
    """Offsets or lengths in host memory, refusing any value that a conversion would change."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, list | tuple | range):
        raise TypeError(f"{name} is {values!r}; it must be an array or a list of integers")
    for index, value in enumerate(listed):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name}[{index}] is {value!r}; it must be an integer")
        if not -(2**63) <= operator.index(value) < 2**63:  # a tensor cannot hold those bounds
            raise ValueError(f"{name}[{index}] is {value}; it must fit in 64 bits")
    return list(map(int, listed))


def check_length(k_length: int) -> None:
    if not 0 <= k_length < 2**31:
        raise ValueError(f"k_lengths is {k_length}; it must be from 0 to {2**31 - 1}")


def check_scale(name: str, scale: object) -> None:
    """Of a scale that is no array. On a GPU the library could not judge it."""
    if isinstance(scale, bool) or not isinstance(scale, (int, float)):
        raise TypeError(f"{name} is a {type_name(scale)}; it must be a float or an array")
    if not 1e-45 < scale < 3.4e38:
        raise ValueError(f"{name} is {scale}; it must be above 0, and finite in float32")


INTEGERS_MUST_FIT = (
    "a function's integers must fit in 32 bits, so subtract an origin, clamp, or number the values"
)


def check_captured_integers(name: str, least: int, most: int) -> None:
    """Of an array on the host. A function would read only the low 32 bits of each."""
    if least < -(2**31) or most >= 2**31:
        raise ValueError(f"{name} holds {most if most >= 2**31 else least}; {INTEGERS_MUST_FIT}")
