"""What a traffic run found, and its JSON form."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..cases import Case
from ..results import Entry, case_from, reading

CONTENDERS = ("standard", "cattn")


@dataclass(frozen=True)
class Launch:
    """One kernel's DRAM traffic, in bytes."""

    kernel: str
    read: int
    written: int


@dataclass
class Sample:
    """One call of one contender."""

    label: str  # of the NVTX range around the call
    contender: str
    case: Case
    entry: Entry
    tile: list[int]  # cattn's in this case, in queries and keys
    launches: list[Launch] = field(default_factory=list)
    modelled: dict[str, int] = field(default_factory=dict)  # bytes, by the name of the model

    @property
    def moved(self) -> int:
        return sum(launch.read + launch.written for launch in self.launches)


@dataclass
class Traffic:
    machine: dict[str, str]
    cache_bytes: int  # the size of L2
    samples: list[Sample] = field(default_factory=list)

    def series(self, contender: str, causal: bool) -> list[Sample]:
        return [
            sample
            for sample in self.samples
            if (sample.contender, sample.case.causal) == (contender, causal)
        ]

    def most_moved(self, sample: Sample) -> int:
        """An upper bound: writes that are still in L2 when a kernel ends are not counted."""
        return sample.moved + len(sample.launches) * self.cache_bytes


def load(path: Path) -> Traffic:
    def sample_from(sample: dict[str, Any]) -> Sample:
        case, entry = case_from(sample["case"]), Entry(**sample["entry"])
        launches = [Launch(**launch) for launch in sample["launches"]]
        return Sample(**{**sample, "case": case, "entry": entry, "launches": launches})

    with reading(path) as data:
        return Traffic(**{**data, "samples": [sample_from(sample) for sample in data["samples"]]})
