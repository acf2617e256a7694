"""Tensors that reach past 32 bits."""

import mmap

import torch

MAP_NORESERVE = 0x4000
FAR = 2**32 + 2**20  # elements


def far_strides(tensor, axis):
    """Its strides, with one so large that the axis spans 2^32 elements."""
    strides = list(tensor.stride())
    strides[axis] = (2**32 // (tensor.shape[axis] - 1) // 4096 + 1) * 4096
    return strides


def reserve(elements, device):
    """On the host, pages that are never touched cost nothing."""
    if device == "cuda":
        return torch.empty(elements, dtype=torch.bfloat16, device=device)
    pages = mmap.mmap(-1, 2 * elements, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=torch.bfloat16)


def normal_on_gpu(shape, seed, shift=0):
    generator = torch.Generator("cuda").manual_seed(seed)
    memory = torch.empty(shape.numel() + shift, dtype=torch.bfloat16, device="cuda")
    return memory.normal_(generator=generator)[shift:].view(shape)
