"""Every serving race, made small enough for a test, and what becomes of wrong contenders."""

import json
from dataclasses import replace

import pytest
import torch

import cattn
from bench.results import Entry
from bench.serving import __main__ as command
from bench.serving.race import run_race
from bench.serving.report import Outcome
from bench.serving.suites import SUITES, Contender, Keys, Race, Target

pytestmark = pytest.mark.usefixtures("one_round")

LENGTH = 64


def shrunk(race):
    """At most three short sequences, in two copies if the race has several."""

    def shrink(contender):
        keys = contender.keys
        lengths = (LENGTH,) * min(len(keys.lengths), 3)
        if len(set(keys.lengths)) > 1:
            lengths = (LENGTH, 3 * LENGTH, LENGTH)
        return replace(
            contender,
            keys=replace(keys, lengths=lengths),
            queries=min(contender.queries, LENGTH),
            page_size=min(contender.page_size, LENGTH // 2),
        )

    contenders = {name: shrink(contender) for name, contender in race.contenders.items()}
    both = 2 * max(contender.keys.bytes for contender in contenders.values())
    return replace(race, contenders=contenders, rotation_bytes=min(race.rotation_bytes, both))


def statuses(entries):
    return {name: entry.status for name, entry in entries.items()}


@pytest.mark.parametrize(
    "race",
    [
        pytest.param(shrunk(race), id=f"{device} {suite} {race.name}")
        for device, suites in SUITES.items()
        for suite, races in suites.items()
        for race in races
    ],
)
def test_every_race_runs_and_is_judged(race):
    entries = run_race(race, "cpu")
    expected = {x: "refused" if y.by == "cudnn" else "ok" for x, y in race.contenders.items()}
    assert statuses(entries) == expected, entries
    for target in race.targets:
        verdict = Outcome("", race, entries).judge(target)[-1]
        assert (verdict == "not measured") == ("cuDNN" in target.measure)


def test_bytes_and_work_are_those_of_the_shapes():
    (latent,), (fp8,) = SUITES["cuda"]["latent"], SUITES["cuda"]["fp8"]
    assert latent.contenders["128 heads"].keys.bytes == 64 * 4096 * 576 * 2
    assert latent.contenders["128 heads"].flop == 2 * (576 + 512) * 64 * 4096 * 128
    assert [x.keys.bytes for x in fp8.contenders.values()] == [2**29, 2**28, 2**28]
    assert Contender(Keys((10,)), queries=4, heads=1).flop == 2 * 256 * (7 + 8 + 9 + 10)


@pytest.mark.parametrize(
    ("suite", "name", "option", "spoil"),
    [
        ("ragged", "pages of 16", "k_lengths", lambda lengths: lengths.clamp(max=LENGTH)),
        ("pages", "pages of 1", "page_table", lambda table: table.roll(1, 0)),
        ("drafts", "four in a tree", "tree_mask", torch.ones_like),
        ("fp8", "fp8", "v_scale", lambda scales: scales.flip(0)),
    ],
)
def test_a_wrong_result_is_not_timed(monkeypatch, suite, name, option, spoil):
    def wrong(*tensors, right=cattn.cache_attention, **options):
        return right(*tensors, **options | {option: spoil(options[option])})

    monkeypatch.setattr(cattn, "cache_attention", wrong)
    race = shrunk(SUITES["cuda"][suite][0])
    entry = run_race(replace(race, contenders={name: race.contenders[name]}), "cpu")[name]
    assert (entry.status, entry.seconds) == ("wrong", [])


def test_a_target_is_judged_by_speed():
    ours = Contender(Keys((1000,), kv_heads=1, dim=250))
    entries = {"fast": Entry(seconds=[1e-6]), "slow": Entry(seconds=[9e-6, 2e-6, 1e-6])}
    judge = Outcome("", Race("", dict.fromkeys(entries, ours), []), entries).judge
    assert judge(Target("fast", "slow", 1.7))[1::2] == ["2.000x", "met"]
    assert judge(Target("slow", "fast", 0.8))[1::2] == ["0.500x", "MISSED"]
    assert judge(Target("slow", "GB/s", 499))[1::2] == ["500.0", "met"]


def test_the_command_goes_on_after_a_contender_brings_its_worker_down(
    monkeypatch, tmp_path, capsys
):
    good = Contender(Keys((LENGTH,)))
    contenders = {"impossible": Contender(Keys((-1,))), "good": good}
    races = [
        Race("first", contenders, [Target("impossible", "good", 1)], rotation_bytes=0),
        Race("second", {"good": good}, [Target("good", "GB/s", 1e-9)], rotation_bytes=0),
    ]
    monkeypatch.setitem(SUITES, "cpu", {"decode": races})
    assert command.main(["--device", "cpu", "--out", str(tmp_path)]) == 1
    assert "FAILED decode first, impossible: crashed" in capsys.readouterr().err
    outcomes = json.loads((tmp_path / "cpu-serving.json").read_text())["outcomes"]
    assert [len(outcome["entries"]["good"]["seconds"]) for outcome in outcomes] == [5, 5]
    report = (tmp_path / "cpu-serving.md").read_text()
    assert "| not measured |" in report
    assert "| met |" in report
