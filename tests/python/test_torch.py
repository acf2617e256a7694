"""The PyTorch layer: tensors that are more than their memory, and offsets."""

import sys
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import cattn
from cattn.torch import direct, layer
from harness.accuracy import check, expect_same_bits
from harness.cases import KINDS, Case
from harness.layouts import LAYOUTS, lay_out

SMALL = Case("cpu", torch.float32, queries=5, keys=9)


def with_one_changed(inputs, change):
    for i, name in enumerate("qkv"):
        yield name, [*inputs[:i], change(inputs[i]), *inputs[i + 1 :]]


@pytest.mark.parametrize("kind", KINDS)
def test_each_way_of_borrowing(device, kind, lending):
    case = Case(device, torch.float16, **KINDS[kind])
    out, lse = check(case, [lay_out(x, LAYOUTS["sliced"]) for x in case.inputs()])
    assert type(out) is type(lse) is torch.Tensor and out.is_contiguous() and lse.is_contiguous()


def test_without_inductors_allocators(device, monkeypatch, change_library):
    for name in ("_empty_strided_cpu", "_empty_strided_cuda"):
        monkeypatch.delattr(torch._C._dynamo.guards, name, raising=False)
    change_library(allocators=direct._Allocators())
    check(Case(device, torch.bfloat16, **KINDS["packed"]))


def test_the_output_is_an_ordinary_tensor(device):
    case = Case(device, torch.bfloat16)
    inputs = case.inputs()
    with torch.device("meta"):
        out = cattn.attention(*inputs, deterministic=True)
    expect_same_bits([out], case.run(*inputs))
    assert not out.is_inference() and out.resize_(2 * out.numel()).device == inputs[0].device
    with torch.inference_mode():
        assert cattn.attention(*inputs).is_inference()


def test_no_reference_is_kept(lending):
    q, k, v = (x[0] for x in SMALL.inputs())
    offsets, window = torch.tensor([0, 5], dtype=torch.int32), (1000, 2000)
    watched = (q, k, v, offsets, window, window[0], torch.float32, direct.LIBRARY.allocators[-1])
    before = list(map(sys.getrefcount, watched))
    for _ in range(10):
        results = cattn.packed_attention(q, k, v, offsets, window=window, return_lse=True)
        with pytest.raises(ValueError):
            cattn.packed_attention(q, k, v, offsets, window=window, scale=torch.inf)
    references = list(map(weakref.ref, results))
    del results
    assert [reference() for reference in references] == [None, None]
    assert list(map(sys.getrefcount, watched)) == before


def test_inference_takes_the_short_way(device, monkeypatch):
    case = Case(device, torch.bfloat16, **KINDS["packed"])
    monkeypatch.delattr(layer, "forward_any")
    check(case)


def test_no_call_takes_a_reference_from_none():
    """Python 3.10 and 3.11 count those, and die at 0. The headers of 3.12 do not."""
    x, cache = torch.ones(1, 1, 1, 8), torch.zeros(1, 2, 1, 8)
    calls = [
        lambda: cattn.attention(x, x, torch._neg_view(x)),  # which the short way declines
        lambda: cattn.attention(x, x, x, k_lengths=[1]),
        lambda: cattn.append(cache, None, x, None, 1),
        lambda: cattn.set_spare_multiprocessors(0),
        lambda: cattn.quantize(x),
        lambda: cattn.summarize(x > 0),
    ]
    for call in calls:
        call()
        before = [sys.getrefcount(singleton) for singleton in (None, True, False)]
        for _ in range(500):
            call()
        after = [sys.getrefcount(singleton) for singleton in (None, True, False)]
        assert all(abs(a - b) < 250 for a, b in zip(after, before, strict=True))


def test_negated_views(device, lending):
    case = Case(device, torch.bfloat16)
    for _, inputs in with_one_changed(case.inputs(), torch._neg_view):
        expect_same_bits(case.run(*inputs), case.run(*(x.resolve_neg() for x in inputs)))


def test_no_tangent_is_overlooked():
    with forward_ad.dual_level():
        for _, inputs in with_one_changed(SMALL.inputs(), lambda x: forward_ad.make_dual(x, x)):
            assert forward_ad.unpack_dual(cattn.attention(*inputs)).tangent.any()


def freed(x):
    view = torch.stack([x, x])[1]
    view.untyped_storage().resize_(0)
    return view


def nested(x):
    return torch.nested.nested_tensor([x[0], x[1, 1:]])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("change", [torch.Tensor.to_sparse, freed, nested])
def test_tensors_without_strided_memory_are_refused(change, lending):
    for name, inputs in with_one_changed(SMALL.inputs(), change):
        with pytest.raises(TypeError, match=f"{name} must be a strided tensor"):
            cattn.attention(*inputs)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.tolist(),
        lambda x: tuple(x.tolist()),
        lambda x: x.long(),
        lambda x: x.short(),
        lambda x: x.cpu(),
        lambda x: x.cpu().numpy().astype(np.uint64),
        lambda x: x.repeat_interleave(2)[::2],
        lambda x: torch._neg_view(-x),
        lambda x: x.to(torch.uint64),
        lambda x: list(x.cpu()),
    ],
    ids=["list", "tuple", "int64", "int16", "host", "numpy", "strided", "negated", "uint64", "0d"],
)
@pytest.mark.parametrize("kind", ["padded", "packed"])
def test_forms_of_offsets_and_lengths(device, kind, form):
    case = Case(device, torch.bfloat16, **KINDS[kind])
    inputs = case.inputs()
    sequences = {name: form(x) for name, x in case.sequences().items()}
    expect_same_bits(case.run(*inputs, **sequences), case.run(*inputs))


def test_k_offsets_default_to_q_offsets(device):
    q, k, v = (x[0] for x in Case(device, torch.bfloat16, keys=150).inputs())
    offsets = [0, 20, 150]
    given = cattn.packed_attention(q, k, v, offsets, list(offsets))
    expect_same_bits([cattn.packed_attention(q, k, v, offsets)], [given])


def test_wide_offsets_never_wrap_around(device, monkeypatch):
    monkeypatch.setenv("CATTN_VALIDATE", "1")
    x = torch.ones(8, 1, 64, dtype=torch.bfloat16, device=device)
    for offsets in ([0, 2**32 + 8], [-(2**32), 8]):
        for form in (offsets, torch.tensor(offsets, device=device)):
            with pytest.raises(ValueError, match=r"q_offsets\[[01]\] is"):
                cattn.packed_attention(x, x, x, form)


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    q, k, v = Case("cuda", torch.bfloat16).inputs()
    with pytest.raises(ValueError, match="k is on cpu; it must be on cuda:0"):
        cattn.attention(q, k.cpu(), v)
    with pytest.raises(ValueError, match="v is on cuda:0; it must be on cpu"):
        cattn.attention(q.cpu(), k.cpu(), v)
    with pytest.raises(ValueError, match="k_lengths is on cuda:0; it must be on cpu"):
        cattn.attention(q.cpu(), k.cpu(), v.cpu(), k_lengths=torch.tensor([1, 2], device="cuda"))


@pytest.mark.gpu
def test_pinned_tensors_are_on_the_cpu(lending):
    check(SMALL, [x.pin_memory() for x in SMALL.inputs()])
