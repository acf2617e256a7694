"""Contenders that are right are timed; those that are wrong or refuse are not."""

import math
from dataclasses import replace
from importlib.util import find_spec
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch

import cattn
from bench import training
from bench.cases import DTYPE_BYTES, Case, square
from bench.contenders import CONTENDERS, prepare_cattn
from bench.inputs import Inputs
from bench.race import race, take_turns
from bench.results import Entry

pytestmark = pytest.mark.usefixtures("one_round")

CASE = square(2, 600, 2, 32, True, "bf16")


def statuses(entries):
    return {name: (entry.status, len(entry.seconds)) for name, entry in entries.items()}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dtype", DTYPE_BYTES)
@pytest.mark.parametrize(
    "case",
    [
        Case("grouped cross", 2, 50, 77, 6, 2, 40),
        Case("grouped causal", 2, 77, 77, 6, 2, 40, causal=True),
        Case("continuing", 1, 20, 77, 2, 2, 16, causal=True),
        Case("window", 1, 90, 90, 2, 2, 16, causal=True, window=7),
        Case("documents", 1, 90, 90, 2, 2, 16, causal=True, documents=(30, 1, 59)),
    ],
    ids=lambda case: case.name,
)
def test_contenders_agree_with_the_reference(case, dtype, backward):
    case = replace(case, dtype=dtype, backward=backward)
    # "fa2" names PyTorch's flash back end, which a CPU has too.
    entries = race(case, ["standard", "pytorch", "fa2"], "alternate", "cpu")
    assert set(statuses(entries).values()) == {("ok", 1)}, entries


@pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is not installed")
@pytest.mark.parametrize("dtype", DTYPE_BYTES)
def test_openvino_computes_in_no_less_than_the_dtype(dtype):
    entry = race(square(1, 64, 2, 32, True, dtype), ["openvino"], "alternate", "cpu")["openvino"]
    assert entry.status == "ok", entry
    assert entry.note in (f"computes in {dtype}", "computes in fp32")


def altered(change):
    def prepare(case, inputs):
        call = prepare_cattn(case, inputs)
        return replace(call, run=lambda: change(call.run()))

    return prepare


def one_nan(out):
    out[1, 301, 0, 5] = math.nan
    return out


def late_rows_too_large(out):
    out[:, 500:] *= 1.1
    return out


FAULTS = {
    "no mask": lambda case, inputs: prepare_cattn(replace(case, causal=False), inputs),
    "far keys dropped": lambda case, inputs: prepare_cattn(replace(case, window=536), inputs),
    "heads swapped": altered(lambda out: out.flip(2)),
    "wrong shape": altered(lambda out: out[:, 1:]),
    "one NaN": altered(one_nan),
    "zeros": altered(torch.zeros_like),
}


@pytest.mark.parametrize("name", ["cattn", "pytorch"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_contender_is_caught_and_not_timed(monkeypatch, name, fault):
    monkeypatch.setitem(CONTENDERS, name, FAULTS[fault])
    expected = {"cattn": ("ok", 1), "pytorch": ("ok", 1), name: ("wrong", 0)}
    assert statuses(race(CASE, ["pytorch"], "alternate", "cpu")) == expected


@pytest.mark.parametrize(
    ("dtype", "change"), [("bf16", late_rows_too_large), ("fp32", lambda out: out.half().float())]
)
def test_cattn_is_held_to_the_accuracy_rule(monkeypatch, dtype, change):
    monkeypatch.setitem(CONTENDERS, "cattn", altered(change))
    assert race(replace(CASE, dtype=dtype), [], "alternate", "cpu")["cattn"].status == "wrong"


def test_being_right_only_once_is_caught(monkeypatch):
    factors = iter([1])
    monkeypatch.setitem(CONTENDERS, "cattn", altered(lambda out: out * next(factors, 0)))
    assert race(CASE, [], "alternate", "cpu")["cattn"].status == "wrong"


BACKWARD = replace(CASE, kv_heads=1, backward=True)


def with_gradient_altered(index, change):
    def prepare(case, inputs):
        views = [tensor.view_as(tensor) for tensor in inputs.qkv]
        views[index].register_hook(lambda gradient: change(gradient.clone()))
        return prepare_cattn(case, Inputs(*views))

    return prepare


@pytest.mark.parametrize("index", range(3), ids=["dq", "dk", "dv"])
@pytest.mark.parametrize(
    ("dtype", "change", "status"),
    [
        ("bf16", torch.clone, "ok"),
        ("bf16", one_nan, "wrong"),
        ("bf16", late_rows_too_large, "wrong"),
        ("bf16", lambda gradient: gradient.flip(0), "wrong"),
        ("fp32", lambda gradient: gradient.half().float(), "wrong"),
    ],
)
def test_each_gradient_is_held_to_the_accuracy_rule(monkeypatch, index, dtype, change, status):
    monkeypatch.setitem(CONTENDERS, "cattn", with_gradient_altered(index, change))
    assert race(replace(BACKWARD, dtype=dtype), [], "alternate", "cpu")["cattn"].status == status


def test_the_backward_is_timed_alone_and_checked_again(monkeypatch):
    forwards, factors = [], iter([1])

    def prepare(case, inputs):
        call = with_gradient_altered(1, lambda dk: dk * next(factors, 0))(case, inputs)
        return replace(call, run=lambda: forwards.append(case) or call.run())

    monkeypatch.setitem(CONTENDERS, "cattn", prepare)
    assert statuses(race(BACKWARD, [], "alternate", "cpu")) == {"cattn": ("wrong", 1)}
    assert len(forwards) == 1


def test_the_deterministic_mode_must_repeat_its_bits(monkeypatch):
    case = replace(BACKWARD, dtype="fp32", deterministic=True)
    entries = race(case, ["ordinary"], "alternate", "cpu")
    assert statuses(entries) == {"cattn": ("ok", 1), "ordinary": ("ok", 1)}

    factors = cycle([1, 1 + 2**-22])
    wavering = with_gradient_altered(0, lambda dq: dq * next(factors))
    monkeypatch.setitem(CONTENDERS, "cattn", wavering)
    assert "different bits" in race(case, [], "alternate", "cpu")["cattn"].note


@pytest.mark.parametrize("lost", [None, 0, 1, 2], ids=["none", "dq", "dk", "dv"])
def test_a_training_step_is_timed_only_with_the_right_gradients(monkeypatch, lost):
    right = training.ATTENTIONS["cattn"]

    def attention(*qkv):
        return right(*(x.detach() if index == lost else x for index, x in enumerate(qkv)))

    monkeypatch.setitem(training.ATTENTIONS, "cattn", attention)
    case = replace(square(2, 96, 2, 16, True, "fp32"), layers=2)
    ours = ("ok", 1) if lost is None else ("wrong", 0)
    entries = training.race_training(case, ["pytorch"], "step", "cpu")
    assert statuses(entries) == {"cattn": ours, "pytorch": ("ok", 1)}


@pytest.mark.parametrize(("ours", "theirs", "turns"), [(0.1, 2, 1), (0.01, 0.5, 3), (2, 9, 3)])
def test_only_a_slow_peer_that_is_far_behind_loses_turns(ours, theirs, turns):
    timers = {
        "cattn": SimpleNamespace(turn=lambda: ours),
        "pytorch": SimpleNamespace(turn=lambda: theirs),
    }
    entries = {name: Entry() for name in timers}
    take_turns(timers, entries, 3)
    assert statuses(entries) == {"cattn": ("ok", 3), "pytorch": ("ok", turns)}


@pytest.mark.parametrize("backward", [False, True])
def test_one_thread_does_two_heads_alone(monkeypatch, backward):
    threads, before, name = [], torch.get_num_threads(), "backward" if backward else "forward"
    native = getattr(cattn._native, name)
    monkeypatch.setattr(
        cattn._native, name, lambda *a: threads.append(torch.get_num_threads()) or native(*a)
    )
    case = replace(square(1, 64, 6, 16, False, "fp32"), backward=backward)
    entries = race(case, ["one-thread", "one-thread-peak"], "alternate", "cpu")
    assert set(statuses(entries).values()) == {("ok", 1)}
    assert entries["one-thread"].flop == case.flop / 3
    assert threads[:2] == [before, 1] and threads.count(1) >= len(threads) / 3
    assert torch.get_num_threads() == before


def test_a_peer_that_refuses_is_recorded_with_its_reason():
    entries = race(CASE, ["cudnn"], "alternate", "cpu")
    assert statuses(entries) == {"cattn": ("ok", 1), "cudnn": ("refused", 0)}
    assert "RuntimeError" in entries["cudnn"].note
