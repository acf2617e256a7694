"""Tensors with chosen strides, inside memory whose every other byte is 0xFF: NaN in any dtype."""

from typing import NamedTuple

import torch

from harness.accuracy import bits, expect_none

GUARD = 32768  # elements before and after: more than a tile


class Layout(NamedTuple):
    order: tuple = (0, 1, 2, 3)  # the axes from the slowest to the fastest
    gap: int = 0  # unused elements after each run along each axis
    shift: int = 0  # from an aligned address
    step: int = 1  # the fastest axis's stride


LAYOUTS = {
    "dense": Layout(),
    "heads_first": Layout(order=(0, 2, 1, 3)),
    "tokens_first": Layout(order=(1, 0, 2, 3)),
    "sliced": Layout(gap=64),
    "odd_strides": Layout(gap=3),
    "unaligned": Layout(shift=1),
    "half_aligned": Layout(shift=4, gap=4),
    "every_other": Layout(step=2),
    "dim_first": Layout(order=(3, 2, 0, 1)),
}


def poisoned(shape, dtype, device, layout=LAYOUTS["dense"]):
    strides, size = [0] * 4, layout.step
    for axis in reversed(layout.order):
        strides[axis] = size
        size = size * max(shape[axis], 1) + layout.gap
    memory = torch.empty(size + layout.shift + 2 * GUARD, dtype=dtype, device=device)
    bits(memory).fill_(-1)
    return memory.as_strided(shape, strides, GUARD + layout.shift)


def lay_out(tensor, layout=LAYOUTS["dense"]):
    """For a tensor of four axes, an LSE of three, or None."""
    if tensor is None or tensor.dim() == 3:
        return tensor if tensor is None else lay_out(tensor[..., None], layout)[..., 0]
    return poisoned(tensor.shape, tensor.dtype, tensor.device, layout).copy_(tensor)


def expect_untouched(name, view):
    """All of the memory from `poisoned` is as it was made."""
    size = view.untyped_storage().nbytes() // view.element_size()
    memory = view.as_strided((size,), (1,), 0)
    expect_none(bits(memory) != -1, f"writes to the memory of {name} (from {GUARD} on)", memory)


def take(name, view):
    """The contents of a view from `poisoned`, after checking that nothing beside it was written."""
    contents = view.clone(memory_format=torch.contiguous_format)
    bits(view).fill_(-1)
    expect_untouched(name, view)
    return contents
