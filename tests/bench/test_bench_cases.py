"""The work that a case counts for, and the suites' shapes."""

from dataclasses import replace
from statistics import geometric_mean

import pytest

from bench.cases import Case, square
from bench.suites import SUITES


def visible_pairs(case):
    owner = [index for index, length in enumerate(case.documents) for _ in range(length)]
    for query in range(case.queries):
        position = query + case.keys - case.queries
        for key in range(case.keys):
            if owner and owner[query] != owner[key]:
                continue
            if case.causal and key > position:
                continue
            if case.window and key <= position - case.window:
                continue
            yield query, key


@pytest.mark.parametrize(
    ("case", "halved_diagonal"),
    [
        (Case("full", 2, 13, 13, 6, 2, 8), False),
        (Case("cross", 3, 17, 5, 2, 2, 40), False),
        (Case("causal", 2, 13, 13, 6, 2, 8, causal=True), True),
        (Case("continuing", 1, 4, 11, 2, 1, 8, causal=True), False),
        (Case("window", 1, 20, 20, 2, 2, 8, causal=True, window=6), False),
        (Case("documents", 1, 16, 16, 2, 2, 8, documents=(5, 1, 10)), False),
        (Case("causal documents", 1, 16, 16, 2, 2, 8, causal=True, documents=(5, 1, 10)), True),
    ],
)
def test_work_is_that_of_the_visible_pairs(case, halved_diagonal):
    pairs = list(visible_pairs(case))
    assert pairs == [(i, j) for i in range(case.queries) for j in case.visible_keys(i)]
    counted = sum(0.5 if halved_diagonal and i == j else 1 for i, j in pairs)
    assert case.flop == 2 * (case.dim + case.dim) * counted * case.heads * case.batch


def test_a_causal_square_counts_half():
    assert square(4, 4096, 16, 128, False).flop == 549_755_813_888
    assert square(4, 4096, 16, 128, True).flop == 274_877_906_944


def test_the_backward_counts_two_and_a_half_forwards():
    case = square(4, 4096, 16, 128, True)
    assert replace(case, backward=True).flop == 2.5 * case.flop


@pytest.mark.parametrize(("direction", "mean"), [("forward", 1.11), ("backward", 1.18)])
def test_the_gpu_grid_has_a_recorded_multiple_for_each_cell(direction, mean):
    grid = SUITES["cuda", direction][0]
    assert {case.backward for case in grid.cases} == {direction == "backward"}
    assert len(grid.cases) == 18
    assert {(case.batch * case.keys, case.heads * case.dim) for case in grid.cases} == {
        (16384, 2048)
    }
    assert round(geometric_mean(grid.multiples[case.name] for case in grid.cases), 2) == mean


@pytest.mark.parametrize("suite", [suite for suites in SUITES.values() for suite in suites])
def test_a_suite_is_well_formed(suite):
    assert len({case.name for case in suite.cases}) == len(suite.cases)
    assert set(suite.multiples) <= {case.name for case in suite.cases}
    assert set(suite.only) <= {peer for case in suite.cases for peer in suite.peers_in(case)}
    for case in suite.cases:
        assert case.heads % case.kv_heads == 0
        assert not case.documents or sum(case.documents) == case.queries == case.keys
