"""Runs the workload under Nsight Compute, and reads the counts that it prints."""

import csv
import shutil
import subprocess
import sys
from itertools import dropwhile
from pathlib import Path

from .record import Launch, Traffic

READ, WRITTEN = "dram__bytes_read.sum", "dram__bytes_write.sum"

OPTIONS = (
    "--clock-control=none",
    # Each kernel starts with an empty cache, so that no read is served by what an earlier one left.
    "--cache-control=all",
    "--profile-from-start=off",
    "--nvtx",
    f"--metrics={READ},{WRITTEN}",
    "--csv",
    "--page=raw",
    "--print-units=base",
)


def profile(json_path: Path, csv_path: Path) -> None:
    """The workload writes its samples to `json_path`, and ncu its counts to `csv_path`."""
    if not shutil.which("ncu"):
        raise ValueError("ncu is not on PATH; it comes with Nsight Compute and the CUDA toolkit")
    workload = [sys.executable, "-m", f"{__package__}.workload", str(json_path)]
    status = subprocess.run(["ncu", *OPTIONS, f"--log-file={csv_path}", *workload]).returncode
    if status:
        log = csv_path.read_text().splitlines() if csv_path.exists() else []
        messages = [line for line in log if line.startswith("==")]
        raise ValueError("\n".join([f"ncu ended with status {status}", *messages[-5:]]))


def _bytes(text: str) -> int:
    return round(float(text.replace(",", "")))  # some locales group the digits


def parse(text: str) -> list[tuple[str, Launch]]:
    """Each launch, with its NVTX ranges as ncu prints them: "<domain>:label:none:..."."""
    lines = dropwhile(lambda line: not line.startswith('"ID"'), text.splitlines())
    rows = list(csv.DictReader(line for line in lines if line.startswith('"')))
    if len(rows) < 2:
        raise ValueError(f"ncu profiled no kernel. It said:\n{text[-1000:]}")
    units, *launches = rows
    for metric in (READ, WRITTEN):
        if units.get(metric) != "byte":
            raise ValueError(f"ncu's unit for {metric} is {units.get(metric)}; it must be byte")
    return [
        (
            " ".join(value for column, value in row.items() if "Push/Pop_Range" in column),
            Launch(row["Kernel Name"], _bytes(row[READ]), _bytes(row[WRITTEN])),
        )
        for row in launches
    ]


def attach_counts(traffic: Traffic, text: str) -> None:
    """Gives each sample the launches that ran inside its range."""
    launches = parse(text)
    for sample in traffic.samples:
        sample.launches = [launch for ranges, launch in launches if f":{sample.label}:" in ranges]
        if not sample.launches:
            raise ValueError(f"ncu counted no kernel in the NVTX range {sample.label}")
