"""Builds a wheel from nothing, and holds what that cost to the build's limits.

It needs nvcc, unless CATTN_CUDA is OFF. Further arguments go to `pip wheel`.
"""

import importlib.util
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]


def build_wheel(folder):
    # Fetching the build's requirements is no part of building, so those at hand are used.
    at_hand = all(map(importlib.util.find_spec, ["scikit_build_core", "tvm_ffi"]))
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder]
    command += ["--no-build-isolation"] * at_hand + [*sys.argv[1:], REPOSITORY]
    variables = {"CATTN_CUDA": "ON"} | os.environ | {"CCACHE_DISABLE": "1"}
    if subprocess.run(command, env=variables).returncode:
        sys.exit("the build failed")
    return next(Path(folder).glob("*.whl"))


def main():
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        wheel_bytes = build_wheel(folder).stat().st_size
    used = resource.getrusage(resource.RUSAGE_CHILDREN)  # sums, but the largest one's memory in KiB
    figures = [
        ("CPU time (aim 8)", (used.ru_utime + used.ru_stime) / 60, 15, "minutes"),
        ("largest process", used.ru_maxrss * 1024 / 1e9, 2, "GB"),
        ("wheel", wheel_bytes / 1e6, 30, "MB"),
    ]
    print(f"{(time.perf_counter() - began) / 60:.1f} minutes by the clock")
    for what, value, limit, unit in figures:
        verdict = "met" if value < limit else "MISSED"
        print(f"{what:<18}{value:6.2f} {unit:<9}under {limit:<4}{verdict}")
    return int(any(value >= limit for _, value, limit, _ in figures))


if __name__ == "__main__":
    sys.exit(main())
