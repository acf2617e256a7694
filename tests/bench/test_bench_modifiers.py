"""Masks, biases, soft caps, ALiBi, sinks and dropout: each contender's call, and its check."""

import math
from dataclasses import replace

import pytest
import torch

import cattn
from bench import contenders, dropout, flex_peer
from bench.cases import Case
from bench.contenders import CONTENDERS, prepare_cattn, prepare_pytorch
from bench.inputs import make_inputs
from bench.modifiers import boolean_mask
from bench.race import race
from bench.suites import SUITES

pytestmark = pytest.mark.usefixtures("one_round")

FULL = Case("", 3, 90, 90, 4, 2, 16)
CAUSAL = replace(FULL, causal=True)
DOCUMENTS = replace(CAUSAL, batch=1, documents=(30, 1, 59))
CASES = {
    "documents": replace(DOCUMENTS, dense="bool"),
    "window": replace(CAUSAL, window=7, dense="additive"),
    "random": replace(FULL, dense="bool", scattered=True),
    "bias": replace(FULL, bias=True),
    "softcap": replace(CAUSAL, softcap=50.0),
    "alibi": replace(CAUSAL, alibi=True),
    "dropout": replace(CAUSAL, dropout=0.1),
    "sinks": replace(CAUSAL, sinks=True),
    "all": replace(
        FULL, queries=40, bias=True, softcap=3.0, alibi=True, sinks=True, dropout=0.5, causal=True
    ),
}

both_passes = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


def statuses(case, *peers):
    return {name: entry.status for name, entry in race(case, peers, "alternate", "cpu").items()}


@pytest.mark.parametrize(
    "case",
    [FULL, DOCUMENTS, replace(DOCUMENTS, causal=False), replace(CAUSAL, queries=20, window=7)],
)
def test_a_dense_mask_shows_the_keys_that_are_counted(case):
    rows = boolean_mask(case, torch.device("cpu"))
    expected = [list(case.visible_keys(query)) for query in range(case.queries)]
    assert [row.nonzero().flatten().tolist() for row in rows] == expected


def test_a_random_mask_shows_the_pairs_that_are_counted():
    mask = boolean_mask(CASES["random"], torch.device("cpu"))
    assert mask.sum() == CASES["random"].pairs == FULL.pairs / 2
    assert len(mask.unique(dim=0)) == FULL.queries


@both_passes
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("name", CASES)
def test_contenders_agree_with_the_reference(name, dtype, backward):
    case = replace(CASES[name], dtype=dtype, backward=backward)
    expected = dict.fromkeys(["cattn", "unprepared", "plain", "pytorch"], "ok")
    if case.softcap or case.sinks:
        expected["pytorch"] = "refused"
    assert statuses(case, "unprepared", "plain", "pytorch") == expected


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "case",
    [CASES["documents"], CASES["random"], replace(FULL, queries=40, softcap=2.0, alibi=True)],
    ids=["documents", "random", "cap and alibi"],
)
def test_flex_is_given_the_same_problem(monkeypatch, case):
    pytest.importorskip("torch.nn.attention.flex_attention")
    monkeypatch.setattr(flex_peer, "_compile", lambda function: function)
    assert statuses(replace(case, dtype="fp32"), "flex")["flex"] == "ok"


def test_only_the_summary_tells_the_ways_to_give_a_mask_apart(monkeypatch):
    calls = []
    monkeypatch.setattr(cattn, "attention", lambda *_, **options: calls.append(options))
    case = replace(CASES["window"], dense="bool")
    for name in ("cattn", "unprepared", "plain"):
        CONTENDERS[name](case, make_inputs(case, "cpu")).run()
    prepared, unprepared, plain = calls
    assert set(prepared) == set(unprepared) == {"mask", "deterministic"}
    assert (type(prepared["mask"]), type(unprepared["mask"])) == (cattn.Summary, torch.Tensor)
    assert plain == {"causal": True, "window": (6, 0), "deterministic": False}


@both_passes
@pytest.mark.parametrize("name", ["random", "bias", "softcap", "alibi", "dropout", "sinks"])
def test_leaving_a_modifier_out_is_caught(monkeypatch, name, backward):
    def without(case, inputs):
        call = prepare_cattn(case.plain, inputs)
        # Autograd refuses an input that the output does not depend on.
        return replace(call, run=lambda: call.run() + sum(0 * x.sum() for x in inputs.given))

    monkeypatch.setitem(CONTENDERS, "cattn", without)
    assert statuses(replace(CASES[name], backward=backward)) == {"cattn": "wrong"}


@both_passes
def test_dropping_other_weights_is_caught(monkeypatch, backward):
    def reseeded(case, inputs):
        with monkeypatch.context() as patch:
            patch.setattr(dropout, "OFFSET", dropout.OFFSET + 1)
            return prepare_cattn(case, inputs)

    monkeypatch.setitem(CONTENDERS, "cattn", reseeded)
    assert statuses(replace(CASES["dropout"], backward=backward)) == {"cattn": "wrong"}


@pytest.mark.parametrize("name", ["bias", "sinks"])
@pytest.mark.parametrize(
    ("dtype", "factor", "status"),
    [
        ("bf16", 1, "ok"),
        ("bf16", 1.1, "wrong"),
        ("fp32", 1.001, "wrong"),
        ("bf16", math.nan, "wrong"),
    ],
)
def test_the_gradients_of_bias_and_sinks_are_checked(monkeypatch, name, dtype, factor, status):
    def prepare(case, inputs):
        view = getattr(inputs, name)[...]
        view.register_hook(lambda gradient: gradient * factor)
        return prepare_cattn(case, inputs._replace(**{name: view}))

    monkeypatch.setitem(CONTENDERS, "cattn", prepare)
    assert statuses(replace(CASES[name], dtype=dtype, backward=True)) == {"cattn": status}


def test_a_peer_is_checked_without_dropout_but_timed_with_it(monkeypatch):
    rates, attend = [], contenders.scaled_dot_product_attention

    def watched(*tensors, **options):
        rates.append(options.get("dropout_p", 0))
        return attend(*tensors, **options)

    monkeypatch.setattr(contenders, "scaled_dot_product_attention", watched)
    entry = race(CASES["dropout"], ["pytorch"], "alternate", "cpu")["pytorch"]
    assert (entry.status, entry.note) == ("ok", "checked with dropout off")
    assert rates == [0.1, 0, 0.1]

    def unmasked(case, inputs):
        return prepare_pytorch(replace(case, causal=False), inputs)

    monkeypatch.setitem(CONTENDERS, "pytorch", unmasked)
    assert statuses(CASES["dropout"], "pytorch")["pytorch"] == "wrong"


@pytest.mark.parametrize("peer", ["standard", "flex", "openvino"])
def test_a_peer_without_dropout_is_not_timed_as_if_it_had_it(peer):
    assert statuses(replace(CASES["dropout"], kv_heads=4), peer)[peer] == "refused"


def test_the_plain_path_counts_its_own_work():
    entries = race(CASES["random"], ["plain"], "alternate", "cpu")
    assert entries["plain"].flop == 2 * entries["cattn"].flop == FULL.flop


def test_each_gpu_modifier_meets_the_peer_that_has_it():
    (suite,) = (suite for suite in SUITES["cuda", "forward"] if suite.name == "modifiers")
    assert {case.name: suite.peers_in(case) for case in suite.cases if case.dim == 64} == {
        "softcap/d64": ["plain", "flex"],
        "alibi/d64": ["plain", "flex"],
        "dropout/d64": ["plain", "cudnn"],
        "sinks/d64": ["plain"],
    }
