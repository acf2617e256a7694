"""Masks, biases, soft caps, ALiBi, sinks and dropout against the accuracy rules, in both passes."""

import itertools

import pytest
import torch

from harness.accuracy import expect_same_bits, naming
from harness.cases import HARD_VALUES, KINDS, Case
from harness.generated import for_generated_cases, modified_cases
from harness.modifiers import OPTIONS, SINGLES, TOGETHER
from harness.passes import check_passes, run_passes


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(target, option):
    """The keys are a multiple of 8, so the rows of a 16-bit bias are aligned to 16 bytes."""
    check_passes(Case(*target, keys=328, **OPTIONS[option]))


@pytest.mark.parametrize(
    "kind", [pytest.param("causal", marks=pytest.mark.sweep), "window", "padded", "packed"]
)
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_with_each_kind(one_target, option, kind):
    check_passes(Case(*one_target, with_dlse=True, **KINDS[kind], **OPTIONS[option]))


@pytest.mark.parametrize("dim", [pytest.param(128, marks=pytest.mark.sweep), 256])
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_with_wide_heads(one_target, option, dim):
    check_passes(Case(*one_target, batch=1, queries=200, keys=264, dim=dim, **OPTIONS[option]))


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["causal", "packed"])
def test_all_together(target, kind):
    check_passes(Case(*target, with_dlse=True, **KINDS[kind], **TOGETHER))


PAIRS = [
    pair
    for pair in itertools.combinations(SINGLES, 2)
    if SINGLES[pair[0]].keys() != SINGLES[pair[1]].keys() and "fp32_bias" not in pair
]


@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
def test_each_pair(one_target, pair):
    check_passes(Case(*one_target, batch=1, keys=272, **SINGLES[pair[0]], **SINGLES[pair[1]]))


@pytest.mark.parametrize(("dim", "value_dim"), [(1, 17), (7, 100), (96, 96), (192, 128), (250, 30)])
def test_head_dimensions(one_target, dim, value_dim):
    check_passes(Case(*one_target, batch=1, dim=dim, value_dim=value_dim, **TOGETHER))


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (3, 1), (14, 2), (32, 1)])
@pytest.mark.parametrize("queries", [1, 5, 77])
def test_head_groups(one_target, heads, kv_heads, queries):
    """The heads of a group share their keys, but no mask, bias, slope, sink or dropped weight."""
    per_head = TOGETHER | SINGLES["mask"] | SINGLES["additive_mask"]
    check_passes(Case(*one_target, queries=queries, heads=heads, kv_heads=kv_heads, **per_head))


@pytest.mark.parametrize("values", HARD_VALUES)
@pytest.mark.parametrize("option", ["additive_mask", "softcap", "together"])
def test_hard_values(one_target, option, values):
    check_passes(Case(*one_target, batch=1, values=values, **OPTIONS[option]))


@pytest.mark.parametrize("scale", [0.0, -0.125, 1e-20])
@pytest.mark.parametrize("option", ["bias", "alibi", "softcap", "together"])
def test_any_scale(one_target, option, scale):
    """A kernel that divides the bias by the scale, to apply that later, fails here."""
    check_passes(Case(*one_target, batch=1, keys=200, scale=scale, **OPTIONS[option]))


@pytest.mark.parametrize("option", ["sinks", "together"])
def test_fp32_output(device, option):
    check_passes(Case(device, torch.bfloat16, out_dtype=torch.float32, **OPTIONS[option]))


@pytest.mark.parametrize("option", ["bias", "together"])
def test_without_the_gradients_of_bias_and_sinks(one_target, option):
    check_passes(Case(*one_target, keys=328, with_dbias=False, **OPTIONS[option]))


@pytest.mark.parametrize("kind", ["padded", "packed"])
@pytest.mark.parametrize("option", OPTIONS)
def test_python_gives_the_bits_of_the_c_call(device, option, kind):
    case = Case(device, torch.bfloat16, deterministic=True, **KINDS[kind], **OPTIONS[option])
    results, gradients = run_passes(case)
    tensors = case.tensors()
    with naming(case):
        expect_same_bits(tensors[3:5], results)
        expect_same_bits(case.backward(*tensors), gradients)


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.quick), 1, 2, 3])
def test_generated_cases(target, seed):
    seed += 10 * torch.finfo(target[1]).bits + (target[1] == torch.float16) * 5
    for_generated_cases(check_passes, *target, seed, 12, modified_cases)
