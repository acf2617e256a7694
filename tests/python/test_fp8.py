"""Attention on FP8 inputs: its results."""

import pytest
import torch

import cattn
from harness import gpt2
from harness.accuracy import relative_l2
from harness.cases import CORNERS, HARD_VALUES, KINDS, Case
from harness.fp8 import (
    SCALES,
    STEPS,
    WIDENED_STEPS,
    ServedInFp8,
    check_fp8,
    check_kernel,
    check_long_row,
    check_padding_has_no_effect,
    check_unused_scales_of_one_block,
    judge,
    narrow_inputs,
    run,
    step_of,
    with_their_problems,
)
from harness.kernels import FOR_FP8, force, name_of
from harness.layouts import LAYOUTS, lay_out
from harness.modifiers import Pattern
from harness.quantizing import per_tensor, with_outliers

BF16, FP16 = torch.bfloat16, torch.float16
USABLE = [kernel for kernel in FOR_FP8 if kernel.is_usable]


@pytest.mark.parametrize("scales", [*SCALES, (64, "head", 64), ("sequence", 1, "tensor")], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_batch_and_of_scale(device, kind, scales):
    check_fp8(Case(device, BF16, **KINDS[kind]), scales)


@pytest.mark.quick
@pytest.mark.parametrize(("dtype", "out_dtype"), [(FP16, None), (BF16, torch.float32)], ids=str)
def test_other_outputs(device, dtype, out_dtype):
    check_fp8(Case(device, dtype, causal=True, sinks=Pattern(), out_dtype=out_dtype))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_an_fp32_output_changes_only_the_last_rounding(device, dtype):
    inputs = Case(device, dtype, queries=70, keys=90).inputs()
    bias, quantized = torch.randn(70, 90).to(device, dtype), cattn.quantize(*inputs)
    wide = cattn.attention(*quantized, bias=bias, out_dtype=torch.float32)
    assert torch.equal(wide.to(dtype), cattn.attention(*quantized, bias=bias))


@pytest.mark.parametrize("corner", CORNERS)
def test_corners(device, corner):
    check_fp8(Case(device, BF16, **CORNERS[corner]), ("sequence", 2, 2))


@pytest.mark.parametrize("values", HARD_VALUES)
def test_hard_values(device, values):
    check_fp8(Case(device, BF16, values=values))


@pytest.mark.parametrize("scale", [0.0, -0.3, 1e-30])
def test_any_scale(device, scale):
    check_fp8(Case(device, BF16, scale=scale, causal=True))


@pytest.mark.parametrize(
    "dims", [(1, 1), (30, 200), (128, 128), (192, 128), (256, 256), (511, 9), (512, 512)]
)
def test_head_dimensions(device, dims):
    check_fp8(Case(device, BF16, 1, 70, 140, dim=dims[0], value_dim=dims[1]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    case = Case(device, BF16, queries=70, keys=90)
    quantized, exact = narrow_inputs(case, 4)
    moved = [
        x._replace(data=lay_out(x.data, LAYOUTS[layout]), scale=lay_out(x.scale, LAYOUTS[layout]))
        for x in quantized
    ]
    judge(case, exact, run(case, moved))


def test_modifiers(device):
    modifiers = {"mask": Pattern("tiles"), "bias": Pattern(axes="hqk"), "alibi": Pattern()}
    check_fp8(Case(device, BF16, **modifiers, softcap=5.0, dropout=0.2))


def test_padding_has_no_effect(device):
    check_padding_has_no_effect(device, BF16)
    check_unused_scales_of_one_block(device)


def test_nan_reaches_the_rows_that_it_touches(device):
    case = Case(device, BF16, batch=3)
    (q, k, v), _ = narrow_inputs(case, 1)
    q.data[0, 5, 1, 7] = k.data[1, 200, 0, 3] = v.data[2, 0, 1, 9] = torch.nan
    wanted = torch.zeros(case.out_shape, dtype=torch.bool, device=device)
    wanted[0, 5, 1] = wanted[1, :, :2] = wanted[2, :, 2:, 9] = True
    assert torch.equal(run(case, (q, k, v))[0].isnan(), wanted)


def test_a_block_may_have_a_scale_of_zero(device):
    case = Case(device, BF16, causal=True)
    quantized, exact = narrow_inputs(case, 16)
    for x, values in zip(quantized, exact, strict=True):
        x.scale[..., 1], values[:, 16:32] = 0, 0
    judge(case, exact, run(case, quantized))


@pytest.mark.parametrize("scales", [1, "sequence"])
@pytest.mark.parametrize("step", STEPS | WIDENED_STEPS)
def test_caches(device, step, scales):
    ServedInFp8(step_of(step, device, BF16 if scales == 1 else FP16), scales).check()


@pytest.mark.parametrize("kind", ["needle", "sink"])
def test_one_key_among_128k(device, kind):
    check_long_row(device, kind)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("block", [1, None])
def test_rotation_halves_the_error_on_outliers(device, dim, block):
    generator = torch.Generator().manual_seed(dim)
    shapes = [(1, tokens, 1, dim) for tokens in (2048, 16384, 16384)]
    inputs = [with_outliers(shape, generator).to(device, BF16) for shape in shapes]
    q, k, v = (x[0, :, 0].float() for x in inputs)
    exact = torch.cat([(rows @ k.T * dim**-0.5).softmax(-1) @ v for rows in q.split(256)])
    ways = cattn.quantize(*inputs, rotate=True, block=block), map(per_tensor, inputs)
    rotated, plain = (relative_l2(cattn.attention(*x)[0, :, 0], exact.double()) for x in ways)
    assert rotated <= plain / 2


@pytest.mark.parametrize("layer", gpt2.LAYERS)
def test_activations(device, layer):
    inputs = [x[:, :500].to(device, BF16) for x in gpt2.activations()[layer]]
    case = Case(device, BF16, 1, 500, 500, 6, 6, causal=True, values=f"layer {layer}")
    check_fp8(case, 1, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "problem"), with_their_problems(USABLE), ids=name_of)
def test_every_fp8_kernel(kernel, problem, monkeypatch):
    force(kernel, monkeypatch)
    check_kernel(kernel, problem, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", USABLE[:1], ids=name_of)
def test_an_fp8_kernel_is_never_chosen_for_wider_inputs(kernel, monkeypatch):
    case = kernel.case
    assert "fp8" in cattn.plan(*cattn.quantize(*case.inputs())).kernel
    assert "fp8" not in case.plan(*case.inputs()).kernel
    force(kernel, monkeypatch)
    with pytest.raises(NotImplementedError, match="only FP8"):
        case.run(*case.inputs())
