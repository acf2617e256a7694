"""What the backward pass writes and needs, and sizes past 16 and 32 bits."""

import pytest
import torch

import cattn
from harness.accuracy import (
    GRADIENTS,
    check_gradients,
    expect_none,
    expect_same_bits,
    is_stray_nan,
    naming,
)
from harness.c_call import BackwardCall, Refused, reverse
from harness.cases import GARBAGE, KINDS, MANY, SEQUENCES, SOUND, Case, garbage_case, packing
from harness.huge import FAR, far_strides, normal_on_gpu, reserve
from harness.layouts import LAYOUTS, lay_out

SHAPES = [
    *KINDS.values(),
    {"keys": 0},
    {"queries": 0},
    {"dim": 7, "queries": 1, "out_dtype": torch.float32},
    {"heads": 8, "kv_heads": 1, "batch": 1, "window": (9, 0)},
    packing([], tail=9),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_gradient_is_written_and_nothing_beside_it(target, layout):
    for fields in SHAPES:
        case = Case(*target, deterministic=True, with_dlse=True, **fields)
        tensors = case.tensors()
        call = BackwardCall(case, [lay_out(x, LAYOUTS[layout]) for x in tensors], LAYOUTS[layout])
        with naming(case):
            expect_same_bits(call.results(), case.backward(*tensors))


@pytest.mark.parametrize("axis", range(4))
def test_negative_strides(target, axis):
    case = Case(*target, causal=True, deterministic=True)
    q, k, v, out, lse, dout, _ = tensors = case.tensors()
    call = BackwardCall(case, [*(x.flip(axis) for x in (q, k, v, out)), lse, dout.flip(axis), None])
    for struct, names in [(call.problem, "q k v out"), (call.gradients, "dout dq dk dv")]:
        for name in names.split():
            reverse(getattr(struct, name), axis, case.dtype.itemsize)
    call.provide_workspace()
    with naming(case):
        expect_same_bits([x.flip(axis) for x in call.results()], case.backward(*tensors))


@pytest.mark.parametrize(
    ("output", "other"), [("dq", "dout"), ("dk", "k"), ("dv", "out"), ("dq", "dk")]
)
def test_overlap_is_refused(device, output, other):
    case = Case(device, torch.bfloat16, keys=150, kv_heads=4)
    call = BackwardCall(case, case.tensors())
    holder = call.gradients if other.startswith("d") else call.problem
    getattr(call.gradients, output).data = getattr(holder, other).data + 16
    with pytest.raises(Refused, match=f"invalid: {output} overlaps"):
        call.run()
    call.expect_nothing_written()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_packed_workspace_on_a_cpu_follows_the_longest_sequence(dtype):
    x, offsets = torch.empty(1, 2, 64).expand(10**6, 2, 64), torch.arange(0, 10**6 + 1, 100)
    plan = cattn.plan(x, x, x, offsets.to(dtype), backward=True)
    assert plan.workspace_bytes < 2**21 * torch.get_num_threads()


def test_a_small_workspace_is_refused(device):
    case = Case(device, torch.bfloat16)
    call = BackwardCall(case, case.tensors())
    call.where.workspace_bytes -= 1
    with pytest.raises(Refused, match="workspace too small"):
        call.run()
    call.expect_nothing_written()


@pytest.mark.parametrize("name", SEQUENCES)
def test_bad_offsets_and_lengths_are_refused(device, name, monkeypatch):
    monkeypatch.setenv("CATTN_VALIDATE", "1")
    for garbage in GARBAGE:
        case = garbage_case(device, name, garbage)
        call = BackwardCall(case, case.but(**SOUND).tensors())
        with pytest.raises(Refused, match=rf"invalid: {name}\[\d\] is"):
            call.run()
        call.expect_nothing_written()


@pytest.mark.gpu
@pytest.mark.parametrize("garbage", GARBAGE)
@pytest.mark.parametrize("name", SEQUENCES)
def test_unchecked_garbage_stays_inside_the_tensors(name, garbage, monkeypatch):
    """The values mean nothing, and may come from the workspace, so that starts as zeros."""
    monkeypatch.delenv("CATTN_VALIDATE", raising=False)
    for fields in ({}, {"deterministic": True, "heads": 8, "kv_heads": 1}):
        case = garbage_case("cuda", name, garbage).but(**fields)
        sound = case.but(**packing([100] * 6), q_lengths=None, k_lengths=None)
        call = BackwardCall(case, [lay_out(x) for x in sound.tensors()])
        with naming(case):
            call.results()
            for view in (call.workspace, *call.outputs.values()):
                view.zero_()
            for label, got in zip(GRADIENTS, call.results(), strict=True):
                expect_none(is_stray_nan(got), f"the NaN around the inputs reached {label}", got)
    check_gradients(sound)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_workspace_is_linear(target, packed, deterministic):
    def workspace(tokens):
        fields = packing([tokens // 2] * 2) if packed else {}
        case = Case(*target, deterministic=deterministic, **fields)
        x = torch.empty(1, tokens, 1, 64, dtype=case.dtype, device=case.device)
        return case.plan(x, x, x, backward=True).workspace_bytes

    tokens = 2**22  # so that both lengths have the fixed room that long rows take on a GPU
    assert workspace(tokens) <= 16 * workspace(tokens // 16) + 2**20
    assert workspace(tokens) <= 8 * (tokens * 64 * 4) + 2**26  # all eight tensors in fp32


@pytest.mark.parametrize("what", MANY)
def test_counts_above_65535(device, what):
    case = Case(device, torch.bfloat16, queries=2, keys=3, dim=8, causal=True)
    check_gradients(case.but(**MANY[what]))


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.alone
def test_strides_that_reach_past_32_bits(device, axis):
    case = Case(device, torch.bfloat16, 2, 40, 40, 2, 2, dim=16, causal=True, deterministic=True)
    q, k, v, out, lse, dout, _ = tensors = case.tensors()
    memory = reserve(FAR, device)
    views = [memory.as_strided(q.shape, far_strides(q, axis), 8192 * i) for i in range(8)]
    for view, values in zip(
        views, (q, k, v, out, dout, torch.nan, torch.nan, torch.nan), strict=True
    ):
        view[...] = values
    gradients = case.backward(*views[:4], lse, views[4], None, into=views[5:])
    with naming(case):
        expect_same_bits([x.contiguous() for x in gradients], check_gradients(case, tensors))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["batch", "unaligned", "packed", "one sequence"])
@pytest.mark.alone
def test_more_than_2_to_the_31_elements(form):
    """The same 8,300 sequences of 256 tokens, presented in each way."""
    count, tokens = 8300, 256
    shape = torch.Size([count, tokens, 8, 128])
    q, k, v = (normal_on_gpu(shape, seed) for seed in range(3))
    dout = normal_on_gpu(shape, 3, shift=int(form == "unaligned"))
    case = Case("cuda", torch.bfloat16, causal=True, deterministic=form == "packed")
    out, lse = case.run(q, k, v)
    tensors = [q, k, v, out, lse, dout]
    if form in ("batch", "unaligned"):
        gradients = case.backward(*tensors, None)
    else:
        whole = case.but(**packing([tokens] * count) if form == "packed" else {"chunk": tokens})
        flat = [x.transpose(0, 1).flatten(1) if x is lse else x.flatten(0, 1) for x in tensors]
        gradients = [x.view(shape) for x in whole.backward(*(x[None] for x in flat), None)]
    for first in (0, 2**30 // shape[1:].numel() - 1, 2**31 // shape[1:].numel() - 1, count - 2):
        part = slice(first, first + 2)
        with naming(f"sequences {first} and {first + 1}"):
            check_gradients(case, [*(x[part] for x in tensors), None], [x[part] for x in gradients])
