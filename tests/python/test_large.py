"""Sizes past 16 and 32 bits. Where the reference would not fit, it judges slices."""

import pytest
import torch

from harness.accuracy import check, expect_same_bits, naming
from harness.c_call import Call, view_of
from harness.cases import MANY, Case, packing
from harness.huge import FAR, far_strides, normal_on_gpu, reserve


@pytest.mark.parametrize("what", MANY)
def test_counts_above_65535(device, what):
    check(Case(device, torch.bfloat16, queries=2, keys=3, dim=8, causal=True).but(**MANY[what]))


@pytest.mark.parametrize("values", ["normal", "offset", "rising", "sink"])
def test_very_long_rows(target, values):
    shape = {"batch": 1, "queries": 9, "keys": 300_000, "heads": 1, "kv_heads": 1, "dim": 16}
    check(Case(*target, **shape, values=values))


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.alone
def test_strides_that_reach_past_32_bits(device, axis):
    case = Case(device, torch.bfloat16, queries=40, keys=40, heads=2, dim=16, causal=True)
    inputs = case.inputs()
    strides = far_strides(inputs[0], axis)
    memory = reserve(FAR, device)
    far = [memory.as_strided(x.shape, strides, 8192 * i).copy_(x) for i, x in enumerate(inputs)]
    out = reserve(FAR, device).as_strided(case.out_shape, strides).fill_(torch.nan)
    call = Call(case, far)
    call.problem.out = view_of(out)
    call.provide_workspace()
    _, lse = call.results()
    with naming(case):
        expect_same_bits((out.contiguous(), lse), check(case, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["batch", "unaligned", "packed", "one sequence"])
@pytest.mark.alone
def test_more_than_2_to_the_31_elements(form):
    """The same 8,300 sequences of 256 tokens, presented in each way."""
    count, tokens = 8300, 256
    shape = torch.Size([count, tokens, 8, 128])
    assert shape.numel() > 2**31
    inputs = [normal_on_gpu(shape, seed, shift=int(form == "unaligned")) for seed in range(3)]
    case = Case("cuda", torch.bfloat16, causal=True)
    if form in ("batch", "unaligned"):
        out, lse = case.run(*inputs)
    else:
        whole = case.but(**packing([tokens] * count) if form == "packed" else {"chunk": tokens})
        out, lse = whole.run(*(x.flatten(0, 1)[None] for x in inputs))
        out, lse = out.view(shape), lse.view(8, count, tokens).transpose(0, 1)
    for first in (0, 2**30 // shape[1:].numel() - 1, 2**31 // shape[1:].numel() - 1, count - 2):
        part = slice(first, first + 2)
        with naming(f"sequences {first} and {first + 1}"):
            check(case, [x[part] for x in inputs], (out[part], lse[part]))


@pytest.mark.gpu
def test_a_million_tokens_in_linear_memory():
    case = Case("cuda", torch.bfloat16, causal=True)
    q, k, v = (normal_on_gpu(torch.Size([1, 2**20, 1, 64]), seed) for seed in range(3))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = case.run(q, k, v)
    workspace = torch.cuda.max_memory_allocated() - before - out.nbytes - lse.nbytes
    at_a_quarter = case.plan(*(x[:, : 2**18] for x in (q, k, v))).workspace_bytes
    assert workspace < at_a_quarter + 2**21 < 2**24  # the allocator rounds up
    for first in (0, 700_001, 2**20 - 32):
        rows = slice(first, first + 32)
        check(case.but(query_position=first), (q[:, rows], k, v), (out[:, rows], lse[..., rows]))
