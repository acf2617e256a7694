"""The forward pass against the accuracy rules: shapes, rules of visibility and hard values."""

import pytest
import torch

from harness.accuracy import check, expect_none, naming
from harness.cases import HARD_VALUES, KINDS, Case, head_dimensions, whole_number_scores
from harness.generated import for_generated_cases


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.quick), 1, 2])
def test_generated_cases(target, seed):
    for_generated_cases(check, *target, seed, 30)


@pytest.mark.parametrize(
    "kind",
    [
        "dense",
        pytest.param("causal", marks=pytest.mark.quick),
        pytest.param("window", marks=pytest.mark.quick),
        "padded",
        "packed",
    ],
)
@pytest.mark.parametrize("values", ["normal", *HARD_VALUES])
def test_hard_values(target, values, kind):
    check(Case(*target, values=values, **KINDS[kind]))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("values", ["normal", *HARD_VALUES])
def test_long_rows_beside_cudnn(target, values, causal):
    shape = {"batch": 1, "queries": 1100, "keys": 1100, "heads": 2, "kv_heads": 2}
    check(
        Case(*target, **shape, dim=128 if causal else 64, causal=causal, values=values), cudnn=True
    )


@pytest.mark.parametrize(("dim", "value_dim"), [(96, 96), (192, 128), (256, 256)])
def test_wide_heads_beside_cudnn(target, dim, value_dim):
    case = Case(*target, queries=520, keys=520, dim=dim, value_dim=value_dim, causal=True)
    check(case, cudnn=True)


@pytest.mark.parametrize("residue", [pytest.param(0, marks=pytest.mark.quick), 1, 2, 3, 4])
def test_head_dimensions(target, residue):
    case = Case(*target, batch=1, queries=70, keys=140, causal=True)
    for dim, value_dim in head_dimensions()[residue::5]:
        check(case.but(dim=dim, value_dim=value_dim))


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (3, 1), (14, 2), (16, 1), (130, 1)])
@pytest.mark.parametrize("queries", [1, 5, 77])
def test_head_groups(target, heads, kv_heads, queries):
    check(Case(*target, queries=queries, heads=heads, kv_heads=kv_heads, causal=True))


@pytest.mark.parametrize("scale", [0.0, -0.125, -3.0, 1.0, 1e-30])
@pytest.mark.parametrize(
    "kind", ["dense", "causal", pytest.param("packed", marks=pytest.mark.quick)]
)
def test_any_scale(target, scale, kind):
    check(Case(*target, scale=scale, **KINDS[kind]))


@pytest.mark.quick
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("largest", [1e3, 1e5, 1e7, 1e10, 1e20, 3e38])
def test_huge_scores(target, largest, sign):
    for case, inputs in whole_number_scores(Case(*target, causal=True), sign * largest):
        check(case, inputs)


@pytest.mark.quick
def test_huge_scores_from_normal_numbers(target):
    case = Case(*target, causal=True, values="huge")
    q, k, v = case.but(values="normal").inputs()
    check(case, (q * 1e4, k * 1e4, v))
    check(case.but(scale=100.0), (q * 1e4, k * 1e4, v))


@pytest.mark.quick
@pytest.mark.parametrize("keys", [3, 20000])
def test_largest_fp16_values_stay_finite(device, keys):
    case = Case(device, torch.float16, batch=1, queries=70, keys=keys, dim=32)
    q, k, v = case.inputs()
    v[..., 0], v[..., 1], v[..., 2:] = 65504, -65504, 50000 + 2000 * v[..., 2:].clamp(-4, 4)
    check(case, (q, k, v))


@pytest.mark.quick
@pytest.mark.parametrize("keys", range(2, 9))
def test_rounded_weights_do_not_overflow_fp16(device, keys):
    """Weights that are rounded to 16 bits can add up to more than 1."""
    case = Case(device, torch.float16, batch=4, queries=1000, keys=keys, dim=16)
    q, k, v = case.inputs()
    v[..., ::2], v[..., 1::2] = 65504, -65504
    check(case, (q, k, v))


@pytest.mark.quick
@pytest.mark.parametrize("value", [torch.inf, -torch.inf])
def test_an_infinite_value_does_not_come_out_finite(target, value):
    case = Case(*target, keys=5)
    q, k, v = case.inputs()
    v[:, 3, :, 7] = value
    out, _ = case.run(q * 0.5, k, v)
    with naming(case):
        expect_none(out[..., 7].isfinite(), "out hides an infinity", out[..., 7])
        assert out[..., :7].isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_fp32_output_keeps_more_bits(device, kind):
    case = Case(device, torch.bfloat16, out_dtype=torch.float32, **KINDS[kind])
    out, _ = check(case)
    with naming(case):
        assert (out != out.bfloat16()).sum() > 0.9 * (out != 0).sum()
