"""Contenders that are right are timed; those that are wrong or refuse are not."""

import math
from dataclasses import replace
from importlib.util import find_spec
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch

import cattn
from bench import search
from bench.contenders import CONTENDERS, RANKS, gpt, pytorch
from bench.problem import Problem
from bench.race import race, take_turns
from bench.results import Entry
from bench.suites import SUITES
from bench.timing import METHODS

FULL = Problem(3, 90, 90, 4, 2, 16)
CAUSAL = replace(FULL, causal=True)
LONG = Problem(2, 600, 600, 2, 2, 32, causal=True)
DECODE = replace(CAUSAL, queries=4, interface="cache", page_size=16, cold=True)
FP8 = replace(LONG, queries=200, keys=200, kv_dtype="fp8", fp8_queries=True, token_scales=True)

both_passes = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


def shrunk(problem):
    """The same features on at most three short sequences."""
    lengths = (
        sorted({*problem.lengths})[:3]
        if problem.k_lengths or problem.q_lengths
        else problem.lengths[:2]
    )
    queries, keys = zip(*((min(q, 17 + q % 13), 30 + k % 13) for q, k in lengths), strict=True)
    if problem.queries == problem.keys and not problem.tree:
        queries = keys
    small = replace(problem, kv_heads=1, heads=min(problem.heads // problem.kv_heads, 2))
    small = replace(small, window=min(problem.window, 7)).with_lengths(queries, keys)
    return replace(small, documents=(9, small.keys - 9)) if problem.documents else small


@pytest.mark.parametrize(
    "suite",
    [
        x
        for suites in SUITES.values()
        for x in suites
        if x.method in ("burst", "alternate", "brief", "host")
    ],
    ids=lambda suite: f"{suite.name} {suite.direction}",
)
def test_every_suite_runs_in_small(statuses, suite):
    runs = {}  # one for each combination of features
    for case, problem in suite.problems.items():
        runs[(*problem.features, problem.mask, problem.score, problem.interface)] = (
            problem,
            suite.contenders_in(case),
        )
    for problem, names in runs.values():
        names = [x for x in names if not CONTENDERS[x].is_peer or x in ("standard", "pytorch")]
        assert {*statuses(shrunk(problem), *names)} == {"ok"}, statuses.entries


@pytest.mark.parametrize("kind", search.KINDS)
def test_drawn_problems_run_and_pytorch_is_given_the_same(statuses, monkeypatch, kind):
    monkeypatch.setitem(search.BUDGETS, "cpu", search.Budget(3e7, 2**21, 2**20, 2**18, 32))
    for problem in search.search_suite(0, (kind,), 40, "cpu").problems.values():
        theirs = "refused" if CONTENDERS["pytorch"].refusal(problem) else "ok"
        assert statuses(problem, "cattn", "pytorch") == ["ok", theirs], (problem, statuses.entries)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "problem",
    [
        replace(CAUSAL, mask="bool", documents=(30, 1, 59)),
        replace(FULL, mask="bool", scattered=True),
        replace(FULL, queries=40, softcap=2.0, alibi=True),
        CAUSAL.with_lengths((9, 40), (20, 40)),
        replace(CAUSAL, score="table"),
        replace(FULL, mask="function", image=5),
    ],
)
def test_flex_is_given_the_same_problem(statuses, monkeypatch, problem):
    monkeypatch.setattr(pytorch, "_compile", lambda function: function)
    assert statuses(replace(problem, dtype="fp32"), "cattn", "flex") == ["ok", "ok"]


@pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is not installed")
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_openvino_computes_in_no_less_than_the_dtype(statuses, dtype):
    assert statuses(replace(CAUSAL, kv_heads=4, dtype=dtype), "cattn", "openvino") == ["ok", "ok"]
    assert statuses.entries["openvino"].note in (f"computes in {dtype}", "computes in fp32")


def test_a_peer_never_races_with_a_feature_left_out(statuses):
    peers = [name for name, x in CONTENDERS.items() if x.is_peer]
    assert {*statuses(replace(CAUSAL, invariant=True), *peers)} == {"refused"}
    assert statuses(CAUSAL, "cattn", "cudnn") == ["ok", "refused"]
    assert "RuntimeError" in statuses.entries["cudnn"].note


@pytest.fixture
def alter(monkeypatch):
    """Passes a function's output through `after`, and changes its keywords."""

    def alter(after=lambda out: out, where=(cattn, "attention"), **changes):
        right = getattr(*where)

        def altered(*tensors, **options):
            return after(
                right(*tensors, **options | {x: f(options[x]) for x, f in changes.items()})
            )

        monkeypatch.setattr(*where, altered)

    return alter


def one_nan(x):
    x[1, -299, -1, 5] = math.nan
    return x


def late_rows_too_large(x):
    x[:, 500:] *= 1.1
    return x


@pytest.mark.parametrize(
    ("dtype", "fault"),
    [
        ("bf16", lambda out: out.flip(2)),
        ("bf16", lambda out: out[:, 1:]),
        ("bf16", torch.zeros_like),
        ("bf16", one_nan),
        ("bf16", late_rows_too_large),
        ("fp32", lambda out: out.half().float()),
    ],
)
def test_a_wrong_output_is_caught_and_not_timed(statuses, alter, dtype, fault):
    alter(fault)
    assert statuses(replace(LONG, dtype=dtype), "cattn", "pytorch") == ["wrong", "ok"]
    assert not statuses.entries["cattn"].seconds


def test_a_wrong_peer_is_caught_even_under_dropout(statuses, alter):
    rates, where = [], (pytorch, "scaled_dot_product_attention")
    right = getattr(*where)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*where, lambda *x, **y: rates.append(y.get("dropout_p", 0)) or right(*x, **y))
        assert statuses(replace(CAUSAL, dropout=0.1), "cattn", "pytorch") == ["ok", "ok"]
    assert rates == [0.1, 0, 0.1]
    assert statuses.entries["pytorch"].note == "checked with dropout off"
    alter(where=where, is_causal=lambda _: False)
    for problem in (CAUSAL, replace(CAUSAL, dropout=0.1)):
        assert statuses(problem, "cattn", "pytorch") == ["ok", "wrong"]


def test_being_right_only_once_is_caught(statuses, alter):
    factors = iter([1])
    alter(lambda out: out * next(factors, 0))
    assert statuses(CAUSAL) == ["wrong"]


@both_passes
@pytest.mark.parametrize(
    ("changes", "option", "spoil"),
    [
        ({"window": 60}, "window", lambda _: (50, 0)),
        ({"mask": "bool", "prefix": 20}, "mask", lambda _: torch.ones(90, 90).bool().tril()),
        ({"bias": True}, "bias", lambda bias: bias * 0),
        ({"softcap": 50.0}, "softcap", lambda _: None),
        ({"alibi": True}, "alibi", lambda _: None),
        ({"sinks": True}, "sinks", lambda sinks: sinks - 9),
        ({"dropout": 0.1}, "seed", lambda seed: seed + 1),
    ],
)
def test_spoiling_an_option_is_caught(statuses, alter, changes, option, spoil, backward):
    problem = replace(CAUSAL, backward=backward, **changes)
    assert statuses(problem) == ["ok"]
    alter(**{option: spoil})
    assert statuses(problem) == ["wrong"]


@pytest.mark.parametrize(
    ("problem", "option", "spoil"),
    [
        (DECODE.with_lengths((1, 1), (30, 90)), "k_lengths", lambda x: x.clamp(max=30)),
        (DECODE, "page_table", lambda table: table.roll(1, 0)),
        (replace(DECODE, keys=8, tree=4), "tree_mask", torch.ones_like),
        (replace(DECODE, kv_dtype="fp8"), "v_scale", lambda scales: scales * 1.1),
        (replace(DECODE, dim=32, kv_dtype="q4_0"), "page_table", lambda table: table.roll(1, 0)),
    ],
)
def test_spoiling_a_cache_is_caught(statuses, alter, problem, option, spoil):
    assert statuses(problem) == ["ok"]
    alter(where=(cattn, "cache_attention"), **{option: spoil})
    assert statuses(problem) == ["wrong"]


def test_ignoring_the_scales_of_fp8_keys_is_caught(statuses, monkeypatch):
    def careless(q, k, v, attention=cattn.attention, **options):
        if isinstance(k, cattn.Quantized):
            k = k._replace(scale=k.scale.mean().expand_as(k.scale))
        return attention(q, k, v, **options)

    monkeypatch.setattr(cattn, "attention", careless)
    assert statuses(FP8, "cattn", "quantizing", "plain") == ["wrong", "wrong", "ok"]


@pytest.fixture
def alter_gradient(monkeypatch):
    """Returns the list of the forward passes that ran."""

    def alter(name, change):
        forwards = []

        def attention(q, k, v, right=cattn.attention, **options):
            given = {"q": q, "k": k, "v": v} | options
            given[name] = given[name][...]
            given[name].register_hook(lambda gradient: change(gradient.clone()))
            forwards.append(name)
            return right(**given)

        monkeypatch.setattr(cattn, "attention", attention)
        return forwards

    return alter


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks"])
@pytest.mark.parametrize(
    ("dtype", "factor", "status"),
    [("bf16", 1, "ok"), ("bf16", 1.2, "wrong"), ("fp32", 1.001, "wrong")],
)
def test_each_gradient_is_checked(statuses, alter_gradient, name, dtype, factor, status):
    alter_gradient(name, lambda gradient: gradient * factor)
    assert statuses(replace(CAUSAL, dtype=dtype, bias=True, sinks=True, backward=True)) == [status]


def test_the_backward_is_timed_alone_and_checked_again(statuses, alter_gradient):
    factors = iter([1])
    forwards = alter_gradient("k", lambda dk: dk * next(factors, 0))
    assert statuses(replace(CAUSAL, backward=True)) == ["wrong"]
    assert len(forwards) == len(statuses.entries["cattn"].seconds) == 1


def test_the_deterministic_mode_must_repeat_its_bits(statuses, alter_gradient):
    factors = cycle([1, 1 + 2**-22])
    alter_gradient("q", lambda dq: dq * next(factors))
    assert statuses(replace(CAUSAL, dtype="fp32", backward=True, deterministic=True)) == ["wrong"]
    assert "different bits" in statuses.entries["cattn"].note


def test_each_way_to_call_cattn_is_given_its_own_problem(statuses, monkeypatch):
    calls = []

    def watched(*tensors, right=cattn.attention, **options):
        calls.append((torch.get_num_threads(), {name: type(x) for name, x in options.items()}))
        return right(*tensors, **options)

    monkeypatch.setattr(cattn, "attention", watched)
    problem, names = (
        replace(FULL, mask="bool", scattered=True),
        ("unprepared", "plain", "one-thread"),
    )
    assert {*statuses(problem, "cattn", *names)} == {"ok"}
    assert [x for _, x in calls[:3]] == [{"mask": cattn.Summary}, {"mask": torch.Tensor}, {}]
    assert [threads for threads, _ in calls[2:4]] == [torch.get_num_threads(), 1]
    assert [x.flop / FULL.flop for x in statuses.entries.values()] == [0.5, 0.5, 1, 0.25]


@pytest.mark.parametrize(
    ("method", "ours", "theirs", "turns"),
    [("brief", 0.1, 2, 1), ("brief", 0.01, 0.5, 3), ("brief", 2, 9, 3), ("gpu-search", 1, 0.3, 1)],
)
def test_only_a_peer_that_has_lost_loses_turns(method, ours, theirs, turns):
    call, seconds = SimpleNamespace(repetitions=1), {"cattn": ours, "fa4": 0.1, "pytorch": theirs}
    timers = {x: SimpleNamespace(turn=lambda t=t: t, call=call) for x, t in seconds.items()}
    entries = {name: Entry() for name in timers}
    take_turns(timers, entries, METHODS[method])
    assert [len(entry.seconds) for entry in entries.values()] == [3, 3, turns]


@pytest.mark.parametrize("lost", [None, 0, 1, 2], ids=["none", "dq", "dk", "dv"])
def test_a_training_step_is_timed_only_with_the_right_gradients(statuses, monkeypatch, lost):
    def attention(*qkv, right=gpt.ATTENTIONS["cattn"]):
        return right(*(x.detach() if index == lost else x for index, x in enumerate(qkv)))

    monkeypatch.setitem(gpt.ATTENTIONS, "cattn", attention)
    problem = Problem(2, 96, 96, 2, 2, 16, dtype="fp32", causal=True, work="gpt", layers=2)
    ours = "ok" if lost is None else "wrong"
    assert statuses(problem, "cattn", "pytorch", method="step") == [ours, "ok"]


@both_passes
def test_a_ring_that_leaves_work_out_is_not_timed(monkeypatch, backward):
    from cattn.distributed import _parts, _ring_passes

    problem = replace(CAUSAL, batch=1, queries=203, keys=203, backward=backward)
    ranks = [f"rank-{rank}" for rank in range(RANKS)]
    entries = race(problem, ranks, "alternate", "cpu", 1).values()
    assert {x.status for x in entries} == {"ok"} and sum(x.flop for x in entries) == problem.flop
    if backward:
        monkeypatch.setattr(_ring_passes._Sums, "collect", lambda *_: None)
    else:
        monkeypatch.setattr(_parts.Parts, "make_room", lambda parts, _: parts._waiting.clear())
    entries = race(problem, ranks, "alternate", "cpu", 1).values()
    assert all(x.status == "wrong" and not x.seconds for x in entries)


@pytest.mark.skipif(not find_spec("jax"), reason="JAX is not installed")
@pytest.mark.parametrize("backward", [False, True])
def test_jax_and_its_peer_are_given_the_same_problem(statuses, backward):
    problem = replace(CAUSAL, work="jax", backward=backward, dtype="bf16")
    assert statuses(problem, "cattn", "from-torch", "jax.nn", method="model") == ["ok"] * 3


@pytest.mark.parametrize("work", ["jvp", "row max"])
def test_a_wrong_second_result_is_noticed(statuses, monkeypatch, work):
    forward = cattn._native.forward

    def spoilt(library, problem):
        *results, last = forward(library, problem)
        wrong = results[-1] if work == "jvp" else last
        wrong *= 0.9
        return *results, last

    monkeypatch.setattr(cattn._native, "forward", spoilt)
    monkeypatch.setattr(cattn._native, "forward_if_plain", lambda *_: None)
    assert statuses(replace(CAUSAL, work=work)) == ["wrong"]
