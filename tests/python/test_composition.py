"""What a cache takes, every call takes: the widest keys, mixed dtypes and int64, in both passes."""

import pytest
import torch

from harness.accuracy import check_both_passes, expect_same_bits, naming
from harness.caches import BATCHES, Served, Step, left_padding
from harness.cases import FIVE_SEQUENCES, KINDS, Case
from harness.generated import composed_cases, for_generated_cases
from harness.modifiers import TOGETHER, Pattern
from harness.passes import check_passes

PROBLEMS = KINDS | {"modified": TOGETHER, "one query": {"queries": 1, "keys": 700}}
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@pytest.mark.parametrize("problem", PROBLEMS)
def test_576_columns(target, problem):
    case = Case(*target, **PROBLEMS[problem]).but(heads=2, kv_heads=1, dim=576, value_dim=512)
    check_passes(case.but(dim=523, value_dim=24) if problem == "window" else case)


@pytest.mark.parametrize("kv_dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_fp32_queries_over_16_bit_keys_and_values(problem, kv_dtype):
    check_passes(Case("cpu", torch.float32, kv_dtype=kv_dtype, **PROBLEMS[problem]))


def test_a_16_bit_gradient_that_cancels_keeps_its_fp32_bound():
    """One element of dV is small enough for its error in fp32 to pass a rounding to bf16."""
    shape = {"batch": 1, "queries": 191, "keys": 1, "heads": 6, "kv_heads": 1, "dim": 570}
    rules = {"scale": 0.2, "chunk": 1, "query_position": 0, "kv_dtype": torch.bfloat16}
    check_both_passes(Case("cpu", torch.float32, value_dim=512, seed=61, **shape, **rules))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("axes", ["bhqk", "hk"])
def test_modifiers_in_any_float_dtype(target, axes, dtype):
    per_head = Pattern(axes="h", dtype=dtype)
    bias = Pattern(axes=axes, dtype=dtype)
    check_passes(Case(*target, causal=True, bias=bias, alibi=per_head, sinks=per_head))


@pytest.mark.parametrize("batch", FIVE_SEQUENCES)
def test_int64_gives_the_bits_of_int32(one_target, batch):
    case = Case(*one_target, causal=True, deterministic=True, **FIVE_SEQUENCES[batch])
    wide, tensors = case.but(index_dtype=torch.int64), case.tensors()
    with naming(wide):
        expect_same_bits(wide.run(*tensors[:3]), tensors[3:5])
        expect_same_bits(wide.backward(*tensors), case.backward(*tensors))


@pytest.mark.parametrize("form", ["packed", "left padded"])
@pytest.mark.parametrize("page", [16, None])
def test_int64_gives_the_bits_of_int32_over_a_cache(one_target, page, form):
    step = Step(*one_target, **BATCHES["mixed"], form=form, page=page, cache_rows=not page)
    step = step.but(k_starts=left_padding(step.keys), poison=True)
    with naming(step):
        expect_same_bits(Served(step.but(index_dtype=torch.int64)).check(), Served(step).run())


@pytest.mark.parametrize("seed", [0, 1])
def test_generated_cases(target, seed):
    for_generated_cases(check_both_passes, *target, seed, 10, composed_cases)
