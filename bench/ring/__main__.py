"""Checks and times each rank's kernels for a causal ring, on one device, beside a single call."""

import argparse
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..cases import DTYPE_BYTES, Case
from ..machine import open_device
from ..results import DEFAULT_FOLDER, save
from .race import race
from .report import TARGET_LENGTH, TARGET_RANKS, Rings

PASSES = ("forward", "backward")
CASES = {
    "cuda": Case("ring", 1, TARGET_LENGTH, TARGET_LENGTH, 32, 8, 128, causal=True),
    "cpu": Case("ring", 1, 8192, 8192, 4, 1, 64, causal=True, dtype="fp32"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.ring", description=__doc__)
    add = parser.add_argument
    add("--device", choices=CASES, help="default: the GPU if PyTorch finds one")
    add("--pass", dest="passes", nargs="+", choices=PASSES, default=PASSES, help="default: both")
    add("--ranks", type=int, default=TARGET_RANKS, help="default: %(default)s")
    add("--length", type=int, help="of the whole sequence; default: 131072, on a CPU 8192")
    add("--heads", type=int, nargs=2, metavar=("Q", "KV"), help="default: 32 8, on a CPU 4 1")
    add("--dtype", choices=DTYPE_BYTES, help="default: bf16, on a CPU fp32")
    add("--spare", type=int, default=0, help="multiprocessors that the ranks leave free")
    add("--rounds", type=int, choices=range(1, 10), metavar="N", help="1 to 9; default: 5")
    add("--link", type=float, nargs="+", default=[450, 50], help="GB/s each way; default: 450 50")
    add("--out", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="default: bench/results")
    return parser


def _choose(options: argparse.Namespace, case: Case) -> Case:
    length = case.keys if options.length is None else options.length
    heads, kv_heads = options.heads or (case.heads, case.kv_heads)
    if not 1 <= options.ranks <= length:
        raise ValueError(f"--ranks {options.ranks}: it must be from 1 to the length, {length}")
    if not 1 <= kv_heads <= heads or heads % kv_heads:
        raise ValueError(f"--heads {heads} {kv_heads}: both must be positive, and KV must divide Q")
    if options.spare < 0:
        raise ValueError(f"--spare {options.spare}: it must not be negative")
    if not all(0 < link < math.inf for link in options.link):
        raise ValueError("--link: each must be finite and above 0")
    dtype = options.dtype or case.dtype
    return replace(case, queries=length, keys=length, heads=heads, kv_heads=kv_heads, dtype=dtype)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        device, machine = open_device(options.device)
        case = _choose(options, CASES[device])
    except (OSError, ValueError) as error:
        parser.error(str(error))
    rings, stem = (
        Rings(device, machine, options.spare, options.link),
        options.out / f"{device}-ring",
    )
    for direction in options.passes:
        case = replace(case, backward=direction == "backward")
        rings.outcomes.append(race(case, options.ranks, device, options.spare, options.rounds))
        save(rings, stem.with_suffix(".json"))
        stem.with_suffix(".md").write_text(rings.report())
    print(f"{rings.report()}\nResults are in {stem}.*", flush=True)
    for failure in rings.failures():
        print(f"FAILED {failure}", file=sys.stderr)
    return 1 if rings.failures() else 0


if __name__ == "__main__":
    sys.exit(main())
