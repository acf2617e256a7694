"""The judge of large problems takes cattn's own arguments, passes its results, and fails others."""

import math

import pytest
import torch

import cattn
from harness.caches import BATCHES, FP8, LATENT, Served, Step, left_padding
from harness.cases import KINDS, Case
from harness.fp8 import SCALES, narrow_inputs, without_batch
from harness.modifiers import OPTIONS, Pattern
from oracle import Problem, SampledBackward, SampledForward, sampled

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def problem_of(*tensors, **options):
    known = {name: x for name, x in options.items() if name in Problem.__dataclass_fields__}
    return Problem(*tensors, **known)


def expect_only_right(judge, out, lse):
    assert judge.ratio(out, lse) <= 1
    assert min(judge.ratio(out * 1.25), judge.ratio(out, lse + 0.5)) > 1
    assert judge.ratio(out * math.nan) == judge.ratio(out[..., 1:]) == math.inf


CASES = KINDS | OPTIONS
CASES |= {f"bias of {x}": {"bias": Pattern(axes=x)} for x in ("qk", "bk", "hk", "hq")}
CASES["packed, learned"] = KINDS["packed"] | {"bias": Pattern(axes="hqk"), "sinks": Pattern()}
CASES["chunks"] = {"chunk": 50, "query_position": 20}


@DTYPES
@pytest.mark.parametrize("name", CASES)
def test_both_passes(name, dtype, monkeypatch):
    if dtype == torch.float32:  # as for long sequences
        monkeypatch.setitem(sampled.SCORES_AT_ONCE, "cpu", 1)
    case = Case("cpu", dtype, **CASES[name])
    *inputs, out, lse, dout, _ = tensors = case.tensors()
    gradients, options = case.backward(*tensors), case.options()
    for learned in {"bias", "sinks"} & set(options):
        options[learned] = options[learned].clone().requires_grad_()
    problem = problem_of(*inputs, **options)
    expect_only_right(SampledForward(problem), out, lse)
    judge = SampledBackward(problem, dout)
    assert judge.ratio(gradients) <= 1
    for i, right in enumerate(gradients):
        wrong = right * 1.5 + (i == 3)  # a bias that is the same for all keys has a gradient of 0
        assert judge.ratio([*gradients[:i], wrong, *gradients[i + 1 :]]) > 1


STEPS = {
    "pages": BATCHES["mixed"] | {"window": (70, 0), "alibi": "sequence", "sinks": True},
    "rows": BATCHES["mixed"] | {"page": None, "cache_rows": True, "form": "left padded"},
    "left padding": BATCHES["decode"] | {"page": None, "k_starts": left_padding(range(6))},
    "trees": BATCHES["drafts"] | {"tree": 8},
    "masks": BATCHES["mixed"] | OPTIONS["mask"] | OPTIONS["bias"] | OPTIONS["block_mask"],
    "latent": BATCHES["decode"] | LATENT,
    **{
        f"scales by {x}": BATCHES["prefill"] | {"cache_dtype": FP8, "scales": x}
        for x in ("number", "head", "sequence", "page", 4)
    },
}


@DTYPES
@pytest.mark.parametrize("name", STEPS)
def test_caches(name, dtype):
    served = Served(Step("cpu", dtype, poison=True, **STEPS[name]))
    given = served.arguments | served.quantized_caches()
    problem = problem_of(k=given["k_cache"], v=given["v_cache"], **given)
    expect_only_right(SampledForward(problem), *served.run())


@pytest.mark.parametrize("kind", ["causal", "packed"])
@pytest.mark.parametrize("scales", SCALES)
def test_fp8_queries(scales, kind):
    case = Case("cpu", torch.bfloat16, **KINDS[kind])
    inputs, _ = narrow_inputs(case, scales)
    inputs = [*map(without_batch, inputs)] if case.packed else inputs
    attend = cattn.packed_attention if case.packed else cattn.attention
    results = attend(*inputs, **case.options(), return_lse=True)
    expect_only_right(SampledForward(problem_of(*inputs, **case.options())), *results)
