"""What cattn.quantize must give, by its definition in fp64."""

import torch

import cattn
from harness.accuracy import expect_none
from harness.caches import FP8
from harness.layouts import LAYOUTS, lay_out

# dim, block, rotate, layout
WAYS = [
    (128, 1, True, "dense"),
    (64, 16, True, "heads_first"),
    (256, 1, False, "sliced"),
    (512, 4, True, "dense"),
    (96, 64, True, "unaligned"),
    (320, 2**30, True, "dense"),
    (6, 1, True, "every_other"),
    (1, 2, False, "dense"),
    (333, 1, False, "dim_first"),
]


def rotation(dim):
    """As cattn.h defines it. Rotated keys may be stored, so it can never change."""
    width, hadamard = dim & -dim, torch.ones(1, 1, dtype=torch.float64)
    while len(hadamard) < width:
        hadamard = torch.kron(hadamard.new_tensor([[1, 1], [1, -1]]), hadamard)
    signs = [-1 if c * c * 0x9E3779B9 >> 31 & 1 else 1 for c in range(dim)]
    return (
        torch.tensor(signs)[:, None] * torch.block_diag(*[hadamard] * (dim // width)) / width**0.5
    )


def restored(x):
    """What a Quantized with blocks stands for, and each element's scale."""
    tokens = torch.arange(x.shape[-3], device=x.device)
    each = x.scale[..., tokens // x.block].mT[..., None].double()
    return x.data.double() * each, each


def expect_quantized(got, x, block, rotate):
    assert (got.shape, got.data.dtype, got.dtype) == (x.shape, FP8, x.dtype)
    assert (got.block, got.rotated) == (block, rotate)
    exact = x.double() @ rotation(x.shape[-1]).to(x.device) if rotate else x.double()
    blocks = exact.abs().amax(-1).mT.split(block, -1)
    largest = torch.stack([each.amax(-1) for each in blocks], -1)
    wanted = torch.where(largest == 0, 1, largest / 448)
    expect_none((got.scale - wanted).abs() > 1e-6 * wanted, "wrong scale", got.scale, wanted)
    values, each = restored(got)
    half_step = 2 ** ((exact / each).abs().log2().floor().clamp(min=-6) - 4)
    near = (values - exact).abs() <= (half_step + 448 * 1e-6) * each
    expect_none(~near, "not the nearest FP8 number", values, exact)


def check_quantize(device, dtype, dim, block, rotate, layout):
    generator = torch.Generator().manual_seed(dim)
    x = torch.randn(2, 37, 3, dim, generator=generator)
    x *= 8 ** torch.randn(2, 37, 3, 1, generator=generator).clamp(-3, 3)
    x[1, :16, 2] = 0
    x = lay_out(x.to(device, dtype), LAYOUTS[layout])
    expect_quantized(cattn.quantize(x, block=block, rotate=rotate), x, block, rotate)


def check_what_is_not_finite(device):
    """It stays NaN, and spoils neither its block's scale nor, unless rotated, its row."""
    x = torch.ones(1, 4, 1, 16, dtype=torch.bfloat16, device=device)
    x[0, 0, 0, 3], x[0, 1, 0, 9], x[0, 2, 0, 0] = torch.nan, torch.inf, -torch.inf
    got = cattn.quantize(x, block=4)
    assert got.scale.item() == (torch.tensor(1.0) / 448).item()
    assert torch.equal(got.data.float().nan_to_num(7), torch.where(x == 1, 448.0, 7.0))
    rotated = cattn.quantize(x, block=4, rotate=True).data.float()
    assert rotated[0, :3].isnan().all() and rotated[0, 3].abs().max() == 448


def with_outliers(shape, generator):
    """One entry in a thousand is ten times as large."""
    x = torch.randn(shape, generator=generator)
    return torch.where(torch.rand(shape, generator=generator) < 1e-3, 10 * x, x)


def per_tensor(x):
    scale = x.abs().max().float() / 448
    return cattn.Quantized((x / scale).to(FP8), scale, dtype=x.dtype)
