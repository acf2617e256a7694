"""Measures DRAM traffic with Nsight Compute, and peak memory, for standard attention and cattn."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ..results import DEFAULT_FOLDER, save
from . import model, nsight, plot, report
from .record import load


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.traffic", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="default: bench/results")
    add("--redraw", type=Path, metavar="JSON", help="only draw the table and plot of a past run")
    options = parser.parse_args(arguments)
    stem = options.out.resolve() / "traffic"
    source = options.redraw or stem.with_suffix(".json")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        if not options.redraw:
            nsight.profile(source, source.with_suffix(".csv"))
        traffic = load(source)
        if not all(sample.launches for sample in traffic.samples):
            nsight.attach_counts(traffic, source.with_suffix(".csv").read_text())
        text = report.report(traffic)
        stem.with_suffix(".md").write_text(text)
        print(text, flush=True)
        for sample in traffic.samples:
            sample.modelled = sample.modelled or model.modelled_bytes(sample)
        save(traffic, stem.with_suffix(".json"))
        plot.draw(traffic, stem.with_suffix(".png"))
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    return 1 if report.failures(traffic) else 0


if __name__ == "__main__":
    sys.exit(main())
