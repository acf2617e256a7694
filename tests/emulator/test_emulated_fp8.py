"""The FP8 kernels on the emulated GPU. A sweep runs each on every problem."""

import pytest
import torch

import cattn
import test_fp8_guarantees as guarantees
from harness.caches import BATCHES
from harness.cases import CORNERS, GARBAGE, HARD_VALUES, KINDS, Case
from harness.fp8 import (
    WIDENED_STEPS,
    ServedInFp8,
    check_fp8,
    check_kernel,
    check_long_row,
    check_padding_has_no_effect,
    check_unused_scales_of_one_block,
    step_of,
    with_their_problems,
)
from harness.kernels import FOR_FP8, name_of
from harness.quantizing import WAYS, check_quantize, check_what_is_not_finite

BF16 = torch.bfloat16
CASE = Case("cpu", BF16)


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_quantize(emulated_gpu, way):
    for dtype in (BF16, torch.float16, torch.float32):
        check_quantize("cpu", dtype, *way)
    check_what_is_not_finite("cpu")
    assert emulated_gpu.has_run("quantize")


@pytest.mark.parametrize(("kind", "scales"), [("causal", 32), ("packed", "sequence")])
def test_hoppers_kernel(emulated_gpu, kind, scales):
    check_fp8(CASE.but(**KINDS[kind]), scales)
    assert emulated_gpu.has_run("dequantize", "sm90_forward.*_fp8$")


def test_padding_has_no_effect(emulated_gpu):
    check_padding_has_no_effect("cpu", BF16)
    check_unused_scales_of_one_block("cpu")
    assert emulated_gpu.has_run("sm90_forward.*_fp8$")


@pytest.mark.parametrize("which", [0, 1])
def test_a_scale_of_nan_is_never_quiet(emulated_gpu, which):
    """Only a host refuses it."""
    qkv = [cattn.Quantized(x.to(torch.float8_e4m3fn)) for x in CASE.but(queries=9).inputs()]
    qkv[which] = qkv[which]._replace(scale=torch.tensor([torch.nan]))
    assert cattn.attention(*qkv).isnan().all()
    assert emulated_gpu.has_run("sm90_forward.*_fp8$")


@pytest.mark.parametrize("garbage", GARBAGE)
@pytest.mark.parametrize("name", ["q_offsets", "k_offsets", "q_lengths", "k_lengths"])
@pytest.mark.sweep
def test_garbage_stays_inside_the_tensors(emulated_gpu, name, garbage):
    guarantees.check_garbage_stays_inside_the_tensors("cpu", name, garbage)
    assert emulated_gpu.has_run("sm90_forward.*_fp8$")


@pytest.mark.sweep
def test_extremes(emulated_gpu):
    guarantees.test_huge_scores("cpu", 1e20)
    guarantees.test_largest_fp16_values_stay_finite("cpu")
    for axis in range(3):
        guarantees.test_strides_that_reach_past_32_bits("cpu", axis)
    assert emulated_gpu.has_run("sm90_forward.*_fp8$")


@pytest.mark.parametrize("step", ["pages of 16", "scales by token"])
def test_a_mixed_batch_over_pages(emulated_gpu, step):
    for batch in ("mixed", "mostly empty"):
        ServedInFp8(step_of(step, "cpu", BF16, **BATCHES[batch])).check()
    assert emulated_gpu.has_run("sm90_forward.*_fp8_dequant_paged", "dequantize", "sm80_decode")


def test_rows_that_tma_cannot_read_are_widened(emulated_gpu):
    check_fp8(CASE.but(dim=37), ("sequence", 2, "head"))
    assert emulated_gpu.has_run("dequantize", "sm90_forward") and not emulated_gpu.has_run(".*fp8")


@pytest.mark.sweep
@pytest.mark.parametrize(("kernel", "problem"), with_their_problems(FOR_FP8), ids=name_of)
def test_every_kernel(emulated_gpu, kernel, problem, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel.name)
    check_kernel(kernel, problem, "cpu")
    assert kernel.name in emulated_gpu.launched


@pytest.mark.sweep
@pytest.mark.usefixtures("emulated_gpu")
@pytest.mark.parametrize("step", WIDENED_STEPS)
def test_caches_under_widened_queries(step):
    ServedInFp8(step_of(step, "cpu", BF16)).check()


@pytest.mark.sweep
@pytest.mark.usefixtures("emulated_gpu")
@pytest.mark.parametrize(
    "fields",
    [
        *CORNERS.values(),
        *({"values": x} for x in HARD_VALUES),
        *({"scale": x} for x in (0.0, -1.0)),
    ],
    ids=str,
)
def test_corners_and_hard_values(fields):
    check_fp8(CASE.but(**fields))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["needle", "sink"])
def test_one_key_among_128k(emulated_gpu, kind):
    check_long_row("cpu", kind)
    assert emulated_gpu.has_run("sm90_forward.*_fp8$")
