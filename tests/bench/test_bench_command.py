"""`python -m bench` from its arguments to its files, and the summaries of known timings."""

import json
import os
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch

import cattn
from bench.__main__ import main
from bench.cases import square
from bench.contenders import CONTENDERS, prepare_cattn
from bench.results import Entry, Results, Row, Section, load, save
from bench.suites import SUITES
from bench.summary import summarise
from bench.worker import Worker, announce, compile_flex

TINY = [square(1, 48, 2, 16, causal, "fp32") for causal in (False, True)]


@pytest.fixture
def run_with_worker(monkeypatch, tmp_path):
    for direction in ("forward", "backward"):
        cases = [replace(case, backward=direction == "backward") for case in TINY]
        suite = replace(SUITES["cpu", direction][0], cases=cases)
        monkeypatch.setitem(SUITES, ("cpu", direction), [suite])
    return lambda *arguments: main(["--device", "cpu", "--out", str(tmp_path), *arguments])


@pytest.fixture
def run(monkeypatch, run_with_worker):
    """Measures in this process, where a test can replace a contender."""
    monkeypatch.setattr(Worker, "call", lambda _, function, *given, **__: function(*given))
    return run_with_worker


def test_a_run_writes_a_table_json_and_a_plot_that_can_be_redrawn(run, tmp_path):
    assert run("--case", "causal", "--peers", "peak", "standard") == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cpu.json", "cpu.md", "cpu.png"]
    assert (tmp_path / "cpu.png").read_bytes().startswith(b"\x89PNG")

    data = json.loads((tmp_path / "cpu.json").read_text())
    assert {"device", "architecture", "threads", "cattn", "PyTorch"} <= set(data["machine"])
    (row,) = data["sections"][0]["rows"]
    rounds = {name: len(entry["seconds"]) for name, entry in row["entries"].items()}
    assert rounds == {"cattn": 5, "peak": 5, "standard": 5}
    table = (tmp_path / "cpu.md").read_text()
    assert "| fp32/d16/causal/48 |" in table
    assert f"| {row['entries']['cattn']['note']} |" in table

    assert main(["--redraw", str(tmp_path / "cpu.json"), "--out", str(tmp_path / "again")]) == 0
    assert (tmp_path / "again/cpu.md").read_text() == table
    assert (tmp_path / "again/cpu.png").read_bytes() == (tmp_path / "cpu.png").read_bytes()


def test_the_backward_has_files_of_its_own(run, tmp_path):
    assert run("--peers", "--no-plot") == 0
    forward = (tmp_path / "cpu.json").read_text()
    assert run("--pass", "backward", "--case", "causal") == 0
    assert (tmp_path / "cpu.json").read_text() == forward
    (row,) = load(tmp_path / "cpu-backward.json").sections[0].rows
    assert [name for name in row.entries if row.rate(name)] == ["cattn", "peak", "pytorch"]
    assert row.entries["cattn"].flop == row.entries["pytorch"].flop == 2.5 * TINY[1].flop
    assert (tmp_path / "cpu-backward.md").read_text().startswith("# cattn's backward pass on")
    assert (tmp_path / "cpu-backward.png").exists()


def test_one_run_can_measure_both_passes(run, tmp_path):
    assert run("--pass", "forward", "backward", "--peers", "--no-plot") == 0
    for name, backward in [("cpu", False), ("cpu-backward", True)]:
        rows = load(tmp_path / f"{name}.json").sections[0].rows
        assert [(row.case.backward, *row.entries) for row in rows] == [(backward, "cattn")] * 2


def test_a_warm_up_compiles_each_case_that_flex_enters(monkeypatch, capsys):
    compiled = []

    def call(worker, function, case, device, timeout):
        assert (function, device) == (compile_flex, "cuda")
        if case.name == "alibi/d64":
            raise ChildProcessError("no compiler")
        compiled.append((case.name, case.backward))

    monkeypatch.setattr(Worker, "call", call)
    assert main(["--warm-up", "--pass", "forward", "backward", "--case", "/d64"]) == 1
    assert sorted(compiled) == [("softcap/d64", False), ("softcap/d64", True)]
    assert "alibi/d64, backward: FAILED: no compiler" in capsys.readouterr().out


def race_until_a_crash(case, peers, method, device):
    """Runs in the worker, where the contender that the case is named after ends the process."""
    for name in ("cattn", *peers):
        announce(name)
        if name == case.name:
            os._exit(7)
    return {name: Entry(flop=1, seconds=[1]) for name in ("cattn", *peers)}


def test_a_peer_that_crashes_costs_only_itself(run_with_worker, monkeypatch, tmp_path):
    monkeypatch.setattr("bench.__main__.run_case", race_until_a_crash)
    cases = [replace(TINY[0], name="pytorch")]
    monkeypatch.setitem(
        SUITES, ("cpu", "forward"), [replace(SUITES["cpu", "forward"][0], cases=cases)]
    )
    assert run_with_worker("--peers", "pytorch", "standard", "--no-plot") == 0
    (row,) = load(tmp_path / "cpu.json").sections[0].rows
    statuses = {name: entry.status for name, entry in row.entries.items()}
    assert statuses == {"cattn": "ok", "standard": "ok", "pytorch": "crashed"}


def test_a_case_that_crashes_costs_only_itself(run_with_worker, monkeypatch, tmp_path):
    cases = [replace(TINY[0], name="impossible", dim=-1), TINY[1]]
    monkeypatch.setitem(
        SUITES, ("cpu", "forward"), [replace(SUITES["cpu", "forward"][0], cases=cases)]
    )
    assert run_with_worker("--peers", "standard") == 1
    rows = load(tmp_path / "cpu.json").sections[0].rows
    assert [row.entries["cattn"].status for row in rows] == ["crashed", "ok"]
    assert "- grid impossible: crashed: RuntimeError" in (tmp_path / "cpu.md").read_text()


@pytest.mark.parametrize(
    ("function", "argument", "timeout", "reason"),
    [
        (os._exit, 7, None, "ended with status 7"),
        (time.sleep, 600, 0.1, "no result after 0.1 s"),
        (int, "seven", None, "ValueError: invalid literal"),
    ],
)
def test_a_worker_is_replaced_after_a_failure(function, argument, timeout, reason):
    with closing(Worker()) as worker:
        first = worker.call(os.getpid)
        assert worker.call(os.getpid) == first != os.getpid()
        with pytest.raises(ChildProcessError, match=reason):
            worker.call(function, argument, timeout=timeout)
        assert worker.call(os.getpid) != first


def test_a_suite_gets_its_own_variables_and_must_get_its_kernels(
    run_with_worker, monkeypatch, tmp_path
):
    own = replace(SUITES["cpu", "forward"][0], cases=TINY[:1], peers=())
    held = replace(own, environment={"CATTN_CPU_LEVEL": "portable"}, kernels="portable_")
    monkeypatch.setitem(SUITES, ("cpu", "forward"), [held, replace(own, name="avx2", kernels="x")])
    assert run_with_worker("--no-plot") == 1
    first, second = (x.rows[0].entries["cattn"] for x in load(tmp_path / "cpu.json").sections)
    assert (first.status, second.status) == ("ok", "refused")
    assert second.note.startswith(cattn.plan(*torch.ones(3, 1, 48, 2, 16)).kernel)


@pytest.mark.parametrize(
    ("slowness", "limit", "status"), [(20, "1", "skipped"), (20, "100", "ok"), (5, "1", "ok")]
)
def test_only_a_peer_that_is_far_behind_is_skipped(
    run, monkeypatch, tmp_path, slowness, limit, status
):
    def race(case, peers, method, device):
        seconds = {"cattn": 1} | dict.fromkeys(peers, slowness)
        return {name: Entry(flop=case.flop, seconds=[each]) for name, each in seconds.items()}

    monkeypatch.setattr("bench.__main__.run_case", race)
    assert run("--peers", "pytorch", "--skip-slow", limit, "--no-plot") == 0
    rows = load(tmp_path / "cpu.json").sections[0].rows
    assert [row.entries["pytorch"].status for row in rows] == ["ok", status]
    assert ("only 1 of 2 cases" in (tmp_path / "cpu.md").read_text()) == (status == "skipped")


def test_a_wrong_result_fails_the_run(run, monkeypatch, tmp_path):
    def unmasked(case, inputs):
        return prepare_cattn(replace(case, causal=False), inputs)

    monkeypatch.setitem(CONTENDERS, "cattn", unmasked)
    assert run("--peers", "--no-plot") == 1
    assert "## Failures\n\n- grid fp32/d16/causal/48: wrong" in (tmp_path / "cpu.md").read_text()


def test_an_interrupted_run_keeps_the_cases_that_it_finished(run, monkeypatch, tmp_path):
    def interrupted(case, inputs):
        if case.causal:
            raise KeyboardInterrupt
        return prepare_cattn(case, inputs)

    monkeypatch.setitem(CONTENDERS, "cattn", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run("--peers", "--no-plot")
    assert [row.case for row in load(tmp_path / "cpu.json").sections[0].rows] == TINY[:1]
    assert TINY[0].name in (tmp_path / "cpu.md").read_text()


@pytest.mark.parametrize(
    "arguments",
    [("--case", "nothing"), ("--suite", "long"), ("--timeout", "0"), ("--skip-slow", "-1")],
)
def test_a_bad_argument_is_named(run, capsys, arguments):
    with pytest.raises(SystemExit):
        run(*arguments)
    assert " ".join(arguments) in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", "[]", '{"samples": []}'])
def test_redrawing_another_kind_of_file_is_refused(run, capsys, tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(SystemExit):
        run("--redraw", str(tmp_path / "other.json"))
    assert "other.json is not the JSON" in capsys.readouterr().err


def gpu_results(speed_up, direction="forward"):
    """Every GPU suite, with cattn `speed_up` times as fast as peers that do 500 TFLOP/s."""
    results = Results("cuda", {"device": "a GPU"}, "a source", direction=direction)
    for suite in SUITES["cuda", direction]:
        section = Section(suite.name, suite.title, suite.method, list(suite.cases))
        for case in suite.cases:
            seconds = case.flop / 500e12
            entries = {"cattn": Entry(flop=case.flop, seconds=[seconds / speed_up], extra_bytes=64)}
            for peer in suite.peers_in(case):
                entries[peer] = Entry(flop=case.flop, seconds=[seconds])
            section.rows.append(Row(case, entries, suite.multiples.get(case.name)))
        results.sections.append(section)
    return results


def figures(results, index):
    summary = summarise(results, results.sections[index])
    return {figure.what: (figure.measured, figure.verdict) for figure in summary}


def verdicts(speed_up, suite, direction="forward"):
    results = gpu_results(speed_up, direction)
    index = [section.name for section in results.sections].index(suite)
    return [verdict for _, verdict in figures(results, index).values() if verdict]


def test_the_grid_is_judged_against_cudnn_times_the_recorded_multiples():
    grid = figures(gpu_results(1.15), 0)
    assert grid["cattn / cudnn, geometric mean"] == ("1.150x", "met")
    assert grid["cattn / best peer, geometric mean"] == ("1.036x", "met")
    assert grid["cattn / best peer, worst case (d256/causal/16384)"] == ("0.927x", "MISSED")


def test_the_backward_is_judged_against_its_own_targets():
    results = gpu_results(1.15, "backward")
    grid = figures(results, 0)
    assert grid["cattn / cudnn, geometric mean"] == ("1.150x", "MISSED")
    assert grid["cattn / best peer, geometric mean"] == ("0.979x", "MISSED")
    assert grid["cattn / best peer, worst case (d64/causal/16384)"] == ("0.858x", "")

    results = gpu_results(0.9, "backward")
    assert figures(results, 1) == {
        "documents": ("450.0 TFLOP/s", "MISSED"),
        "window": ("450.0 TFLOP/s", "met"),
    }
    assert figures(results, 3) == {
        "d128/causal/4096": ("450.0 TFLOP/s", "met"),
        "deterministic / ordinary": ("0.900x", ""),
    }


def test_masks_and_modifiers_are_judged_case_by_case():
    results = gpu_results(1.3)
    masks, bias, modifiers = range(7, 10)
    window = results.sections[masks].rows[1].entries
    window["unprepared"].seconds[0] /= 14
    window["flex"] = Entry("refused", "no compiler")
    assert figures(results, masks) == {
        "documents/bool: cattn / flex": ("1.300x", "MISSED"),
        "documents/bool: cattn / plain": ("1.300x", ""),
        "documents/bool: unprepared / cudnn": ("1.000x", "MISSED"),
        "window/bool: cattn / flex": ("-", "not measured"),
        "window/bool: cattn / plain": ("1.300x", ""),
        "window/bool: unprepared / cudnn": ("14.000x", "met"),
    }
    assert figures(results, bias) == {"bias: cattn / cudnn": ("1.300x", "met")}
    assert list(figures(results, modifiers).values()) == [("1.300x", "met")] * 8

    results = gpu_results(0.98, "backward")
    assert figures(results, 5) == {"bias: cattn / efficient": ("0.980x", "MISSED")}
    met = [what for what, (_, verdict) in figures(results, 6).items() if verdict == "met"]
    assert met == ["sinks/d64: cattn / plain", "sinks/d128: cattn / plain"]


@pytest.mark.parametrize(("direction", "wide"), [("forward", "met"), ("backward", "MISSED")])
def test_fp32_wide_heads_and_the_portable_kernels_have_targets(direction, wide):
    assert verdicts(3, "wide", direction) == [wide]
    for speed_up, verdict in [(0.99, "MISSED"), (1.01, "met")]:
        assert verdicts(speed_up, "fp32", direction) == [verdict] * 4
        assert verdicts(speed_up, "portable", direction) == [verdict]


def test_fp8_and_sustained_rates_have_a_target_for_each_case():
    assert verdicts(2, "fp8") == ["met", "MISSED"] * 2
    assert verdicts(1.1, "sustained") == ["met", "MISSED"]


def test_scaling_is_judged_for_each_physical_core():
    (suite,) = (suite for suite in SUITES["cpu", "forward"] if suite.name == "server")
    rates = {"cattn": 700, "pytorch": 500, "one-thread": 100, "peak": 900, "one-thread-peak": 120}
    entries = {name: Entry(flop=rate, seconds=[1]) for name, rate in rates.items()}
    rows = [Row(suite.cases[1], entries)]
    for cores, scaling in [(8, ("87.5%", "met")), (16, ("43.8%", "MISSED"))]:
        section = Section("server", "", "", list(suite.cases), rows, cores)
        summary = figures(Results("cpu", {}, "", [section]), 0)
        assert list(summary.values()) == [("1.400x", "met"), scaling, ("7.50x", "")]


def test_every_way_to_call_cattn_can_fail_the_run():
    results = gpu_results(1)
    entries = results.sections[7].rows[0].entries
    entries["unprepared"] = entries["flex"] = Entry("wrong", "far off")
    assert results.failures() == ["masks documents/bool, unprepared: wrong: far off"]


def test_a_target_is_not_judged_on_part_of_a_suite():
    results = gpu_results(2)
    results.sections[0].rows[3].entries["cudnn"] = Entry("refused", "no kernel")
    assert figures(results, 0)["cattn / cudnn, geometric mean"] == ("2.000x", "only 17 of 18 cases")


GROWTHS = {
    "none": (lambda n: 0, "met"),
    "a constant after the first length": (lambda n: 516 * (n > 4096), "met"),
    "a large constant from 65,536": (lambda n: 20_000_000 if n >= 65536 else 516, "met"),
    "linear": (lambda n: 8 * n, "met"),
    "linear in whole tiles, and a constant": (lambda n: 20_000_000 + -(-n // 192) * 1536, "met"),
    "a little more than linear": (lambda n: int(8 * n**1.1), "MISSED"),
    "quadratic": (lambda n: n * n, "MISSED"),
    "a byte for each tile, under a constant": (lambda n: 20_000_000 + (n // 256) ** 2, "MISSED"),
}


@pytest.mark.parametrize("growth", GROWTHS)
def test_memory_may_grow_only_linearly(growth):
    extra_bytes, verdict = GROWTHS[growth]
    results = gpu_results(1)
    long = results.sections[5]
    for row in long.rows:
        row.entries["cattn"].extra_bytes = extra_bytes(row.case.keys)
    assert summarise(results, long)[0].verdict == verdict
    long.rows.pop()
    assert summarise(results, long)[0].verdict == "only 2 of 3 cases"


@pytest.mark.parametrize(
    ("direction", "line"),
    [
        ("forward", "| documents | 600.0 TFLOP/s | at least 575.0 TFLOP/s | met |"),
        ("backward", "| training | cattn at 16,384 tokens | 28.9 ms, 3,072 MiB |"),
    ],
)
def test_every_gpu_suite_is_reported_from_json_alone(tmp_path, direction, line):
    results = gpu_results(1.2, direction)
    results.sections[-1].rows[-1].entries["cattn"].peak_bytes = 3 * 2**30
    for section in results.sections:
        if len(section.rows) > 8:  # drawing them all is slow
            del section.rows[2:]
    save(results, tmp_path / "saved.json")
    assert load(tmp_path / "saved.json") == results
    assert main(["--redraw", str(tmp_path / "saved.json"), "--out", str(tmp_path)]) == 0
    table = (tmp_path / f"{results.name}.md").read_text()
    assert all(f"\n| {suite.name} |" in table for suite in SUITES["cuda", direction])
    assert line in table
    assert "recorded separately" in table
    assert (tmp_path / f"{results.name}.png").exists()
