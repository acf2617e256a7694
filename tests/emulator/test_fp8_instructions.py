"""The emulated FP8 products alone. No GPU has confirmed them, so they are held to their model."""

from ctypes import addressof, byref, c_int64, c_uint32, c_void_p
from pathlib import Path

import pytest
import torch

NAME, SHARED_BYTES = b"fp8_product", (64 + 16) * 128


@pytest.fixture(params=[False, True], ids=["from shared", "from registers"])
def multiply(emulated_gpu, request, monkeypatch):
    recipe = [Path(__file__).with_name("fp8_product.cu"), "sm_90a", "-DKERNEL=fp8_product"]
    monkeypatch.setitem(emulated_gpu.recipes, NAME.decode(), recipe)

    def multiply(a, b):
        rows, sums, kernel = torch.cat([a, b]), torch.empty(64, 16), c_void_p()
        params = (c_int64 * 3)(rows.data_ptr(), sums.data_ptr(), request.param)
        config = (c_uint32 * 14)(1, 1, 1, 128, 1, 1, SHARED_BYTES)  # a CUlaunchConfig
        driver, library = emulated_gpu.driver, c_void_p()
        assert driver.cuLibraryLoadData(byref(library), NAME, None, None, 0, None, None, 0) == 0
        assert driver.cuLibraryGetKernel(byref(kernel), library, NAME) == 0
        assert driver.cuLaunchKernelEx(config, kernel, (c_void_p * 1)(addressof(params)), None) == 0
        return sums

    return multiply


def test_small_integers_are_exact(multiply):
    rows = torch.randint(-8, 9, (80, 128), generator=torch.Generator().manual_seed(0)).float()
    a, b = rows.split(64)
    assert torch.equal(multiply(a, b), a @ b.T)


def test_rounding_is_to_nearest_and_saturates(multiply):
    a = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    a *= 2 ** torch.linspace(-12, 12, 64)[:, None]
    wanted = a[:, :16].clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(multiply(a, torch.eye(16, 128)), wanted)


@pytest.mark.parametrize("place", [1, 127], ids=["beside a product", "beside the addend"])
def test_a_sum_keeps_13_fraction_bits(multiply, place):
    a, b = torch.zeros(64, 128), torch.zeros(16, 128)
    a[:, 0] = b[:, 0] = 256
    a[:4, place], b[:, place] = torch.tensor([8, 15, 7.5, -7.5]), 1
    assert (multiply(a, b)[:4, 0] - 2**16).tolist() == [8, 8, 0, 0]


def test_nan_reaches_its_row_alone(multiply):
    a = torch.ones(64, 128)
    a[9, 40] = torch.nan
    assert torch.equal(multiply(a, torch.zeros(16, 128)).isnan().all(1), torch.arange(64) == 9)
