"""What a tensor is beside its memory, and from the other forms of an argument to tensors.

The extension reads a tensor's memory, and PyTorch lends that without a word even where the memory
is not the whole story: a lazy negation, a subclass, a trace being recorded. `is_plain` tells.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING, Protocol, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from cattn._errors import label, type_name
from cattn._fields import (
    ADDENDS,
    ARRAYS,
    INDICES,
    SCALES,
    VECTORS,
    Problem,
    count_sequences,
    leader_of,
)
from cattn.arrays import check_scale, to_integers
from cattn.torch import private

if TYPE_CHECKING:
    import numpy as np

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
NUMBERS = (torch.float32, torch.bfloat16, torch.float16)

Named = dict[str, Tensor]
Kept = TypeVar("Kept")


class Context(Protocol[Kept]):
    """That of an autograd function, with what its forward pass keeps beside the tensors."""

    kept: Kept
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


def is_plain(tensors: Iterable[Tensor]) -> bool:
    """Whether nothing watches the call, and each tensor is just its memory."""
    if private.is_watched():
        return False
    for x in tensors:
        if type(x) not in PLAIN_TYPES or x.is_neg() or x.is_meta or private.is_lazy_zero(x):
            return False
    return True


def is_sharded(x: Tensor) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return type(x).__name__ == "DTensor"


def refuse_sharded(tensors: Named) -> None:
    for name, x in tensors.items():
        if is_sharded(x):
            raise NotImplementedError(f"{name} is a DTensor; pass its local shard")


def split_duals(tensors: Named) -> tuple[Named, Named]:
    """The primals and the tangents of those that have one. PyTorch has only the level 0."""
    primals, tangents = {}, {}
    for name, x in tensors.items():
        primal, tangent = forward_ad.unpack_dual(x, level=0)  # type: ignore[no-untyped-call]
        if tangent is not None:
            primals[name], tangents[name] = primal, tangent
    return primals, tangents


def refuse_tangents(tensors: Named) -> None:
    for name in split_duals(tensors)[1]:
        raise NotImplementedError(
            f"{name} has a tangent, and this call has no forward mode; that takes only dense and "
            "packed attention, without FP8, DTensors or arrays to overwrite"
        )


def refuse_transforms(tensors: Named) -> None:
    """For a call whose operator has no rules for them."""
    if not is_dynamo_compiling() and private.is_transformed():
        raise NotImplementedError(
            "this call cannot run under vmap or another transform of torch.func, which take only "
            "dense and packed attention, without FP8, DTensors or arrays to overwrite"
        )
    if private.is_in_forward_mode():
        refuse_tangents(tensors)


def expect_no_gradients(tensors: Named, what: str, instead: str) -> None:
    """For a call that has no backward pass."""
    refuse_transforms(tensors)
    refuse_sharded(tensors)
    for name, x in tensors.items():
        if x.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                f"{label(name, tensors)} requires a gradient, and {what} has no backward pass; "
                f"use torch.no_grad(), or {instead}"
            )


def expect_tensor(name: str, value: object, like: str = "q") -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type_name(value)}; it must be a torch.Tensor, like {like}")
    return value


def with_own_data(name: str, value: object) -> Tensor:
    """For a call that has no operator."""
    tensor = expect_tensor(name, value)
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise NotImplementedError(
            f"{name} is a {type_name(tensor)}; it must be a tensor that holds its own data"
        )
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def unexpanded(x: Tensor) -> Tensor:
    """With a size of 1 where the stride is 0, unless the gradient must tell those entries apart."""
    if torch.is_grad_enabled() and private.may_get_gradient(x):
        return x
    for axis, (size, stride) in enumerate(zip(x.shape, x.stride(), strict=True)):
        if private.surely(stride == 0) and private.surely(size > 1):
            x = x.narrow(axis, 0, 1)
    return x


def merges(x: Tensor, axes: list[int]) -> bool:
    """Whether one stride can step through these axes."""
    axes = [axis for axis in axes if not private.surely(x.shape[axis] == 1)]
    for outer, inner in pairwise(axes):
        if not private.surely(x.stride(outer) == x.stride(inner) * x.shape[inner]):
            return private.surely(x.numel() == 0)
    return True


def to_float32(x: Tensor) -> Tensor:
    """It stays broadcast. A finite number stays finite, since only -inf hides a key."""
    stored, largest = unexpanded(x), torch.finfo(torch.float32).max
    if x.dtype == torch.float64:
        stored = torch.where(stored.isinf(), stored, stored.clamp(-largest, largest))
    return stored.float().expand(x.shape)


def _is_numpy_scalar(x: object) -> TypeGuard["np.generic"]:
    """A compiler takes one, such as 1 / np.sqrt(dim), for an array."""
    return type(x).__module__ == "numpy" and getattr(x, "ndim", None) == 0


def _index_tensor(name: str, values: object, is_vector: bool) -> Tensor:
    if is_vector and not is_dynamo_compiling():
        return torch.tensor(to_integers(name, values), dtype=torch.int64, device="cpu")
    try:
        tensor = torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be a tensor, or lists of integers of one length") from None
    return tensor if tensor.numel() else tensor.int()


def _as_tensor(name: str, value: object, problem: Problem) -> Tensor:
    known, leader = label(name, problem), leader_of(problem)
    if name in INDICES:
        return _index_tensor(known, value, name in VECTORS)
    if name not in SCALES:
        return expect_tensor(known, value, leader)
    if _is_numpy_scalar(value):
        value = value.item()
    check_scale(known, value)
    tensor: Tensor = problem[leader].new_full((), value, dtype=torch.float32)  # a graph captures it
    return tensor


def to_tensors(problem: Problem) -> Named:
    """Makes a tensor of each array of the problem, in a dtype that the library has, and gives
    those. A compiler can trace it."""
    tensors, numbers = {}, {}
    for name, x in problem.items():
        if name in ARRAYS:
            if not isinstance(x, Tensor):
                x = _as_tensor(name, x, problem)
            elif name in ADDENDS and x.dtype not in NUMBERS and x.is_floating_point():
                x = to_float32(x)
            tensors[name] = x
        elif _is_numpy_scalar(x):
            numbers[name] = x.item()
    if "k_cache" in problem and "k_lengths" in tensors and tensors["k_lengths"].ndim == 0:
        count = count_sequences(problem | tensors)
        tensors["k_lengths"] = tensors["k_lengths"].expand(count)  # item() would wait
    problem.update(tensors | numbers)
    return tensors


def tensors_of(problem: Problem) -> Named:
    """Once `to_tensors` has made them."""
    return {name: x for name, x in problem.items() if name in ARRAYS}
