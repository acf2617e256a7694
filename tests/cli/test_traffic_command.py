"""What `cattn traffic` prints. tests/c/test_traffic.c holds its model against the library."""

import json

import pytest


@pytest.fixture
def traffic(program):
    return lambda options: json.loads(program(f"traffic --json {options}").stdout)


@pytest.mark.parametrize(
    ("length", "entries", "moved"), [(4, 16, 48), (8192, 67_108_864, 201_326_592)]
)
def test_three_passes_over_the_scores(program, traffic, length, entries, moved):
    output = program(f"traffic --length {length}").stdout
    assert f"has {entries:,} entries; 3 passes move {moved:,} numbers" in output
    model = traffic(f"--length {length} --heads 1 --dtype fp32")
    assert (model["score_entries"], model["score_numbers_moved"]) == (entries, moved)
    assert model["standard"]["intermediate_bytes"] == 4 * moved


def test_four_tokens_by_hand(traffic):
    model = traffic("--length 4 --heads 1 --dim 2 --dtype fp32 --tile 2")
    parts = ["once_bytes", "intermediate_bytes", "reread_bytes", "total_bytes", "flop"]
    assert model["tiles"] == 4
    assert [model["standard"][part] for part in parts] == [128, 192, 0, 320, 128]
    assert [model["tiled"][part] for part in parts] == [128, 16, 64, 208, 128]
    assert [model["tiled_cached"][part] for part in parts] == [128, 16, 0, 144, 128]
    assert model["standard"]["flop_per_byte"] == 0.4


def test_tiling_makes_the_intermediate_linear_and_leaves_rereads_quadratic(traffic):
    short, long = traffic("--length 8192"), traffic("--length 16384")
    assert long["standard"]["intermediate_bytes"] == 4 * short["standard"]["intermediate_bytes"]
    assert long["tiled"]["intermediate_bytes"] == 2 * short["tiled"]["intermediate_bytes"]
    assert long["tiled"]["reread_bytes"] / short["tiled"]["reread_bytes"] == 2 * 127 / 63


@pytest.mark.parametrize(
    ("rates", "bound", "seconds"),
    [("--bandwidth 1 --peak 1", "memory", 320e-9), ("--peak 0.0001", "arithmetic", 128e-8)],
)
def test_the_rates_decide_the_bound(traffic, rates, bound, seconds):
    standard = traffic(f"--length 4 --heads 1 --dim 2 --dtype fp32 {rates}")["standard"]
    assert (standard["bound"], standard["seconds"]) == (bound, pytest.approx(seconds))


def test_the_largest_shape_does_not_overflow(traffic):
    model = traffic(" ".join(f"--{name} {10**9}" for name in ["length", "heads", "batch", "tile"]))
    assert model["standard"]["intermediate_bytes"] == pytest.approx(6e36)
