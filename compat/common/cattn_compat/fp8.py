"""FlashAttention-3's FP8 tensors, whose descales are all [batch, kv_heads], even that of q."""

import torch
from torch import Tensor

import cattn

Descales = tuple[Tensor | None, Tensor | None, Tensor | None]
"""Of q, k and v."""


def is_fp8(x: Tensor) -> bool:
    return x.dtype == torch.float8_e4m3fn


def check_no_fp8_with_qv(k: Tensor, qv: Tensor | None) -> None:
    if qv is not None and is_fp8(k):
        raise NotImplementedError("qv is not supported together with FP8")


def for_each_head(q: Tensor, descale: Tensor | None) -> Tensor | None:
    if descale is None or descale.dim() == 0 or descale.shape[-1] == 1:
        return descale
    return descale.repeat_interleave(max(q.shape[-2] // descale.shape[-1], 1), -1)


def with_descales(
    q: Tensor, k: Tensor, v: Tensor, descales: Descales
) -> tuple[cattn.Quantized, cattn.Quantized, cattn.Quantized]:
    return (
        cattn.Quantized(q, for_each_head(q, descales[0])),
        cattn.Quantized(k, descales[1]),
        cattn.Quantized(v, descales[2]),
    )


def dequantized(new: Tensor, descale: Tensor | None, offsets: Tensor | None) -> Tensor:
    """Tokens in FP8 as the fp32 numbers that they stand for, which an append rounds back to the
    same bytes. Others are left as they are."""
    if not is_fp8(new):
        return new
    if descale is None:
        return new.float()
    if offsets is not None and descale.dim() == 2 and len(descale) > 1:
        tokens = torch.arange(len(new), device=new.device)
        descale = descale[torch.searchsorted(offsets[1:-1], tokens, right=True)]
    elif offsets is None and descale.dim() == 2:
        descale = descale[:, None]
    return new.float() * descale[..., None]
