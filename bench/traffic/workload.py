"""The program that Nsight Compute profiles: one marked call of each contender in each case."""

import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import torch

import cattn

from ..cases import Case, square
from ..check import Reference
from ..contenders import CONTENDERS as PREPARE
from ..inputs import make_inputs
from ..machine import open_device
from ..race import record_error
from ..results import Entry, save
from ..timing import measure_call
from .record import CONTENDERS, Sample, Traffic

# The batch keeps each tensor at 128 MiB, well above the size of L2, at every length.
TOKENS = 32768
CASES = [
    square(TOKENS // length, length, 16, 128, causal)
    for causal, length in product((False, True), (1024, 2048, 4096, 8192, 16384))
]


def _sample_case(case: Case) -> Iterator[Sample]:
    inputs = make_inputs(case, "cuda")
    reference = Reference(case, inputs)
    plan = cattn.plan(*inputs.qkv, causal=case.causal)
    for name in CONTENDERS:
        call = PREPARE[name](case, inputs)
        call.run()  # what a library sets up once is no part of a call
        torch.cuda.synchronize()
        label = f"{name}_{case.name}".replace("/", "_")
        with torch.cuda.profiler.profile(), torch.cuda.nvtx.range(label):
            out, _, peak_bytes = measure_call(call.run)
        entry = Entry(note=call.note, flop=case.flop, extra_bytes=peak_bytes - out.nbytes)
        record_error(entry, name, reference.error(call.view(out)))
        yield Sample(label, name, case, entry, [plan.tile_queries, plan.tile_keys])


def main(path: Path) -> None:
    _, machine = open_device("cuda")
    traffic = Traffic(machine, torch.cuda.get_device_properties(0).L2_cache_size)
    for case in CASES:
        traffic.samples += _sample_case(case)
        save(traffic, path)
        print(f"profiled {case.name}", flush=True)
        torch.cuda.empty_cache()  # the next case's score matrices have another size


if __name__ == "__main__":
    main(Path(sys.argv[1]))
