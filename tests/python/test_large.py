"""Sizes past 16 and 32 bits. Where the reference would not fit, it judges slices."""

import mmap

import pytest
import torch

from harness.accuracy import check, expect_same_bits, naming
from harness.c_call import Call, view_of
from harness.cases import Case, packing

MAP_NORESERVE = 0x4000


@pytest.fixture(autouse=True)
def release_gpu_memory():
    yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@pytest.mark.parametrize(
    "fields",
    [
        {"batch": 66000, "heads": 1, "kv_heads": 1},
        {"batch": 1, "heads": 66000, "kv_heads": 66000},
        {"batch": 1, "heads": 66000, "kv_heads": 1},
        {"heads": 1, "kv_heads": 1} | packing([2, 0, 1] * 22000, [3, 1, 2] * 22000),
    ],
    ids=["batch", "heads", "group", "sequences"],
)
def test_counts_above_65535(device, fields):
    check(Case(device, torch.bfloat16, queries=2, keys=3, dim=8, causal=True).but(**fields))


@pytest.mark.parametrize("values", ["normal", "offset"])
def test_very_long_rows(target, values):
    shape = {"batch": 1, "queries": 9, "keys": 300_000, "heads": 1, "kv_heads": 1, "dim": 16}
    check(Case(*target, **shape, values=values))


def reserve(elements, device):
    """On the host, pages that are never touched cost nothing."""
    if device == "cuda":
        return torch.empty(elements, dtype=torch.bfloat16, device=device)
    pages = mmap.mmap(-1, 2 * elements, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=torch.bfloat16)


@pytest.mark.parametrize("axis", range(4))
def test_strides_that_reach_past_32_bits(device, axis):
    case = Case(device, torch.bfloat16, queries=40, keys=40, heads=2, dim=16, causal=True)
    inputs = case.inputs()
    strides = list(inputs[0].stride())
    strides[axis] = (2**32 // (case.out_shape[axis] - 1) // 4096 + 1) * 4096
    memory = reserve(2**32 + 2**20, device)
    far = [memory.as_strided(x.shape, strides, 8192 * i).copy_(x) for i, x in enumerate(inputs)]
    out = reserve(2**32 + 2**20, device).as_strided(case.out_shape, strides).fill_(torch.nan)
    call = Call(case, far)
    call.problem.out = view_of(out)
    call.provide_workspace()
    _, lse = call.results()
    with naming(case):
        expect_same_bits((out.contiguous(), lse), check(case, inputs))


def normal_on_gpu(shape, seed, shift=0):
    generator = torch.Generator("cuda").manual_seed(seed)
    memory = torch.empty(shape.numel() + shift, dtype=torch.bfloat16, device="cuda")
    return memory.normal_(generator=generator)[shift:].view(shape)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["batch", "unaligned", "packed", "one sequence"])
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
    assert torch.cuda.max_memory_allocated() - before < out.nbytes + lse.nbytes + 2**23
    for first in (0, 700_001, 2**20 - 32):
        rows = slice(first, first + 32)
        check(case.but(query_position=first), (q[:, rows], k, v), (out[:, rows], lse[..., rows]))
