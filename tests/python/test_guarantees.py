"""Rows that see nothing, empty tensors, NaN, strides and repeatability."""

import random

import pytest
import torch

from harness.accuracy import check, expect_none, expect_same_bits, naming
from harness.cases import CORNERS, FIVE_SEQUENCES, KINDS, Case, packing
from harness.layouts import LAYOUTS, lay_out
from harness.reference import Side


@pytest.mark.quick
@pytest.mark.parametrize("corner", CORNERS)
def test_corners(target, corner):
    check(Case(*target, **CORNERS[corner]))


@pytest.mark.parametrize("causal", [False, True])
def test_many_short_and_empty_sequences(target, causal):
    sizes = random.Random(0).choices([0, 0, 1, 1, 2, 3, 7, 18], k=3000)
    check(Case(*target, **packing(sizes[:1500], sizes[1500:], tail=5), dim=32, causal=causal))


@pytest.mark.quick
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("batch", FIVE_SEQUENCES)
def test_padding_and_neighbours_have_no_effect(target, batch, causal, value):
    case = Case(*target, causal=causal, **FIVE_SEQUENCES[batch])
    q, k, v = case.inputs()
    clean_out, clean_lse = check(case, (q, k, v))
    queries, keys = Side(q, case.q_offsets, case.q_lengths), Side(k, case.k_offsets, case.k_lengths)

    def run_keeping(sequences):
        bad_q, rows = queries.poison(q, sequences, value), queries.places_of(sequences)
        bad_k, bad_v = (keys.poison(x, sequences, value) for x in (k, v))
        return case.run(bad_q, bad_k, bad_v), rows

    with naming(case):
        expect_same_bits(run_keeping([0, 1, 2, 3, 4])[0], (clean_out, clean_lse))
        for sequences in ([0, 2, 4], [1, 3]):
            (out, lse), rows = run_keeping(sequences)
            expect_same_bits((out[rows], lse.mT[rows]), (clean_out[rows], clean_lse.mT[rows]))


@pytest.mark.quick
@pytest.mark.parametrize("key", [0, 190, 332])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("holder", ["q", "k", "v"])
def test_nan_reaches_the_rows_that_it_touches(target, holder, causal, key):
    case = Case(*target, queries=333, causal=causal)
    inputs = dict(zip("qkv", case.inputs(), strict=True))
    clean_out, clean_lse = case.run(**inputs)
    inputs[holder][1, key, 1, 5] = torch.nan
    out, lse = case.run(**inputs)
    rows = slice(key, key + 1) if holder == "q" else slice(key if causal else 0, None)
    heads = slice(1, 2) if holder == "q" else slice(2, 4)
    with naming(case):
        touched = out[1, rows, heads, slice(5, 6) if holder == "v" else slice(None)]
        expect_none(~touched.isnan(), "out hides a NaN", touched)
        assert holder == "v" or lse[1, heads, rows].isnan().all()
        assert holder != "q" or out.isnan().sum() == touched.numel()
        expect_same_bits((out[0], lse[0]), (clean_out[0], clean_lse[0]))


@pytest.mark.parametrize(
    "kind", ["causal", pytest.param("window", marks=pytest.mark.quick), "packed"]
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_bits_of_a_contiguous_copy(target, layout, kind):
    case = Case(*target, **KINDS[kind])
    inputs = case.inputs()
    moved = [lay_out(x, LAYOUTS[layout]) for x in inputs]
    wanted = case.run(*inputs)
    with naming(case):
        expect_same_bits(case.run(*moved), wanted)
        for i in range(3):
            expect_same_bits(case.run(*inputs[:i], moved[i], *inputs[i + 1 :]), wanted)


@pytest.mark.parametrize("axis", ["batch", "token", "head", "dim"])
@pytest.mark.parametrize("holders", ["q", "k", "v", "qkv"])
def test_broadcast_axes(target, holders, axis):
    case = Case(*target, causal=True)
    axis = ["batch", "token", "head", "dim"].index(axis)
    inputs = [
        x.narrow(axis, 0, 1).expand(x.shape) if name in holders else x
        for name, x in zip("qkv", case.inputs(), strict=True)
    ]
    with naming(case):
        expect_same_bits(case.run(*inputs), case.run(*(x.contiguous() for x in inputs)))


def test_slices_of_one_projection(target):
    case = Case(*target, keys=150, kv_heads=4, causal=True)
    check(case, torch.stack(case.inputs(), dim=2).unbind(2))


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_call_gives_the_same_bits(target, kind):
    case = Case(*target, **KINDS[kind], heads=8 if target[0] == "cpu" else 256)
    inputs = case.inputs()
    first = case.run(*inputs)
    with naming(case):
        for _ in range(3):
            expect_same_bits(case.run(*inputs), first)
