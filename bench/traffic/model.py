"""The modelled traffic. The `cattn` program has the model; this only asks it."""

import json
import subprocess
import sys

from .record import Sample

# The program's names for the models of each contender.
MODELS = {"standard": ("standard",), "cattn": ("tiled", "tiled_cached")}


def modelled_bytes(sample: Sample) -> dict[str, int]:
    case = sample.case
    options = {
        "batch": case.batch,
        "length": case.queries,
        "keys": case.keys,
        "heads": case.heads,
        "kv-heads": case.kv_heads,
        "dim": case.dim,
        "dtype": case.dtype,
        "tile": sample.tile[0],
        "tile-keys": sample.tile[1],
    }
    command = [sys.executable, "-m", "cattn", "traffic", "--json", *["--causal"] * case.causal]
    for name, value in options.items():
        command += [f"--{name}", str(value)]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise ValueError(f"`cattn traffic` failed: {answer.stderr.strip()}")
    models = json.loads(answer.stdout)
    return {name: models[name]["total_bytes"] for name in MODELS[sample.contender]}
