"""`python -m bench` from its arguments to its files, and the summaries of known timings."""

import json
from dataclasses import replace

import pytest

from bench.__main__ import main
from bench.cases import square
from bench.contenders import CONTENDERS, prepare_cattn
from bench.results import Entry, Results, Row, Section, load, save
from bench.suites import SUITES
from bench.summary import summarise

TINY = [square(1, 48, 2, 16, causal, "fp32") for causal in (False, True)]


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setitem(SUITES, "cpu", [replace(SUITES["cpu"][0], cases=TINY)])
    return lambda *arguments: main(["--device", "cpu", "--out", str(tmp_path), *arguments])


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


@pytest.mark.parametrize("arguments", [("--case", "nothing"), ("--suite", "long")])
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


def gpu_results(speed_up):
    """Every GPU suite, with cattn `speed_up` times as fast as peers that do 500 TFLOP/s."""
    results = Results("cuda", {"device": "a GPU"}, "a source")
    for suite in SUITES["cuda"]:
        section = Section(suite.name, suite.title, suite.method, list(suite.cases))
        for case in suite.cases:
            seconds = case.flop / 500e12
            entries = {"cattn": Entry(flop=case.flop, seconds=[seconds / speed_up], extra_bytes=64)}
            entries |= {peer: Entry(flop=case.flop, seconds=[seconds]) for peer in suite.peers}
            section.rows.append(Row(case, entries, suite.multiples.get(case.name)))
        results.sections.append(section)
    return results


def figures(results, index):
    summary = summarise(results, results.sections[index])
    return {figure.what: (figure.measured, figure.verdict) for figure in summary}


def test_the_grid_is_judged_against_cudnn_times_the_recorded_multiples():
    grid = figures(gpu_results(1.15), 0)
    assert grid["cattn / cudnn, geometric mean"] == ("1.150x", "met")
    assert grid["cattn / best peer, geometric mean"] == ("1.036x", "met")
    assert grid["cattn / best peer, worst case (d256/causal/16384)"] == ("0.927x", "MISSED")


def test_a_target_is_not_judged_on_part_of_a_suite():
    results = gpu_results(2)
    results.sections[0].rows[3].entries["cudnn"] = Entry("refused", "no kernel")
    assert figures(results, 0)["cattn / cudnn, geometric mean"] == ("2.000x", "only 17 of 18 cases")


@pytest.mark.parametrize(("power", "verdict"), [(0, "met"), (1, "met"), (1.1, "MISSED")])
def test_memory_may_grow_only_linearly(power, verdict):
    results = gpu_results(1)
    for row in results.sections[5].rows:
        row.entries["cattn"].extra_bytes = int(8 * row.case.keys**power)
    assert summarise(results, results.sections[5])[0].verdict == verdict


def test_every_gpu_suite_is_reported_from_json_alone(tmp_path):
    results = gpu_results(1.2)
    save(results, tmp_path / "saved.json")
    assert load(tmp_path / "saved.json") == results
    assert main(["--redraw", str(tmp_path / "saved.json"), "--out", str(tmp_path)]) == 0
    table = (tmp_path / "cuda.md").read_text()
    assert all(f"\n| {suite.name} |" in table for suite in SUITES["cuda"])
    assert "| documents | 600.0 TFLOP/s | at least 575.0 TFLOP/s | met |" in table
    assert "recorded separately" in table
    assert (tmp_path / "cuda.png").exists()
