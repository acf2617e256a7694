"""The formats q8_0 and q4_0, as cattn.h states them, for finite numbers."""

import torch
from torch import Tensor

BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}  # for 32 elements


def quantize(x: Tensor, format: str) -> Tensor:
    """Gives the bytes of each row."""
    blocks = torch.unflatten(x.float(), -1, (-1, 32))
    peak = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    scale = peak.abs() / 127 if format == "q8_0" else peak / -8
    scaled = blocks * torch.where(scale == 0, 0, 1 / scale)
    if format == "q8_0":
        rounded = (scaled.double().abs() + 0.5).floor() * scaled.sign()
        quants = rounded.to(torch.int8).view(torch.uint8)
    else:
        nibbles = (scaled + 8.5).clamp(max=15).to(torch.uint8)
        quants = nibbles[..., :16] + 16 * nibbles[..., 16:]
    return torch.cat([scale.half().view(torch.uint8), quants], -1).flatten(-2)


def dequantize(data: Tensor, format: str) -> Tensor:
    """What those bytes stand for, which fp32 holds exactly."""
    blocks = torch.unflatten(data, -1, (-1, BLOCK_BYTES[format]))
    scale, quants = blocks[..., :2].view(torch.float16).float(), blocks[..., 2:]
    if format == "q8_0":
        return (scale * quants.view(torch.int8)).flatten(-2)
    return (scale * (torch.cat([quants % 16, quants // 16], -1).float() - 8)).flatten(-2)
