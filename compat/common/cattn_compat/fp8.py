"""FlashAttention-3's FP8 tensors, whose descales are all [batch, kv_heads], even that of q."""

import torch
from torch import Tensor

import cattn

Descales = tuple[Tensor | None, Tensor | None, Tensor | None]
"""Of q, k and v."""


def is_fp8(x: Tensor) -> bool:
    return x.dtype == torch.float8_e4m3fn


def check_descales(descales: Descales, q: Tensor, k: Tensor, qv: Tensor | None) -> None:
    for name, descale, x in zip("qkv", descales, (q, k, k), strict=True):
        if descale is not None and not is_fp8(x):
            raise NotImplementedError(f"{name}_descale is given; it needs {name} in float8_e4m3fn")
    if qv is not None and is_fp8(k):
        raise NotImplementedError("qv is not supported together with FP8")


def with_q_descale(q: Tensor, descale: Tensor | None) -> cattn.Quantized:
    if descale is not None and descale.dim() > 0 and descale.shape[-1] > 1:
        descale = descale.repeat_interleave(max(q.shape[-2] // descale.shape[-1], 1), -1)
    return cattn.Quantized(q, descale)


def with_descales(
    q: Tensor, k: Tensor, v: Tensor, descales: Descales
) -> tuple[cattn.Quantized, cattn.Quantized, cattn.Quantized]:
    return (
        with_q_descale(q, descales[0]),
        cattn.Quantized(k, descales[1]),
        cattn.Quantized(v, descales[2]),
    )


def widened(new: Tensor | None, descale: Tensor | None, offsets: Tensor | None) -> Tensor | None:
    """New keys or values in FP8, as the numbers that an append rounds back to the same bytes."""
    if new is None or not is_fp8(new):
        return new
    if descale is None:
        return new.float()
    if offsets is not None and descale.dim() == 2 and len(descale) > 1:
        tokens = torch.arange(len(new), device=new.device)
        descale = descale[torch.searchsorted(offsets[1:-1], tokens, right=True)]
    elif offsets is None and descale.dim() == 2:
        descale = descale[:, None]
    return new.float() * descale[..., None]
