"""Checks and times a model in transformers with cattn and with sdpa, and cattn's start-up."""

import argparse
import gc
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from ..machine import open_device
from ..results import DEFAULT_FOLDER, save
from .cases import CASES, load_model
from .race import Outcome, race
from .report import Models, Start, race_cells, start_cells
from .startup import STARTS, seconds_of


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    add = parser.add_argument
    add("--device", choices=CASES, help="default: the GPU if PyTorch finds one")
    add("--case", nargs="+", default=[""], metavar="TEXT", help="only names that hold one of these")
    add("--out", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="default: bench/results")
    return parser


def _start(name: str, source: str, processes: int, target: float) -> Start:
    try:
        return Start(name, target, [seconds_of(source) for _ in range(processes)])
    except RuntimeError as error:
        return Start(name, target, failure=str(error))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        device, machine = open_device(options.device)
        names = [*STARTS[device], *(case.name for case in CASES[device])]
        chosen = [name for name in names if any(x in name for x in options.case)]
        if not chosen:
            raise ValueError(f"--case {' '.join(options.case)} matches none of {', '.join(names)}")
        cases = [case for case in CASES[device] if case.name in chosen]
        model = load_model(device) if cases else None
    except (OSError, ValueError) as error:
        parser.error(str(error))
    models = Models(machine | {"transformers": transformers.__version__})
    if model is not None:
        models.machine["model"] = f"{model.num_parameters() / 1e6:.0f}M parameters, {model.dtype}"
    stem = options.out / f"{device}-models"

    def keep(cells: list[str]) -> None:
        print(" | ".join(cells), flush=True)
        save(models, stem.with_suffix(".json"))
        stem.with_suffix(".md").write_text(models.report())

    for name, start in STARTS[device].items():
        if name in chosen:
            models.starts.append(_start(name, *start))
            keep(start_cells(models.starts[-1]))
    for case in cases:
        try:
            models.outcomes.append(race(model, case))
        except (RuntimeError, ValueError) as error:  # such as too little memory; others may fit
            models.outcomes.append(Outcome(case, failure=repr(error)))
        keep(race_cells(models.outcomes[-1]))
        gc.collect()
        torch.cuda.empty_cache()
    print(f"\n{models.report()}\nResults are in {stem}.*")
    return 1 if models.failures() else 0


if __name__ == "__main__":
    sys.exit(main())
