"""Modifiers at their extremes: empty rows and tensors, huge numbers, NaN and repeatability."""

import random

import pytest
import torch

from harness.accuracy import check, check_gradients, expect_none, naming
from harness.c_call import BackwardCall, Call
from harness.cases import (
    CORNERS,
    FIVE_SEQUENCES,
    GARBAGE,
    KINDS,
    SEQUENCES,
    Case,
    garbage_case,
    packing,
)
from harness.modifiers import OPTIONS, TOGETHER, Pattern
from harness.passes import check_passes, expect_same_passes, run_passes
from harness.reference import Side

FP32_MAX = torch.finfo(torch.float32).max


def expect_finite(case, gradients):
    for name, got in zip(["dq", "dk", "dv", *case.differentiated()], gradients, strict=True):
        with naming(case):
            expect_none(~got.isfinite(), f"{name} is not finite", got)


@pytest.mark.parametrize("corner", CORNERS)
@pytest.mark.parametrize("option", ["sinks", "together"])
def test_corners(one_target, option, corner):
    case = Case(*one_target, heads=2, kv_heads=1, dim=32, with_dlse=True, **CORNERS[corner])
    # Where all keys are 10^9 away, fp32 cannot hold a score beside ALiBi's term.
    check_passes(case.but(**OPTIONS[option]).but(**{"alibi": None} if "all keys" in corner else {}))


def test_many_short_and_empty_sequences(one_target):
    sizes = random.Random(0).choices([0, 0, 1, 1, 2, 3, 7, 18], k=1200)
    fields = packing(sizes[:600], sizes[600:], tail=5)
    check_passes(Case(*one_target, **fields, heads=2, kv_heads=1, dim=32, **TOGETHER))


@pytest.mark.parametrize(
    "sinks", [None, pytest.param(Pattern(), marks=pytest.mark.quick)], ids=["alone", "sinks"]
)
@pytest.mark.parametrize("kind", ["empty_rows", "nothing"])
@pytest.mark.parametrize("holder", ["mask", "bias"])
def test_rows_that_see_nothing(target, holder, kind, sinks):
    """Their LSE is the sink, which gets their dlse."""
    case = Case(*target, batch=1, queries=333, keys=150, with_dlse=True, sinks=sinks)
    check_passes(case.but(**{holder: Pattern(kind)}))


@pytest.mark.parametrize("sink", [-torch.inf, -FP32_MAX, -200.0, 0.0, 200.0, 1e10, FP32_MAX])
@pytest.mark.parametrize("masked", [False, True])
def test_sinks_of_any_size(one_target, masked, sink):
    """Some rows see nothing. The other heads' sinks are ordinary."""
    sinks = torch.tensor([sink, 1, 3, sink], device=one_target[0]).view(1, 4, 1, 1)
    case = Case(*one_target, batch=1, queries=200, keys=150, causal=True, with_dlse=True)
    with naming(f"sinks of {sink}"):
        check_passes(case.but(sinks=sinks, mask=Pattern("random") if masked else None))


@pytest.mark.quick
@pytest.mark.parametrize("fp32", [False, True], ids=["bias", "fp32_bias"])
@pytest.mark.parametrize("kind", ["tiles", "first_tiles_hidden", "last_tiles_hidden"])
def test_the_dtypes_minimum_in_place_of_minus_infinity(target, kind, fp32):
    """Each row sees a key, so the others get no weight."""
    case = Case(*target, batch=1, keys=328, bias=Pattern(kind, fp32=fp32))
    bias = case.modifiers["bias"]
    bias[..., -1 if kind == "first_tiles_hidden" else 0] = 0
    with naming(f"{kind} of the minimum"):
        check_passes(case.but(bias=bias.clamp(min=torch.finfo(bias.dtype).min)))


@pytest.mark.quick
@pytest.mark.parametrize("size", [-FP32_MAX, -1e30, -1e10, 1e10, 1e30, FP32_MAX])
@pytest.mark.parametrize("fp32", [False, True], ids=["bias", "fp32_bias"])
def test_a_bias_that_swallows_the_scores(device, fp32, size):
    """The sum in fp32 is the bias. It hides no key, so the keys that tie share a row equally."""
    case = Case(device, torch.bfloat16, batch=1, keys=328, causal=True, mask=Pattern("tiles"))
    limits = torch.finfo(torch.float32 if fp32 else case.dtype)
    factors = torch.where(case.modifiers["mask"], 1.0, 0.5)
    factors[:, :, ::3] = 1
    bias = (factors * size).clamp(limits.min, limits.max).to(getattr(torch, limits.dtype))
    case = case.but(mask=None, bias=bias)
    with naming(f"a bias of {size}"):
        results, gradients = run_passes(case)
        check(case.but(scale=0.0), case.inputs(), results)
        expect_finite(case, gradients)


def test_rows_of_fp16s_minimum(device):
    """Beside it, fp32 still holds most of a score."""
    bias = torch.full((1, 1, 150, 328), -65504, dtype=torch.float16, device=device)
    case = Case(device, torch.float16, keys=328, bias=bias)
    results, gradients = run_passes(case)
    check(case, case.inputs(), results)
    expect_finite(case, gradients)


@pytest.mark.parametrize("offset", [-5000.0, -150.0, 150.0, 5000.0])
def test_a_large_offset_in_the_bias(target, offset):
    case = Case(*target, batch=1, bias=Pattern(fp32=True))
    inputs = case.inputs()
    check_passes(case.but(bias=case.modifiers["bias"] + offset, values=f"bias + {offset}"), inputs)


@pytest.mark.parametrize("slope", [0.0, -0.25, 30.0])
def test_slopes_of_any_sign_and_size(one_target, slope):
    alibi = torch.full((1, 4, 1, 1), slope, device=one_target[0])
    with naming(f"slopes of {slope}"):
        check_passes(Case(*one_target, batch=1, alibi=alibi))


@pytest.mark.parametrize("position", [0, -300, 2000])
def test_alibi_measures_from_the_querys_position(one_target, position):
    check_passes(Case(*one_target, query_position=position, **OPTIONS["alibi"]))


@pytest.mark.quick
@pytest.mark.parametrize("cap", [1e-30, 0.01, 1.0, 50.0, 1e4, 1e30, FP32_MAX])
def test_soft_caps_of_any_size(target, cap):
    check_passes(Case(*target, batch=1, causal=True, softcap=cap))


@pytest.mark.parametrize("cap", [1.0, 50.0])
def test_a_saturated_soft_cap(target, cap):
    """Every score is the cap or its negative. The exponential of what is capped would overflow."""
    case = Case(*target, batch=1, dim=33, causal=True, softcap=cap)
    q, k, v = case.inputs()
    q, k = (torch.where(x > 0, 1, -1).to(x.dtype) for x in (q, k))  # so no q.k is 0
    results, gradients = run_passes(case.but(scale=1e4), [q, k, v])
    check(case.but(scale=1e4), [q, k, v], results)
    expect_finite(case, gradients)
    for name, got in zip(("dq", "dk"), gradients, strict=False):
        with naming(case):
            expect_none(got != 0, f"{name} is not 0", got)


@pytest.mark.parametrize("option", ["mask", "bias", "dropout"])
def test_large_fp16_values_stay_finite(device, option):
    case = Case(device, torch.float16, batch=1, queries=70, keys=3000, dim=32, **OPTIONS[option])
    q, k, v = case.inputs()
    v[..., 0], v[..., 1] = (50000, -50000) if option == "dropout" else (65504, -65504)
    check(case, [q, k, v], Call(case, [q, k, v]).results())


@pytest.mark.parametrize("value", [pytest.param(torch.nan, marks=pytest.mark.quick), torch.inf])
@pytest.mark.parametrize("batch", FIVE_SEQUENCES)
def test_what_lies_beyond_the_lengths_has_no_effect(target, batch, value):
    case = Case(*target, deterministic=True, **FIVE_SEQUENCES[batch], **TOGETHER)
    case = case.but(bias=Pattern(spare=8))
    q, k, v = case.inputs()
    wanted = run_passes(case)
    sides = Side(q, case.q_offsets, case.q_lengths), Side(k, case.k_offsets, case.k_lengths)
    bias = torch.full_like(case.modifiers["bias"], value)
    lengths = (side.lengths.flatten().tolist() for side in sides)
    for sequence, (queries, keys) in enumerate(zip(*lengths, strict=True)):
        used = (sequence, slice(None), slice(queries), slice(keys))
        bias[used] = case.modifiers["bias"][used]
    inputs = [
        side.poison(x, list(range(5)), value)
        for side, x in [(sides[0], q), (sides[1], k), (sides[1], v)]
    ]
    expect_same_passes(case, run_passes(case.but(bias=bias), inputs), wanted)


@pytest.mark.quick
@pytest.mark.parametrize("holder", ["q", "k", "bias", "alibi", "sinks"])
@pytest.mark.parametrize("background", ["everything", "nothing"])
def test_nan_is_never_a_quiet_zero(one_target, holder, background):
    """Neither a soft cap nor a summary may lose it. Query 70 sees key 130, if no other."""
    case = Case(
        *one_target, softcap=5.0, bias=Pattern(background), alibi=Pattern(), sinks=Pattern()
    )
    q, k, v = case.inputs()
    case.modifiers["bias"][1, 2, 70, 130] = 0
    places = {"q": (1, 70, 2), "k": (1, 130, 1), "bias": (1, 2, 70, 130)}
    ({"q": q, "k": k} | case.modifiers)[holder][places.get(holder, (-1, 2))] = torch.nan
    (out, lse), (dq, _, dv, dbias, dsinks) = run_passes(case, [q, k, v])
    touched = {"out": out[1, 70, 2], "lse": lse[1, 2, 70], "dq": dq[1, 70, 2], "dv": dv[1, 130, 1]}
    with naming(case):
        for name, x in (touched | {"dbias": dbias[1, 2, 70, 130], "dsinks": dsinks[2]}).items():
            expect_none(~x.isnan(), f"{name} hides a NaN in {holder}", x)
        expect_none(out[:, :, :2].isnan(), "the NaN reached another KV head", out[:, :, :2])


@pytest.mark.parametrize("option", ["sinks", "together"])
def test_an_lse_from_a_longer_row(one_target, option):
    case = Case(*one_target, with_dlse=True, **OPTIONS[option])
    inputs = case.inputs()
    (out, lse), _ = run_passes(case)
    tensors = [*inputs, out * 0.5, lse.clamp(min=-3) + 0.7, *case.upstream()]
    check_gradients(case, tensors, BackwardCall(case, tensors).results(), whole_rows=False)


@pytest.mark.parametrize("axes", ["qk", "hqk", "bk", "h"], ids="along_{}".format)
def test_dbias_and_dsinks_have_the_same_bits_without_asking(device, axes):
    batch = 24 if device == "cuda" else 3
    case = Case(
        device,
        torch.bfloat16,
        batch=batch,
        bias=Pattern(axes=axes, fp32=True),
        sinks=Pattern(fp32=True),
    )
    results, first = run_passes(case)
    for _ in range(2):
        again = run_passes(case)[1]
        expect_same_passes(case, (results, first[:3] + again[3:]), (results, first))


@pytest.mark.parametrize("axes", ["bhqk", "qk", "hk", ""], ids="along_{}".format)
@pytest.mark.parametrize("kind", ["causal", "packed"])
def test_the_thread_count_changes_no_bit(kind, axes):
    case = Case("cpu", torch.float32, **KINDS[kind], **TOGETHER).but(bias=Pattern(axes=axes))
    inputs, own, passes = case.inputs(), torch.get_num_threads(), []
    try:
        for count in (1, 3, 16):
            torch.set_num_threads(count)
            tensors = case.tensors(inputs)
            passes.append((tensors[3:5], case.backward(*tensors)))
    finally:
        torch.set_num_threads(own)
    for other in passes[1:]:
        expect_same_passes(case, other, passes[0])


@pytest.mark.parametrize("axes", ["hqk", "k", ""], ids="along_{}".format)
@pytest.mark.parametrize("fp32", [False, True], ids=["like_q", "fp32"])
def test_a_small_bias_that_many_sequences_share(one_target, axes, fp32):
    case = Case(*one_target, batch=150, queries=49, keys=56, heads=3, kv_heads=3, dim=32)
    check_passes(case.but(bias=Pattern(axes=axes, fp32=fp32), with_dlse=True))


@pytest.mark.parametrize("option", ["mask", pytest.param("together", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("side", ["queries", "keys"])
def test_sums_of_more_than_32768_terms(one_target, option, side):
    case = Case(*one_target, batch=1, queries=70, keys=70, heads=2, kv_heads=1, dim=16)
    case = case.but(**OPTIONS[option]).but(mask=Pattern("random"), block_mask=None, alibi=None)
    check_passes(case.but(**{side: 34000}))


@pytest.mark.gpu
@pytest.mark.parametrize("garbage", GARBAGE)
@pytest.mark.parametrize("name", SEQUENCES)
def test_garbage_offsets_and_summaries_stay_inside_the_tensors(name, garbage, monkeypatch):
    """The values mean nothing, so this looks only at the guard bands around what is written."""
    monkeypatch.delenv("CATTN_VALIDATE", raising=False)
    case = garbage_case("cuda", name, garbage)
    sound = case.but(**packing([100] * 6), q_lengths=None, k_lengths=None, **TOGETHER)
    case = case.but(**TOGETHER).but(**sound.modifiers)
    tensors = sound.tensors()
    for call in (Call(case, tensors[:3]), BackwardCall(case, tensors)):
        with naming(case):
            call.results()
            for modifier in ("mask", "bias"):
                call.summarize(modifier)
                call.summaries[modifier].random_(0, 4)
            call.results()
