"""`python -m bench` from its arguments to its files."""

import os
from contextlib import closing
from dataclasses import replace

import pytest
import torch

import cattn
from bench import fp8_error, search
from bench.__main__ import main
from bench.problem import Problem
from bench.results import Entry, load
from bench.suites import SUITES
from bench.worker import Worker

TINY = {"full": Problem(1, 48, 48, 2, 2, 16, dtype="fp32")}
TINY["causal"] = replace(TINY["full"], causal=True)
GRID = replace(SUITES["cpu"][0], problems=TINY, others=["peak", "pytorch", "standard"])
BACKWARD = {case: replace(problem, backward=True) for case, problem in TINY.items()}


@pytest.fixture
def with_worker(monkeypatch, tmp_path):
    monkeypatch.setitem(
        SUITES, "cpu", [GRID, replace(GRID, problems=BACKWARD, direction="backward")]
    )
    return lambda *arguments: main(["--device", "cpu", "--out", str(tmp_path), *arguments])


@pytest.fixture
def run(with_worker):
    return lambda *arguments: with_worker("--in-process", "--no-plot", *arguments)


@pytest.fixture
def rows(tmp_path):
    return lambda name="cpu": [x for y in load(tmp_path / f"{name}.json").sections for x in y.rows]


def test_a_run_writes_a_table_json_and_a_plot_that_can_be_redrawn(with_worker, rows, tmp_path):
    assert with_worker("--case", "causal", "--peers", "peak", "standard") == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cpu.json", "cpu.md", "cpu.png"]
    assert {"device", "threads", "cattn", "PyTorch"} <= load(tmp_path / "cpu.json").machine.keys()
    (row,) = rows()
    rounds = {name: len(entry.seconds) for name, entry in row.entries.items()}
    assert rounds == {"cattn": 5, "peak": 5, "standard": 5}
    assert f"| {row.entries['cattn'].note} |" in (tmp_path / "cpu.md").read_text()

    assert main(["--redraw", str(tmp_path / "cpu.json"), "--out", str(tmp_path / "again")]) == 0
    for name in ("cpu.md", "cpu.png"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / name).read_bytes()


def test_files_are_named_after_what_was_asked(run, rows, tmp_path):
    assert run("--peers") == run("--peers", "--pass", "backward") == 0
    assert (
        run("--suite", "grid", "--pass", "forward", "backward", "--set", "dim=8", "dtype=bf16") == 0
    )
    assert [row.problem for row in rows() + rows("cpu-backward")] == [
        *TINY.values(),
        *BACKWARD.values(),
    ]
    changed = [row.problem for row in rows("cpu-grid-forward-backward")]
    assert [(x.dim, x.dtype, x.backward) for x in changed[::2]] == [
        (8, "bf16", False),
        (8, "bf16", True),
    ]
    assert "at least" not in (tmp_path / "cpu-grid-forward-backward.md").read_text()


def test_a_search_has_floors_and_one_problem_can_run_alone(run, rows, monkeypatch, capsys):
    monkeypatch.setitem(search.BUDGETS, "cpu", search.Budget(1e7, 2**20, 2**20, 2**18, 32))
    assert run("--search", "--seed", "5", "--count", "4") == 0
    searched = {row.case: row for row in rows("cpu-search-5")}
    assert [*searched] == ["t000", "s000", "t001", "s001"]
    assert all(row.floor > 0 for row in searched.values())
    assert "geometric mean" in capsys.readouterr().out
    assert run("--search", "serving", "--seed", "5", "--case", "s001") == 0
    assert [row.problem for row in rows("cpu-search-serving-5")] == [searched["s001"].problem]


def fake_races(monkeypatch, race, compile_only=None):
    """The worker's own part is tested below."""

    def call(worker, function, *arguments, timeout=None):
        if function == "machine:open_device":
            return "cpu", {"device": "a CPU"}
        return {"race:race": race, "race:compile_only": compile_only}[function](worker, *arguments)

    monkeypatch.setattr(Worker, "call", call)


@pytest.mark.parametrize(
    ("culprit", "status", "statuses"),
    [("pytorch", 0, "ok ok crashed ok"), ("cattn", 1, "crashed skipped skipped skipped")],
)
def test_a_crash_costs_only_its_own_result(
    with_worker, rows, monkeypatch, culprit, status, statuses
):
    def race(worker, problem, names, *_):
        if culprit in names and not problem.causal:
            worker.announced = culprit
            raise ChildProcessError("the process ended")
        return {name: Entry(flop=1, seconds=[1]) for name in names}

    fake_races(monkeypatch, race)
    assert with_worker("--no-plot") == status
    found = [" ".join(entry.status for entry in row.entries.values()) for row in rows()]
    assert found == [statuses, "ok ok ok ok"]


@pytest.mark.parametrize(("count", "statuses"), [(1, ["ok", "ok"]), (2, ["crashed", "skipped"])])
def test_a_peer_gets_a_second_try_and_is_then_given_up(
    with_worker, rows, monkeypatch, count, statuses
):
    crashes = iter([True] * count)

    def race(worker, problem, names, *_):
        if "pytorch" in names and next(crashes, False):
            worker.announced = "pytorch"
            raise ChildProcessError("the process ended")
        return {name: Entry(flop=1, seconds=[1]) for name in names}

    fake_races(monkeypatch, race)
    monkeypatch.setattr("bench.run.MOST_CRASHES", 1)
    assert with_worker("--no-plot") == 0
    assert [row.entries["pytorch"].status for row in rows()] == statuses


def test_peers_are_compiled_first_and_one_that_hangs_there_is_left_out(
    with_worker, rows, monkeypatch
):
    events = []

    def compile_only(worker, name, problem, device):
        events.append(name)
        if problem.causal:
            raise ChildProcessError("no result after 1 s")
        return Entry()

    def race(worker, problem, names, *_):
        events.append(names)
        return {name: Entry(flop=1, seconds=[1]) for name in names}

    fake_races(monkeypatch, race, compile_only)
    monkeypatch.setitem(SUITES, "cpu", [replace(GRID, others=["flex", "fa4"])])
    assert with_worker("--no-plot") == 0
    assert events == ["flex", "flex", ["cattn", "flex", "fa4"], ["cattn", "fa4"]]
    assert rows()[1].entries["flex"].status == "crashed"
    with pytest.raises(SystemExit, match="1"):
        with_worker("--warm-up")
    assert events[4:] == ["flex", "flex"]


@pytest.mark.parametrize(
    ("slowness", "limit", "status"), [(20, "1", "skipped"), (20, "100", "ok"), (5, "1", "ok")]
)
def test_only_a_peer_far_behind_is_skipped(with_worker, rows, monkeypatch, slowness, limit, status):
    def race(worker, problem, names, *_):
        return {
            x: Entry(flop=problem.flop, seconds=[1 if x == "cattn" else slowness]) for x in names
        }

    fake_races(monkeypatch, race)
    assert with_worker("--peers", "pytorch", "--skip-slow", limit, "--no-plot") == 0
    assert [row.entries["pytorch"].status for row in rows()] == ["ok", status]


def test_a_run_that_is_cut_short_keeps_what_it_finished(with_worker, rows, monkeypatch, tmp_path):
    clock = [0]

    def race(worker, problem, names, *_):
        if problem.causal:
            raise KeyboardInterrupt
        clock[0] += 10
        return {name: Entry(flop=1, seconds=[1]) for name in names}

    fake_races(monkeypatch, race)
    monkeypatch.setattr("bench.run.Run.elapsed", lambda _: clock[0])
    assert with_worker("--no-plot", "--time-limit", "5") == 0
    assert [row.case for row in rows()] == ["full"]
    (tmp_path / "cpu.md").unlink()
    with pytest.raises(KeyboardInterrupt):
        with_worker("--no-plot")
    assert "only 1 of 2 cases" in (tmp_path / "cpu.md").read_text()


@pytest.mark.parametrize(
    ("function", "argument", "timeout", "reason"),
    [
        ("run:os._exit", 7, None, "ended with status 7"),
        ("run:time.sleep", 600, 0.1, "no result after 0.1 s"),
        ("run:math.sqrt", -1, None, "ValueError"),
    ],
)
def test_a_worker_is_replaced_after_a_failure(function, argument, timeout, reason):
    with closing(Worker()) as worker:
        first = worker.call("run:os.getpid")
        worker.call("worker:announce", "a peer")
        assert worker.announced == "a peer"
        assert worker.call("run:os.getpid") == first != os.getpid()
        with pytest.raises(ChildProcessError, match=reason):
            worker.call(function, argument, timeout=timeout)
        assert worker.call("run:os.getpid") != first


def test_a_suite_gets_its_variables_and_must_get_its_kernels(with_worker, rows, monkeypatch):
    own = replace(GRID, problems={"full": TINY["full"]}, others=())
    held = replace(own, environment={"CATTN_CPU_LEVEL": "portable"}, kernels="portable_")
    monkeypatch.setitem(SUITES, "cpu", [held, replace(own, kernels="x")])
    assert with_worker("--no-plot") == 1
    first, second = (row.entries["cattn"] for row in rows())
    assert (first.status, second.status) == ("ok", "refused")
    assert second.note.startswith(cattn.plan(*torch.ones(3, 1, 48, 2, 16)).kernel)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--case nothing", "--case nothing matches nothing"),
        ("--suite long", "--suite long: forward on cpu has only grid"),
        ("--timeout 0", "--timeout: 0 is not from"),
        ("--skip-slow -1", "--skip-slow: -1 is not from"),
        ("--set size=3", "--set size: the fields are batch,"),
        ("--set heads=many", "--set heads: 'many' is no int"),
        ("--search --suite grid", "takes no --suite"),
        (f"--redraw {__file__}", "is not the JSON that this command writes"),
    ],
)
def test_a_bad_argument_is_named(run, capsys, arguments, message):
    with pytest.raises(SystemExit):
        run(*arguments.split())
    assert message in capsys.readouterr().err


def test_the_fp8_errors_are_those_of_each_format(tmp_path, capsys):
    generator = torch.Generator().manual_seed(0)
    torch.save({5: list(torch.randn(3, 1, 90, 2, 32, generator=generator))}, tmp_path / "layers")
    fp8_error.main(["--device", "cpu", "--keys", "130", "--activations", str(tmp_path / "layers")])
    name, *cells = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    bf16, *fp8 = (float(cell.rstrip("%")) / 100 for cell in cells)
    assert name == "layer 5" and 0 < bf16 < 2**-8
    assert len(fp8) == 6 and all(2**-6 < error < 2**-4 for error in fp8)
