"""Quantising to FP8."""

import pytest
import torch

import cattn
from harness.quantizing import (
    WAYS,
    check_quantize,
    check_what_is_not_finite,
    expect_quantized,
    restored,
    rotation,
)


@pytest.mark.quick
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_by_the_definition(target, way):
    check_quantize(*target, *way)


def test_what_is_not_finite(device):
    check_what_is_not_finite(device)


@pytest.mark.parametrize("size", [1e-36, 1e37])
def test_extreme_sizes(device, size):
    x = torch.linspace(-size, size, 64, device=device).view(1, 1, 1, 64)
    values, _ = restored(cattn.quantize(x))
    assert (values - x).abs().max() <= size / 16


def test_only_q_and_k_are_rotated(device):
    inputs = torch.randn(3, 50, 2, 64, generator=torch.Generator().manual_seed(0)).to(device)
    results = cattn.quantize(*inputs, rotate=True, block=8)
    for got, x, rotate in zip(results, inputs, (True, True, False), strict=True):
        expect_quantized(got, x, 8, rotate)


@pytest.mark.parametrize("shape", [(2, 700, 3, 64), (700, 3, 64), (2, 0, 3, 64)], ids=str)
def test_one_scale_for_each_head(device, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    x = x * torch.tensor([[1], [0], [100]]).to(x)
    got, whole = (cattn.quantize(x, x, x, block=block) for block in (None, 1024))
    if x.numel():
        expect_quantized(whole[0], x, 1024, False)
        assert got[0].block is None and torch.equal(got[0].scale, whole[0].scale[..., 0])
    offsets = [torch.tensor([0, 9, 700]).int().to(device)] * (x.ndim == 3)
    attend = cattn.packed_attention if offsets else cattn.attention
    assert torch.equal(attend(*got, *offsets), attend(*whole, *offsets))


@pytest.mark.parametrize("dim", [64, 96, 128, 256])
def test_the_rotation_keeps_products_and_spreads_an_offset(dim):
    matrix = rotation(dim)
    assert torch.allclose(matrix @ matrix.T, torch.eye(dim, dtype=torch.float64), atol=1e-12)
    assert matrix.sum(0).abs().max() < 3.5


@pytest.mark.parametrize("shape", [(0, 5, 2, 8), (2, 0, 2, 8), (2, 5, 0, 8), (0, 2, 8)], ids=str)
def test_nothing(device, shape):
    got = cattn.quantize(torch.ones(shape, device=device), block=4)
    assert got.shape == shape and got.scale.numel() == 0
