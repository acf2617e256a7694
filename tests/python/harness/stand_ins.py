"""The packages of compat/, imported from the repository without staying on the path."""

import sys
from pathlib import Path
from unittest import mock

import torch

FOLDER = Path(__file__).parents[3] / "compat"
PROJECTS = ("common", "flash-attn", "flash-attn-3")

with mock.patch.object(sys, "path", [*(str(FOLDER / name) for name in PROJECTS), *sys.path]):
    import flash_attn
    import flash_attn_2_cuda
    import flash_attn_interface as fa3
    from flash_attn import bert_padding
    from flash_attn import flash_attn_interface as fa2
    from flash_attn.layers import rotary
    from flash_attn.ops.triton.rotary import apply_rotary

__all__ = [
    "apply_rotary",
    "bert_padding",
    "fa2",
    "fa3",
    "flash_attn",
    "flash_attn_2_cuda",
    "rotary",
]


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def cattns_lse(lse):
    """From flash-attn 2's, in which an empty row must be +inf."""
    assert not (lse == -torch.inf).any()
    return lse.masked_fill(lse == torch.inf, -torch.inf)


def turned(x, cos, sin, positions, interleaved):
    """In fp64, as products of complex numbers. x is [..., heads, dim], and positions is [...]."""
    pair = torch.arange(cos.shape[-1], device=x.device)
    real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    x, factors = x.double(), torch.complex(cos.double(), sin.double())[positions]
    products = torch.complex(x[..., real], x[..., imaginary]) * factors[..., None, :]
    result = x.clone()
    result[..., real], result[..., imaginary] = products.real, products.imag
    return result


def rotary_tables(positions, pairs, device, dtype):
    angles = 6 * torch.rand(positions, pairs, generator=torch.Generator().manual_seed(positions))
    return angles.cos().to(device, dtype), angles.sin().to(device, dtype)


def expect_near(got, exact):
    """Within two steps of got's dtype, for numbers of about 1, or fp32's error in a long sum."""
    tolerance = max(2 * torch.finfo(got.dtype).eps, 2e-5)
    torch.testing.assert_close(got.double(), exact.double(), rtol=tolerance, atol=tolerance)
