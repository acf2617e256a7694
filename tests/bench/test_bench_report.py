"""The summaries and reports of known timings."""

import csv
import io
from dataclasses import replace

import pytest

from bench import plot, report, search, traffic
from bench.contenders import CONTENDERS
from bench.results import Entry, Results, Row, Section, load, save
from bench.suites import SUITES
from bench.summary import shortest_hidden_shard, summarise

MACHINE = {"device": "a GPU", "cores": "8", "L2 bytes": str(2**26)}


def section_of(suite, speed_up=1):
    """cattn is `speed_up` times as fast as all others, which do 500 TFLOP/s."""
    section = Section(suite)
    for case, problem in suite.problems.items():
        entries = {}
        for name in suite.contenders_in(case):
            flop = CONTENDERS[name].instead(problem).flop
            entries[name] = Entry(flop=flop, seconds=[flop / 500e12], counts={"extra bytes": 64})
        entries["cattn"].seconds[0] /= speed_up
        section.rows.append(Row(case, problem, entries))
    return section


def timed(name, speed_up=1, direction="forward", device="cuda"):
    (suite,) = (x for x in SUITES[device] if (x.name, x.direction) == (name, direction))
    return section_of(suite, speed_up)


def figures(section, past=None):
    summary = summarise(Results("", MACHINE, [section]), section, past)
    return {figure.what: f"{figure.measured} {figure.verdict}".strip() for figure in summary}


def test_the_best_peer_is_the_fastest_of_each_case_and_must_be_there():
    grid = timed("grid", 1.15)
    grid.rows[0].entries["fa3"].seconds[0] /= 1.25
    grid.rows[1].entries["fa4"] = Entry("refused", "no kernel")
    found = figures(grid)
    assert found["cattn / cudnn, geometric mean"] == "1.150x met"
    assert found["cattn / best peer, geometric mean"] == "1.136x met"
    assert found["cattn / best peer, worst case (d64/full/1024)"] == "0.920x MISSED"
    assert found["cattn / fa4, geometric mean"] == "1.150x only 17 of 18 cases"
    grid.rows[1].entries["fa4"].status = "missing"
    assert figures(grid)["cattn / best peer, geometric mean"] == "1.136x without fa4"


@pytest.mark.parametrize(
    ("section", "what", "expected"),
    [
        (timed("grid", 1.15, "backward"), "cattn / cudnn, geometric mean", "1.150x MISSED"),
        (timed("sparse", 0.9, "backward"), "documents: cattn", "450 TFLOP/s MISSED"),
        (timed("sparse", 0.9, "backward"), "window: cattn", "450 TFLOP/s met"),
        (timed("masks", 14), "window/bool: unprepared / cudnn", "1.000x MISSED"),
        (timed("paged-options", 0.84), "tree/3 x 3k/d64: cattn / dense", "0.840x MISSED"),
        (timed("paged-options", 0.84), "fp8/3 x 3k/d128: cattn / 16-bit", "0.840x met"),
        (timed("drafts", 3), "chain/16 x 8k: cattn / one-token", "0.750x MISSED"),
        (timed("host", 0.01), "attention: cattn", "6.71 us met"),
        (timed("host", 0.005), "attention: cattn", "13.4 us MISSED"),
        (timed("ragged"), "pages of 16: cattn", "125,000 GB/s met"),
        (
            timed("server", 7, device="cpu"),
            "fp32/d128/full/4096: each of 8 cores / one alone",
            "0.875x met",
        ),
        (timed("ring", 1.1), "the slowest rank / the faster single call", "0.909x met"),
        (timed("ring", 1.2), "the slowest rank / the faster single call", "0.833x MISSED"),
    ],
)
def test_a_figure_is_held_against_its_target(section, what, expected):
    assert figures(section)[what] == expected


def test_the_shard_lengths_of_the_manual():
    ring = timed("ring").rows[0].problem
    assert shortest_hidden_shard(ring, 826e12, 450e9) == 918
    assert shortest_hidden_shard(replace(ring, kv_heads=32), 826e12, 50e9) == 33040
    assert shortest_hidden_shard(replace(ring, backward=True), 653e12, 450e9) == 581


def test_a_search_lists_the_worst_first_and_leaves_out_matches_at_the_floor():
    section = Section(search.search_suite(0, ("training",), 6, "cpu"))
    # The seconds of cattn and of its peer, where the floor is 1.
    times = [(2, 8), (1.1, 1.1), (2.2, 1.1), (3, None), (4, 2.5), (5, None)]
    for (case, problem), both in zip(section.suite.problems.items(), times, strict=True):
        entries = [Entry(seconds=[x]) if x else Entry("refused") for x in both]
        section.rows.append(
            Row(case, problem, dict(zip(("cattn", "pytorch"), entries, strict=True)), 1)
        )
    found = figures(section)
    assert found["cattn / best peer in 3 problems, geometric mean"] == "1.077x"
    assert found["cattn / best peer, worst case (t002)"] == "0.500x"
    assert found["problems where cattn matches a peer that is near the floor"] == "1"
    assert found["problems that no peer takes"] == "2"
    lines = report.digest(Results("", MACHINE, [section])).splitlines()
    assert [line[5] for line in lines if line.startswith("| t00")] == [*"241053"]
    section.rows[0].entries["cattn"].status = "wrong"
    assert figures(section)["cattn / best peer, worst case (t002)"] == "0.500x cattn failed in 1"


def test_a_run_is_compared_with_a_past_one():
    now, past = (
        timed("grid", 1.2),
        Results("", MACHINE, [timed("grid", 2, "backward"), timed("grid")]),
    )
    found = figures(now, past)
    assert found["cattn / cattn in the past run, in 18 cases, geometric mean"] == "1.200x"
    assert found["cudnn / cudnn in the past run, in 18 cases, geometric mean"] == "1.000x"


def test_every_way_to_call_cattn_can_fail_the_run():
    masks = timed("masks")
    masks.rows[0].entries |= dict.fromkeys(("unprepared", "flex"), Entry("wrong", "far off"))
    assert Results("", {}, [masks]).failures() == [
        "masks documents/bool, unprepared: wrong: far off"
    ]


@pytest.mark.parametrize(
    ("extra_bytes", "verdict"),
    [
        (lambda n: 20_000_000 if n >= 65536 else 516, "met"),
        (lambda n: 20_000_000 + -(-n // 192) * 1536, "met"),
        (lambda n: int(8 * n**1.1), "MISSED"),
        (lambda n: 20_000_000 + (n // 256) ** 2, "MISSED"),
    ],
)
def test_memory_may_grow_only_linearly(extra_bytes, verdict):
    long = timed("long")
    for row in long.rows:
        row.entries["cattn"].counts["extra bytes"] = extra_bytes(row.problem.keys)
    assert [*figures(long).values()][-1].endswith(verdict)
    long.rows.pop()
    assert [*figures(long).values()][-1].endswith("only 2 of 3 cases")


@pytest.mark.parametrize("device", SUITES)
def test_every_suite_is_reported_from_json_alone(tmp_path, device):
    results = Results(device, MACHINE, [section_of(suite) for suite in SUITES[device]])
    save(results, tmp_path / "saved.json")
    text = report.report(load(tmp_path / "saved.json"))
    assert text == report.report(results)
    assert all(f"\n## {section.name}: " in text for section in results.sections)


def ncu_log(launches, unit="byte"):
    """In the form of `ncu --csv --page raw --nvtx`."""
    log = io.StringIO()
    log.write("==PROF== Connected to process 7 (python)\n==PROF== Disconnected from process 7\n")
    writer = csv.writer(log, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow(["ID", "thread Domain:Push/Pop_Range:PL_Type", traffic.READ, traffic.WRITTEN])
    writer.writerow(["", "", unit, unit])
    for index, (number, read, written) in enumerate(launches):
        writer.writerow([index, f'7  "<default domain>:call_{number}:none:none" ', read, written])
    return log.getvalue()


def counted(log):
    """Of two cases, each with 2**29 bytes of tensors. Their calls are 1, 10, 11 and 20."""
    section = timed("traffic")
    section.rows = [section.rows[0], section.rows[5]]
    section.suite = replace(section.suite, problems={x.case: x.problem for x in section.rows})
    entries = [entry for row in section.rows for entry in row.entries.values()]
    for entry, number in zip(entries, (1, 10, 11, 20), strict=True):
        entry.counts |= {"range": number, "tile queries": 128, "tile keys": 128}
    traffic.attach_counts(results := Results("", MACHINE, [section]), log)
    return results


@pytest.mark.parametrize(("moved", "verdict"), [(1.25, "1.38x met"), (1.45, "1.57x MISSED")])
def test_traffic_is_counted_in_each_range_and_drawn_on_its_model(tmp_path, moved, verdict):
    ours = [(number, moved * 2**29 - 9, 9) for number in (1, 11)]
    results = counted(ncu_log([*ours, (10, "17,179,869,184", 4096), (10, 10, 20), (20, 1, 1)]))
    full, causal = results.sections[0].rows
    assert traffic.moved(full, "standard") == 2**34 + 4126
    assert figures(results.sections[0])["the same if L2 is full of writes"] == verdict
    # K and V are half of the minimum. 8 tiles of queries read them, or on average 4.5 if causal.
    cached = 2**29 + 32768 * 16 * 4
    assert full.entries["cattn"].counts["model tiled"] == cached + 7 * 2**28
    assert causal.entries["cattn"].counts["model tiled"] == cached + 7 * 2**27
    plot.draw(results, tmp_path / "traffic.png")
    assert (tmp_path / "traffic.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM\n", "ERR_NVGPUCTRPERM"),
        (ncu_log([(10, 1, 1)]), "no kernel in the NVTX range call_1$"),
        (ncu_log([(1, 1, 1)], unit="Mbyte"), "Mbyte"),
        (ncu_log([(1, "n/a", 1)]), "n/a"),
    ],
)
def test_a_missing_count_is_an_error_and_never_zero(log, message):
    with pytest.raises(ValueError, match=message):
        counted(log)
