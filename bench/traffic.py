"""DRAM traffic: runs the command again under Nsight Compute, and reads its counts."""

import csv
import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

from .results import Results, Row, load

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


def count(arguments: Sequence[str], path: Path) -> Results:
    """`path` is where the command with these arguments saves its results."""
    if not shutil.which("ncu"):
        raise ValueError("ncu is not on PATH; it comes with Nsight Compute and the CUDA toolkit")
    log = path.with_suffix(".csv")
    again = [sys.executable, "-m", str(__package__), *arguments, "--in-process", "--no-plot"]
    path.unlink(missing_ok=True)
    status = subprocess.run(["ncu", *OPTIONS, f"--log-file={log}", *again]).returncode
    if not path.exists():
        raise ValueError(f"ncu ended with status {status}; its messages are in {log}")
    results = load(path)
    attach_counts(results, log.read_text())
    return results


def _launches(text: str) -> list[tuple[str, int, int]]:
    """Each one's NVTX ranges, as in "<domain>:label:none:...", and its bytes read and written."""
    lines = dropwhile(lambda line: not line.startswith('"ID"'), text.splitlines())
    rows = list(csv.DictReader(line for line in lines if line.startswith('"')))
    if len(rows) < 2:
        raise ValueError(f"ncu profiled no kernel. It said:\n{text[-1000:]}")
    units, *launches = rows
    for metric in (READ, WRITTEN):
        if units.get(metric) != "byte":
            raise ValueError(f"ncu's unit for {metric} is {units.get(metric)}; it must be byte")

    def number(text: str) -> int:
        return round(float(text.replace(",", "")))  # some locales group the digits

    return [
        (
            " ".join(value for column, value in row.items() if "Push/Pop_Range" in column),
            number(row[READ]),
            number(row[WRITTEN]),
        )
        for row in launches
    ]


def _modelled(row: Row) -> dict[str, int]:
    """The `cattn` program has the model, and this only asks it."""
    problem, tile = row.problem, row.entries["cattn"].counts
    command = [sys.executable, "-m", "cattn", "traffic", "--json", *["--causal"] * problem.causal]
    command += [f"--{x}={getattr(problem, x)}" for x in ("batch", "keys", "heads", "dim", "dtype")]
    command += [f"--length={problem.queries}", f"--kv-heads={problem.kv_heads}"]
    command += [f"--tile={tile['tile queries']}", f"--tile-keys={tile['tile keys']}"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise ValueError(f"`cattn traffic` failed: {answer.stderr.strip()}")
    models = json.loads(answer.stdout)
    return {f"model {x}": models[x]["total_bytes"] for x in ("standard", "tiled", "tiled_cached")}


def attach_counts(results: Results, text: str) -> None:
    """Gives each call the bytes of the kernels that ran inside its range."""
    launches = _launches(text)
    for row in results.sections[0].rows:
        for counts in (entry.counts for entry in row.entries.values() if "range" in entry.counts):
            label = f"call_{counts.pop('range')}"
            inside = [moved for ranges, *moved in launches if f":{label}:" in ranges]
            if not inside:
                raise ValueError(f"ncu counted no kernel in the NVTX range {label}")
            read, written = map(sum, zip(*inside, strict=True))
            counts |= {"kernels": len(inside), "bytes read": read, "bytes written": written}
        if row.entries["cattn"].status == "ok":
            row.entries["cattn"].counts |= _modelled(row)


def moved(row: Row, name: str) -> int:
    counts = row.entries[name].counts
    return counts["bytes read"] + counts["bytes written"]


def counted_rows(rows: Sequence[Row], name: str) -> list[Row]:
    """Those in which this contender was right, and its bytes were counted."""
    return [row for row in rows if row.seconds(name) and "kernels" in row.entries[name].counts]
