"""Seeded random command lines, made of the options that --help lists: a result or an error."""

import json
import os
import random
import re
import subprocess

import pytest

ROUNDS = 40 * int(os.environ.get("CATTN_TEST_SWEEP", "1"))

# Each line starts with these, which keep it short. A later option overrides them.
STARTS = {
    "info": [],
    "check": ["--case=one-token"],
    "bench": ["--length=9", "--heads=2", "--dim=8", "--rounds=1", "--rows=16"],
    "traffic": [],
}
SMALL = [1, 1, 2, 2, 3, 4, 16, 17, 33]
LARGE = [512, 65536, 10**6, 10**9]
WORDS = {
    "--dtype": ["fp32", "bf16", "fp16"],
    "--device": ["cpu", "cpu", "cuda", "cuda:7", "cuda:2147483647"],
    "--case": ["one-token"],
    "--bandwidth": ["1e-6", "1e12", "0x10", "3.5"],
    "--peak": ["1e-6", "1e12", "7"],
}
WRONG = [
    *["", " ", "-", "--", "=", "0", "-1", "1.5", "1e3", "4k", "nan", "inf", "1e999", "cuda:"],
    *[str(2**63), str(-(2**63) - 1), "%s%n%s", "x" * 5000, "\udcff\n", "--help=1", "--causal="],
]

# A large value of these would be right, and take long.
SLOW = {
    "bench": {"--length", "--keys", "--batch", "--heads", "--rounds", "--rows"},
    "traffic": {"--length"},
}


def draw_line(draw, command, options):
    line = [command, *STARTS[command]]
    for name, takes_value in draw.choices(options, k=draw.randint(0, 6)) if options else []:
        numbers = SMALL if name in SLOW.get(command, ()) else SMALL + LARGE
        value = str(draw.choice(WORDS.get(name, numbers) if draw.random() < 0.93 else WRONG))
        line += draw.choice([[name, value], [f"{name}={value}"]]) if takes_value else [name]
    if command in SLOW and draw.random() < 0.15:  # more than any memory, in a few tiles
        line += [f"--{name}={10**9}" for name in ("length", "batch", "heads")]
        line += [f"--tile={10**8}"] * (command == "traffic")
    if draw.random() < 0.15:
        line.insert(draw.choice([0, len(line)]), draw.choice(WRONG + [x for x, _ in options]))
    return line


def refuse_constant(word):
    raise ValueError(f"{word} is not a number")


@pytest.mark.parametrize("command", STARTS)
def test_any_line_gives_a_result_or_an_error(build, program, command):
    usage = program(f"{command} --help").stdout
    options = re.findall(r"^  (--(?!help)[\w-]+) ([A-Z]*)", usage, re.M)
    statuses = set()
    for seed in range(ROUNDS):
        line = draw_line(random.Random(seed), command, options)
        run = subprocess.run(
            [build / "bin/cattn", *line],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=120,
        )
        told = f"{line!r:.900} gave {run.returncode}\n{run.stdout}{run.stderr}"
        statuses.add(run.returncode)
        if run.returncode == 0:  # check and bench have then compared with the reference
            assert run.stdout and not run.stderr, told
            assert not re.search(r"\b(nan|inf)\b", run.stdout), told
            if "--json" in line:
                json.loads(run.stdout, parse_constant=refuse_constant)
        elif run.returncode == 2:
            assert run.stderr.startswith("cattn: ") and not run.stdout, told
        else:
            assert run.returncode == 1, told
            assert re.fullmatch(r"cattn: (cannot use cuda|the tensors need).*\n", run.stderr), told
    assert {0, 2} <= statuses
