"""The work that a problem counts for, the suites' shapes, and the search's distribution."""

import re
import zlib
from dataclasses import replace

import pytest

from bench import masks, search
from bench.contenders import CONTENDERS
from bench.inputs import Inputs
from bench.problem import Problem
from bench.suites import SUITES

FULL = Problem(2, 20, 20, 6, 2, 8)
CAUSAL = replace(FULL, causal=True)


def suite(name, device="cuda"):
    return next(suite for suite in SUITES[device] if suite.name == name)


@pytest.mark.parametrize(
    ("problem", "uncounted"),
    [
        (FULL, 0),
        (replace(FULL, keys=5), 0),
        (CAUSAL, 20),  # half of the diagonal, in each of two sequences
        (replace(CAUSAL, queries=4), 0),
        (replace(CAUSAL, window=6), 0),
        (replace(FULL, window=6), 0),
        (replace(CAUSAL, queries=9, chunk=6), 0),
        (replace(FULL, documents=(5, 1, 14)), 0),
        (replace(CAUSAL, documents=(5, 1, 14)), 20),
        (replace(CAUSAL, prefix=7), 0),
        (replace(FULL, queries=30, keys=30, image=3), 0),
        (replace(CAUSAL, window=9, dilation=4), 0),
        (replace(FULL, queries=7, scattered=True), 0),
        (replace(FULL, queries=1300, keys=1300, blocks=True), 0),
        (replace(CAUSAL, tree=7).with_lengths((7, 3, 9), (20, 11, 12)), 0),
        (FULL.with_lengths((7, 3), (2, 11)), 0),
    ],
)
def test_work_is_that_of_the_visible_pairs(problem, uncounted):
    shape = problem.batch, 1, problem.queries, problem.keys
    mask = masks.boolean_mask(Inputs(problem, "cpu")).expand(shape)
    visible = sum(int(mask[s, 0, :q].sum()) for s, (q, _) in enumerate(problem.lengths))
    assert problem.flop == 2 * (8 + 8) * 6 * (visible - uncounted)
    assert replace(problem, backward=True).flop == 2.5 * problem.flop


def test_work_and_bytes_of_known_shapes():
    grid, latent = suite("grid").problems, suite("latent").problems["128 heads"]
    assert len(grid) == 18
    assert {(x.batch * x.keys, x.heads * x.dim) for x in grid.values()} == {(16384, 2048)}
    assert grid["d128/full/4096"].flop == 2 * grid["d128/causal/4096"].flop == 2**39
    assert grid["d128/full/4096"].bytes == 4 * 16384 * 2048 * 2
    assert latent.cache_bytes == 64 * 4096 * 576 * 2
    assert latent.flop == 2 * (576 + 512) * 64 * 4096 * 128
    assert suite("fp8-cache").problems["head/16 x 8k"].cache_bytes == 2**28
    assert replace(CAUSAL, queries=1, window=3).bytes == 2 * (6 + 3 * 2) * 16 * 2
    assert suite("models").problems["training/padded"].k_lengths == (2048, 4096, 6144, 8192)


@pytest.mark.parametrize("suite", [suite for suites in SUITES.values() for suite in suites])
def test_each_target_has_cases_in_which_both_sides_race(suite):
    assert {*suite.others, *suite.slow_peers} <= CONTENDERS.keys()
    for target in suite.targets:
        cases = [case for case in suite.problems if re.match(target.cases, case)]
        needed = {target.of, target.measure} & CONTENDERS.keys()
        assert cases or target.bound is None
        assert all(needed <= {*suite.contenders_in(case)} for case in cases), target


# A new axis is not listed here, so it may change nothing that is.
FIRST_AXES = re.findall(
    r"\w+",
    """batch queries keys heads kv_heads dim q_lengths k_lengths dtype interface heads_first cold
    causal backward value_dim latent page_size kv_dtype fp8_queries token_scales window chunk tree
    documents prefix scattered blocks mask bias softcap alibi sinks dropout""",
)


@pytest.mark.parametrize(("device", "checksum"), [("cuda", 3140222774), ("cpu", 3965837149)])
def test_the_distribution_is_fixed(device, checksum):
    problems = search.search_suite(1, search.KINDS, 400, device).problems.values()
    drawn = [[getattr(problem, axis) for axis in FIRST_AXES] for problem in problems]
    assert zlib.crc32(repr(drawn).encode()) == checksum


def test_a_search_spans_every_axis_within_its_budget():
    problems = search.search_suite(2, search.KINDS, 600, "cuda").problems
    assert all(len({getattr(x, axis) for x in problems.values()}) > 1 for axis in FIRST_AXES)
    for side in ("queries", "keys"):
        lengths = [getattr(problem, side) for problem in problems.values()]
        assert (min(lengths), max(lengths)) == (1, 131072)
    assert max(problem.flop for problem in problems.values()) <= search.BUDGETS["cuda"].flop
    serving = search.search_suite(2, ("serving",), 20, "cuda").problems
    assert serving.items() <= problems.items()
    assert not any(problem.backward for problem in serving.values())
    assert search.draw_problem(3, "serving", 0, "cuda") != serving["s000"]
