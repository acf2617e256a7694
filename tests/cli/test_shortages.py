"""The program with each of its allocations and thread starts refused in turn."""

import itertools
import os
import subprocess

import pytest

SMALL = "--device=cpu --length=1 --keys=400 --heads=4 --dim=32 --rows=2 --rounds=1 --threads=3"
LINES = [
    "info",
    "traffic --json",
    f"bench {SMALL} --dtype=fp32 --backward",
    "check --device=cpu --dtype=bf16 --case=one-token",
    *(
        pytest.param(
            f"check --device=cpu --dtype=bf16 --rows=2 --case={x}", marks=pytest.mark.sweep
        )
        for x in ("all-modifiers", "bias-documents", "cache-fp8", "cache-invariant", "merge")
    ),
]


@pytest.mark.parametrize("line", LINES)
def test_a_shortage_is_survived_or_reported(build, need, line):
    library = build / "tests/cli/libcattn_shortage.so"
    need(library.exists(), "a build with CATTN_TESTS")
    environment = os.environ | {"LD_PRELOAD": str(library), "CUDA_VISIBLE_DEVICES": ""}
    for number in itertools.count(1):
        run = subprocess.run(
            [build / "bin/cattn", *line.split()],
            env=environment | {"CATTN_REFUSED": str(number)},
            capture_output=True,
            text=True,
            timeout=120,
        )
        output = run.stdout + run.stderr
        is_reported = run.returncode == 1 and "could not allocate" in output
        assert run.returncode == 0 or is_reported, f"request {number}: {run.returncode}\n{output}"
        if "refused" not in run.stderr:
            break
    assert number > 1
    assert run.returncode == 0
