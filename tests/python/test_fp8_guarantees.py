"""Attention on FP8 inputs: extreme numbers and sizes, and bad offsets."""

import pytest
import torch

import cattn
from harness.accuracy import expect_none, expect_same_bits, is_stray_nan, naming
from harness.caches import FP8, allocating_with
from harness.cases import GARBAGE, MANY, Case, garbage_case
from harness.fp8 import check_fp8, judge, narrow_inputs, run
from harness.huge import FAR, far_strides, reserve
from harness.layouts import lay_out
from harness.quantizing import restored

BF16 = torch.bfloat16


@pytest.mark.parametrize("scale", [None, 1e20])
def test_huge_scores(device, scale):
    case = Case(device, BF16, 1, 70, 300, causal=True, scale=scale, values="huge")
    q, k, v = case.but(values="normal").inputs()
    check_fp8(case, 1, (q * 1e4, k * 1e4, v))


def test_largest_fp16_values_stay_finite(device):
    q, k, v = Case(device, torch.float16, 1, 70, 3000).inputs()
    out = cattn.attention(*cattn.quantize(q, k, v.fill_(65504)))
    assert ((out.float() - 65504).abs() <= 64).all()


def test_large_fp16_keys_are_rotated_in_bf16(device):
    """As docs/fp8.md advises."""
    q, k, v = Case(device, torch.float16, 1, 70, 90).inputs()
    inputs = [x.bfloat16() for x in (q / 2**14, k.sign() * 60000, v)]
    assert cattn.attention(*cattn.quantize(*inputs, rotate=True), softcap=50.0).isfinite().all()


def test_a_bias_row_of_minus_infinity(device):
    bias = torch.zeros(70, 90, device=device)
    bias[5] = -torch.inf
    quantized = cattn.quantize(*Case(device, BF16, 1, 70, 90).inputs())
    out, lse = cattn.attention(*quantized, bias=bias, return_lse=True)
    assert (out[:, 5] == 0).all() and (lse[..., 5] == -torch.inf).all() and out[:, 6].any()


def test_the_same_call_gives_the_same_bits(device):
    case = Case(device, BF16, causal=True)
    first, second = (run(case, cattn.quantize(*case.inputs(), rotate=True)) for _ in range(2))
    expect_same_bits(first, second)


@pytest.mark.parametrize("what", MANY)
def test_counts_above_65535(device, what):
    case = Case(device, BF16, queries=2, keys=3, dim=16, causal=True).but(**MANY[what])
    quantized = cattn.quantize(*case.inputs())
    exact = [restored(x)[0] for x in quantized]
    judge(case, exact, run(case, quantized))


@pytest.mark.alone
@pytest.mark.parametrize("axis", range(3))
def test_strides_that_reach_past_32_bits(device, axis):
    case = Case(device, BF16, queries=40, keys=40, heads=2, dim=16, causal=True)
    quantized, exact = narrow_inputs(case, 1)
    memory, strides = reserve(FAR // 2, device).view(FP8), far_strides(quantized[0].data, axis)
    far = [
        x._replace(data=memory.as_strided(x.shape, strides, 8192 * i).copy_(x.data))
        for i, x in enumerate(quantized)
    ]
    judge(case, exact, run(case, far))


def check_garbage_stays_inside_the_tensors(device, name, garbage):
    """First nothing may be written beside the outputs. Then, with no other NaN in memory, none may
    be read from beside the inputs."""
    case = garbage_case(device, name, garbage)
    quantized = [
        x._replace(data=lay_out(x.data), scale=lay_out(x.scale))
        for x in cattn.quantize(*case.inputs())
    ]
    run(case, quantized)

    def zeros(shape, _strides, dtype):
        return torch.zeros(shape, dtype=dtype, device=device)

    out, _ = run(case, quantized, allocating_with(zeros, device))
    with naming(case):
        expect_none(is_stray_nan(out), "the NaN around the inputs was read", out)


@pytest.mark.gpu
@pytest.mark.parametrize("garbage", GARBAGE)
@pytest.mark.parametrize("name", ["q_offsets", "k_offsets", "q_lengths", "k_lengths"])
def test_unchecked_garbage_stays_inside_the_tensors(name, garbage, monkeypatch):
    monkeypatch.delenv("CATTN_VALIDATE", raising=False)
    check_garbage_stays_inside_the_tensors("cuda", name, garbage)
