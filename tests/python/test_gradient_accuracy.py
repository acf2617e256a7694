"""The backward pass against the accuracy rules: shapes, rules of visibility and hard values."""

import itertools

import pytest
import torch

from harness import gpt2
from harness.accuracy import GRADIENTS, check_gradients, expect_none, naming
from harness.cases import HARD_VALUES, KINDS, Case, head_dimensions, packing, whole_number_scores
from harness.generated import for_generated_cases


@pytest.mark.parametrize("seed", [pytest.param(2, marks=pytest.mark.quick), 3, 4])
def test_generated_cases(target, seed):
    for_generated_cases(check_gradients, *target, seed, 18)


@pytest.mark.parametrize(
    "extra", [None, "deterministic", pytest.param("with_dlse", marks=pytest.mark.quick), "fp32_out"]
)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(target, kind, extra):
    fields = {None: {}, "fp32_out": {"out_dtype": torch.float32}}.get(extra, {extra: True})
    check_gradients(Case(*target, **KINDS[kind], **fields))


@pytest.mark.parametrize(
    "kind", ["dense", pytest.param("causal", marks=pytest.mark.quick), "packed"]
)
@pytest.mark.parametrize("values", [*HARD_VALUES, "low", "high"])
def test_hard_values(target, values, kind):
    check_gradients(Case(*target, values=values, **KINDS[kind]))


@pytest.mark.parametrize("layer", gpt2.LAYERS)
def test_gpt2s_activations(target, layer):
    heads = slice(layer % 3, None, 3) if target[0] == "cpu" else slice(None)
    inputs = [x[:, :, heads].to(*target) for x in gpt2.activations()[layer]]
    batch, tokens, heads, _ = inputs[0].shape
    case = Case(*target, batch, tokens, tokens, heads, heads, causal=True, values=f"layer {layer}")
    check_gradients(case, case.tensors(inputs))


TRAPS = {
    "one query with one key": {"batch": 1, "queries": 1, "keys": 1, "causal": True},
    "many queries on one key": {"causal": True} | packing([700, 129, 300], [1, 1, 1]),
    "keys without queries": {"causal": True} | packing([0, 140, 0, 0], [300, 140, 1, 129]),
    "a low LSE and a ragged tile": {"values": "low", "queries": 131, "keys": 77},
}


@pytest.mark.quick
@pytest.mark.parametrize("trap", TRAPS)
def test_where_other_kernels_gave_nan_or_hung(target, trap):
    on_gpu = itertools.product((64, 128, 256, 512), (False, True))
    for dim, deterministic in on_gpu if target[0] == "cuda" else [(64, False)]:
        case = Case(*target, dim=dim, deterministic=deterministic, **TRAPS[trap])
        tensors = case.tensors()
        assert case.values != "low" or tensors[4].max() < -100
        check_gradients(case, tensors)


@pytest.mark.parametrize("dim", [40, 128, 158, 512])
@pytest.mark.parametrize("way", ["plain", "deterministic", "masked"])
def test_fp32_gradients_where_most_rows_see_one_key(device, way, dim):
    """In such a row dout.v and delta must cancel, or their roundings outweigh the other rows."""
    case = Case(device, torch.float32, 1, heads=1, kv_heads=1, dim=dim, value_dim=dim)
    if way == "masked":
        mask = torch.zeros(1, 1, 600, 100, dtype=torch.bool, device=device)
        mask[..., 7] = mask[:, :, 0] = True
        check_gradients(case.but(queries=600, keys=100, mask=mask))
    else:
        check_gradients(case.but(**packing([600, 1], [1, 225]), deterministic=way != "plain"))


@pytest.mark.parametrize("residue", [pytest.param(0, marks=pytest.mark.quick), *range(1, 9)])
def test_head_dimensions(target, residue):
    case = Case(*target, batch=1, queries=70, keys=140, causal=True, deterministic=residue % 2 == 1)
    for dim, value_dim in head_dimensions()[residue::9]:
        check_gradients(case.but(dim=dim, value_dim=value_dim))


@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("group", [1, 2, 3, 4, 7, 8, 12, 16, 31, 32])
def test_head_groups(target, group, kv_heads):
    """With few tiles of keys, a group's heads are shared out among processors."""
    case = Case(*target, batch=1, heads=group * kv_heads, kv_heads=kv_heads, causal=True)
    if kv_heads == 1:
        check_gradients(case.but(queries=200, keys=260, dim=128))
        check_gradients(case.but(queries=3, keys=50, deterministic=True))
    else:
        check_gradients(case.but(**packing([70, 0, 9], [130, 5, 0], lead=1, tail=3), dim=40))


@pytest.mark.parametrize(
    "scale", [0.0, pytest.param(-0.125, marks=pytest.mark.quick), -3.0, 1.0, 1e-30]
)
@pytest.mark.parametrize("kind", ["dense", "packed"])
def test_any_scale(target, scale, kind):
    check_gradients(Case(*target, scale=scale, **KINDS[kind]))


LONG = {
    "queries": {"queries": 70_000, "keys": 9, "heads": 1},
    "keys": {"queries": 9, "keys": 300_000, "heads": 1},
    "group": {"queries": 5000, "keys": 40, "heads": 16},
}


@pytest.mark.parametrize("dout_offset", [0.0, 1.0])
@pytest.mark.parametrize("along", LONG)
def test_very_long_sums(target, along, dout_offset):
    """With an offset, all terms of dv have one sign, so one running sum would drift."""
    dim = 16 if target[0] == "cpu" else 64
    case = Case(*target, batch=1, kv_heads=1, dim=dim, dout_offset=dout_offset, **LONG[along])
    check_gradients(case)
    if case.device == "cuda":
        check_gradients(case.but(deterministic=True, dim=128))


@pytest.mark.parametrize("causal", [False, True])
def test_an_lse_from_a_longer_row(target, causal):
    """As in ring attention: each block of keys gives its part. Some rows see none of a block."""
    case = Case(*target, queries=300, keys=400, causal=causal, with_dlse=True)
    q, k, v, *given = case.tensors()
    for start, end in [(0, 150), (150, 399), (399, 400)]:
        block = case.but(keys=end - start, query_position=100 - start)
        check_gradients(block, [q, k[:, start:end], v[:, start:end], *given], whole_rows=False)


@pytest.mark.quick
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("largest", [1e5, 1e7, 1e10, 1e20, 3e38])
def test_huge_scores_give_finite_weights(target, largest, sign):
    """Weights of at most 1 bound each gradient. Where that bound fits the dtype, it must hold."""
    for case, inputs in whole_number_scores(Case(*target, causal=True), sign * largest):
        q, k, v, out, lse, dout, _ = case.tensors(inputs)
        dout *= 2**-12
        terms = case.queries * case.heads
        dv_bound = terms * dout.abs().max().item()
        dweight = 2 * dout.float().abs().sum(-1).max().item() * v.abs().max().item()
        dk_bound = terms * dweight * abs(case.scale) * q.max().item()
        gradients = case.backward(q, k, v, out, lse, dout, None)
        for name, got, bound in zip(
            GRADIENTS, gradients, (dk_bound, dk_bound, dv_bound), strict=True
        ):
            if bound < torch.finfo(case.dtype).max:
                with naming(case):
                    expect_none(~(got.abs() <= bound), f"{name} is not within {bound:.3g}", got)


@pytest.mark.quick
def test_huge_scores_from_normal_numbers(target):
    case = Case(*target, causal=True)
    q, k, v = case.inputs()
    *tensors, dout, _ = case.tensors((q * 1e4, k * 1e4, v))
    for name, got in zip(GRADIENTS, case.backward(*tensors, dout * 2**-6, None), strict=True):
        with naming(case):
            expect_none(~got.isfinite(), f"{name} is not finite", got)
