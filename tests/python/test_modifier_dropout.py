"""Which weights dropout keeps: the same ones in each pass and on each back end, and at random."""

import math

import pytest
import torch

from harness.accuracy import expect_none, naming
from harness.c_call import BackwardCall, Call
from harness.cases import Case, packing
from harness.modifiers import Pattern
from harness.passes import check_passes, expect_same_passes, run_passes
from harness.reference import kept_weights


def kept_in_each_pass(case):
    """With equal scores and the identity for v and dout, out and dv show the weights that are
    kept. With v and dout all alike, a score's gradient is positive if its weight is kept."""
    shape = (case.batch, case.dim, case.heads, case.dim)
    identity = torch.eye(case.dim, dtype=case.dtype, device=case.device)[:, None].expand(shape)
    zeros, ones = torch.zeros_like(identity), torch.ones_like(identity)
    out, lse = Call(case, [zeros, zeros, identity]).results()

    def gradients(q, k, v, dout):
        return BackwardCall(case, [q, k, v, zeros, lse, dout, None]).results()

    of_queries = gradients(zeros, identity, ones, ones)
    return {
        "out": out.transpose(1, 2),
        "dq": of_queries[0].transpose(1, 2),
        "dk": gradients(identity, zeros, ones, ones)[1].permute(0, 2, 3, 1),
        "dv": gradients(zeros, zeros, ones, identity)[2].permute(0, 2, 3, 1),
        "dbias": of_queries[3],
    }


def check_kept(case):
    case = case.but(
        queries=case.dim, keys=case.dim, kv_heads=case.heads, bias=Pattern("everything")
    )
    wanted = kept_weights(case.dropout, case.dropout_seed, case.scores_shape, case.device)
    with naming(case):
        for name, got in kept_in_each_pass(case).items():
            what = f"{name} shows other weights kept at [batch, head, query, key]"
            expect_none((got > 0) != wanted, what, got, wanted)


SEEDS = [(0, 0), (1, 0), (0, 1), (2**64 - 1, 2**63 + 2**32)]


@pytest.mark.quick
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_pass_keeps_the_same_weights(target, dim):
    check_kept(Case(*target, heads=3, dim=dim, dropout=0.3))


def test_the_widest_heads_keep_the_same_weights(gpu_dtype):
    check_kept(Case("cuda", gpu_dtype, heads=3, dim=512, dropout=0.3))


@pytest.mark.parametrize("seed", SEEDS, ids=str)
def test_all_bits_of_the_seed_and_the_offset_count(device, seed):
    check_kept(Case(device, torch.bfloat16, dropout=0.5, dropout_seed=seed))


@pytest.mark.parametrize("seed", SEEDS, ids=str)
def test_the_reference_keeps_the_same_weights(seed):
    check_kept(
        Case("cpu", torch.float32, dim=24, dropout=0.5, dropout_seed=seed, on_reference=True)
    )


@pytest.mark.parametrize("rate", [1e-12, 1e-3, 0.5, 0.99, 1.0])
def test_any_rate(target, rate):
    check_passes(Case(*target, batch=1, with_dlse=True, dropout=rate))


def test_a_seed_in_memory_is_added_when_the_work_runs(one_target):
    case = Case(*one_target, deterministic=True, dropout=0.5, dropout_seed=(2**64 - 1, 5))
    wanted, inputs = run_passes(case.but(dropout_seed=(2**40, 3))), case.inputs()
    calls = Call(case, inputs), BackwardCall(case, [*inputs, *wanted[0], *case.upstream()])
    addends = torch.tensor([2**40 + 1, -2], device=case.device)
    for call in calls:
        call.problem.dropout_seed_at, call.problem.dropout_offset_at = (
            x.data_ptr() for x in addends
        )
    expect_same_passes(case, [call.results() for call in calls], wanted)


def test_packed_and_padded_sequences_drop_the_same_weights(one_target):
    padded = Case(*one_target, queries=70, keys=70, dropout=0.5)
    inputs = padded.inputs()
    (out, _), _ = check_passes(padded, inputs)
    packed = padded.but(**packing([70, 70]))
    (other, _), _ = check_passes(packed, [x.flatten(0, 1)[None] for x in inputs])
    torch.testing.assert_close(other.view(out.shape), out)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_the_kept_weights_look_independent(rate):
    """The other tests tie every back end to these bits. Each bound is six standard deviations."""
    shape = (2, 2, 512, 512)
    first, *others = (
        (kept_weights(rate, seed, shape, "cpu").double() - (1 - rate))
        / math.sqrt(rate * (1 - rate))
        for seed in SEEDS[:3]
    )
    products = [first, *(first * other for other in others), first[0] * first[1]]
    products += [first[:, 0] * first[:, 1], first.triu(1) * first.mT]
    products += [first * first.roll(step, axis) for axis in (2, 3) for step in (1, 2, 8, 64)]
    columns = first * first.roll(1, 3)
    products.append(columns * columns.roll(1, 2))  # the four corners of a rectangle
    for x in products:
        assert x.sum().abs() < 6 * x.square().sum().sqrt()
    for axis in (2, 3):
        assert first.sum(axis).abs().max() < 6 * math.sqrt(512)
