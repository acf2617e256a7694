"""The ring's benchmark at a small size, what becomes of a wrong ring, and the summary's sums."""

import json
from dataclasses import replace

import pytest
import torch

from bench.results import Entry
from bench.ring import __main__ as command
from bench.ring.race import Outcome
from bench.ring.report import Rings, shortest_hidden_shard
from cattn.distributed import _parts, _ring_passes

pytestmark = pytest.mark.usefixtures("one_round")

LARGE = command.CASES["cuda"]


@pytest.fixture
def run(tmp_path):
    threads = torch.get_num_threads()

    def run(*options):
        small = ["--device", "cpu", "--length", "203", "--heads", "4", "2", "--out", str(tmp_path)]
        status = command.main([*small, *options])
        return status, json.loads((tmp_path / "cpu-ring.json").read_text())["outcomes"]

    yield run
    torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_eight_ranks_are_checked_and_timed_in_both_passes(run, capsys, dtype):
    status, outcomes = run("--dtype", dtype)
    assert status == 0 and [x["case"]["backward"] for x in outcomes] == [False, True]
    for outcome in outcomes:
        singles = outcome["singles"]
        assert list(singles) == ["single call", "single call on 2 heads"]
        assert sum(x["flop"] for x in outcome["ranks"]) == singles["single call"]["flop"]
        for entry in [*outcome["ranks"], *singles.values()]:
            assert 0 < entry["error"] <= 1 and len(entry["seconds"]) == 1
    assert "shard at 450 GB/s" in capsys.readouterr().out


@pytest.mark.parametrize("direction", command.PASSES)
def test_a_ring_that_leaves_work_out_is_not_timed(run, monkeypatch, capsys, direction):
    if direction == "forward":
        monkeypatch.setattr(_parts.Parts, "make_room", lambda parts, _: parts._waiting.clear())
    else:
        monkeypatch.setattr(_ring_passes._Sums, "collect", lambda *_: None)
    status, (outcome,) = run("--pass", direction)
    assert status == 1 and "not measured" in capsys.readouterr().out
    assert all(x["status"] == "wrong" and not x["seconds"] for x in outcome["ranks"])


@pytest.mark.parametrize("options", ["--ranks 0", "--heads 4 3", "--link 0", "--spare -1"])
def test_bad_options_are_named(run, capsys, options):
    with pytest.raises(SystemExit):
        run(*options.split())
    assert f"error: {options.split()[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("seconds", "verdict"), [(1.1, "90.9% | at least 90%: met"), (1.2, "MISS")]
)
def test_the_slowest_rank_is_held_against_the_fastest_single_call(seconds, verdict):
    ranks = [Entry(flop=1, seconds=[x]) for x in [1] * 7 + [seconds]]
    singles = {"long": Entry(flop=8, seconds=[9]), "short": Entry(flop=1, seconds=[1])}
    rings = Rings("cuda", {"device": "a GPU"}, 0, [450], [Outcome(LARGE, ranks, singles)])
    assert verdict in rings.report()


def test_the_shard_lengths_of_the_manual():
    assert shortest_hidden_shard(LARGE, 826e12, 450e9) == 918
    assert shortest_hidden_shard(replace(LARGE, kv_heads=32), 826e12, 50e9) == 33040
    assert shortest_hidden_shard(replace(LARGE, backward=True), 653e12, 450e9) == 581
