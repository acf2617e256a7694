"""For gradients: tokens without a pair, empty tensors, NaN, strides and repeatability."""

import random

import pytest
import torch

from harness.accuracy import check_gradients, expect_none, expect_same_bits, naming
from harness.cases import CORNERS, FIVE_SEQUENCES, KINDS, Case, packing
from harness.layouts import LAYOUTS, lay_out, poisoned, take
from harness.reference import Side

NAMES = ("q", "k", "v", "out", "lse", "dout", "dlse")


def repeatable(target, **fields):
    return Case(*target, deterministic=True, with_dlse=True, **fields)


@pytest.mark.parametrize("corner", CORNERS)
def test_corners(target, corner):
    check_gradients(Case(*target, **CORNERS[corner]))


@pytest.mark.parametrize("causal", [False, True])
def test_many_short_and_empty_sequences(target, causal):
    sizes = random.Random(0).choices([0, 0, 1, 1, 2, 3, 7, 18], k=2400)
    fields = packing(sizes[:1200], sizes[1200:], tail=5)
    check_gradients(Case(*target, **fields, heads=2, kv_heads=1, dim=32, causal=causal))


@pytest.mark.parametrize("value", [pytest.param(torch.nan, marks=pytest.mark.quick), torch.inf])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("batch", FIVE_SEQUENCES)
def test_padding_and_neighbours_have_no_effect(target, batch, causal, value):
    case = repeatable(target, causal=causal, **FIVE_SEQUENCES[batch])
    q, k, v, out, lse, dout, dlse = tensors = case.tensors()
    clean = check_gradients(case, tensors)
    queries, keys = Side(q, case.q_offsets, case.q_lengths), Side(k, case.k_offsets, case.k_lengths)

    def run_keeping(kept):
        bad_q, bad_out, bad_dout = (queries.poison(x, kept, value) for x in (q, out, dout))
        bad_lse, bad_dlse = (queries.poison(x.mT, kept, value).mT for x in (lse, dlse))
        bad_k, bad_v = (keys.poison(x, kept, value) for x in (k, v))
        return case.backward(bad_q, bad_k, bad_v, bad_out, bad_lse, bad_dout, bad_dlse)

    def part(gradients, kept):
        sides = (queries, keys, keys)
        return [x[side.places_of(kept)] for x, side in zip(gradients, sides, strict=True)]

    with naming(case):
        expect_same_bits(run_keeping([0, 1, 2, 3, 4]), clean)
        for kept in ([0, 2, 4], [1, 3]):
            expect_same_bits(part(run_keeping(kept), kept), part(clean, kept))


def test_rows_that_see_nothing_ignore_their_upstream_gradients(target):
    case = repeatable(target, causal=True, queries=333, keys=150)
    *tensors, dout, dlse = case.tensors()
    wanted = case.backward(*tensors, dout, dlse)
    dout[:, :183], dlse[..., :183] = 100, -1e30
    with naming(case):
        for got, other in zip(case.backward(*tensors, dout, dlse), wanted, strict=True):
            expect_none(got != other, "a row without keys has an effect", got, other)


@pytest.mark.parametrize("token", [0, pytest.param(190, marks=pytest.mark.quick), 332])
@pytest.mark.parametrize("holder", ["q", "k", "v", "dout"])
def test_nan_reaches_the_gradients_that_it_touches(target, holder, token):
    case = repeatable(target, queries=333, causal=True)
    clean = case.backward(*case.tensors())
    q, k, v = case.inputs()
    dout, dlse = case.upstream()
    {"q": q, "k": k, "v": v, "dout": dout}[holder][1, token, 1, 5] = torch.nan
    dq, dk, dv = gradients = case.backward(q, k, v, *case.run(q, k, v), dout, dlse)
    if holder in ("q", "dout"):
        touched = [dq[1, token, 1], dk[1, : token + 1, 0], dv[1, : token + 1, 0, 5]]
    else:
        touched = [dq[1, token:, 2:], dk[1, :, 1]] + [dv[1, :, 1]] * (holder == "k")
    with naming(case):
        for x in touched:
            expect_none(~x.isnan(), "a gradient hides a NaN", x)
        expect_same_bits([x[0] for x in gradients], [x[0] for x in clean])


@pytest.mark.parametrize("kind", [pytest.param("window", marks=pytest.mark.quick), "packed"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_bits_of_a_contiguous_copy(target, layout, kind):
    case = repeatable(target, **KINDS[kind])
    tensors = case.tensors()
    wanted = case.backward(*tensors)
    for i, name in enumerate(NAMES):
        moved = lay_out(tensors[i], LAYOUTS[layout])
        with naming(f"{name} of {case}"):
            expect_same_bits(case.backward(*tensors[:i], moved, *tensors[i + 1 :]), wanted)


@pytest.mark.parametrize("axes", [[0], [1], [2], [3], [0, 1, 2, 3]], ids=str)
@pytest.mark.parametrize("holders", ["q", "k v", "dout dlse"])
def test_broadcast_axes(target, holders, axes):
    def broadcast(name, x):
        for axis in axes if name in holders.split() else []:
            x = x.narrow(axis, 0, 1).expand(x.shape) if axis < x.dim() else x
        return x

    case = repeatable(target, causal=True)
    inputs = list(map(broadcast, NAMES, case.inputs()))
    tensors = list(map(broadcast, NAMES, case.tensors(inputs)))
    with naming(case):
        expect_same_bits(case.backward(*tensors), case.backward(*(x.contiguous() for x in tensors)))


@pytest.mark.parametrize("kv_heads", [4, 1])
@pytest.mark.parametrize("packed", [False, True])
def test_one_packed_qkv_gradient(target, packed, kv_heads):
    fields = packing([100, 0, 140], tail=9) if packed else {"keys": 150}
    case = repeatable(target, causal=True, kv_heads=kv_heads, **fields)
    heads = [4, kv_heads, kv_heads]
    qkv = torch.cat(case.inputs(), dim=2)
    tensors = case.tensors(qkv.split(heads, dim=2))
    dqkv = poisoned(qkv.shape, qkv.dtype, qkv.device)
    case.backward(*tensors, into=dqkv.split(heads, dim=2))
    with naming(case):
        expect_same_bits(take("dqkv", dqkv).split(heads, dim=2), check_gradients(case, tensors))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kv_heads", [1, 64])
def test_the_same_call_gives_the_same_bits(target, kind, kv_heads):
    on_gpu = target[0] == "cuda"
    heads = {"heads": 128, "kv_heads": kv_heads} if on_gpu else {"kv_heads": min(kv_heads, 2)}
    for dim in (64, 96, 128, 192, 256, 512) if on_gpu else (64,):
        case = Case(*target, **heads, **KINDS[kind], deterministic=on_gpu).but(dim=dim)
        tensors = case.tensors()
        first = case.backward(*tensors)
        with naming(case):
            for _ in range(2):
                expect_same_bits(case.backward(*tensors), first)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", [*KINDS, pytest.param("one long head", marks=pytest.mark.quick)])
def test_the_thread_count_changes_no_bit(kind, dtype):
    long = {"batch": 1, "heads": 1, "kv_heads": 1, "queries": 1500, "keys": 1700, "causal": True}
    case = Case("cpu", dtype, **KINDS.get(kind, long))
    tensors, own = case.tensors(), torch.get_num_threads()
    wanted = case.backward(*tensors)
    try:
        for count in (1, 3, 16):
            torch.set_num_threads(count)
            expect_same_bits(case.backward(*tensors), wanted)
    finally:
        torch.set_num_threads(own)


@pytest.mark.parametrize("packed", [False, True])
def test_each_call_reads_the_one_before(device, packed):
    """On a GPU the calls queue up, start back to back, and reuse one another's workspace."""
    tokens = 100 if device == "cpu" else 2000
    fields = packing([tokens // 4, 0, tokens]) if packed else {"queries": tokens, "keys": tokens}
    case = repeatable((device, torch.bfloat16), kv_heads=4, causal=True, **fields)
    sequences = case.sequences()

    def chain(after_each):
        q, k, v, _, _, dout, dlse = case.tensors()
        if device == "cuda":
            torch.cuda._sleep(20_000_000)
        for step in range(9):
            out, lse = case.run(q, k, v, **sequences)
            gradients = case.backward(q, k, v, out, lse, dout, dlse, **sequences)
            for _ in range(2):
                gradients = case.backward(q, k, v, out, lse, gradients[step % 3], dlse, **sequences)
                after_each(gradients[0])
            v = gradients[2].tanh() if step % 2 else gradients[2]
        return gradients

    queued = chain(lambda x: None)
    assert all(x.isfinite().all() and x.any() for x in queued)
    expect_same_bits(queued, chain(torch.Tensor.cpu))
