"""What the ring's races found, as Markdown, and the shard lengths that follow from it."""

import math
from dataclasses import dataclass, field

from ..cases import DTYPE_BYTES, Case
from ..table import machine_list, markdown_table
from .race import Outcome, rate

TARGET = 0.9
TARGET_RANKS = 8
TARGET_LENGTH = 131072


def shortest_hidden_shard(case: Case, flop_per_second: float, bytes_per_second: float) -> int:
    """The n from which a causal step, of n² / 2 pairs, lasts as long as its transfers.

    At most K and V of n tokens come in a step, and in the backward dK and dV too.
    """
    flop_per_pair = case.flop / case.pairs
    tensors = 4 if case.backward else 2
    bytes_per_token = tensors * case.batch * case.kv_heads * case.dim * DTYPE_BYTES[case.dtype]
    return math.ceil(2 * bytes_per_token / flop_per_pair * flop_per_second / bytes_per_second)


def _direction(outcome: Outcome) -> str:
    return "backward" if outcome.case.backward else "forward"


@dataclass
class Rings:
    device: str
    machine: dict[str, str]
    spare: int
    links: list[float]  # GB/s in each direction
    outcomes: list[Outcome] = field(default_factory=list)

    def failures(self) -> list[str]:
        return [
            f"{_direction(outcome)}, {name}: {entry.status}: {entry.note}"
            for outcome in self.outcomes
            for name, entry in outcome.entries().items()
            if entry.status != "ok"
        ]

    def _summary(self, outcome: Outcome) -> list[str]:
        if not (rates := outcome.rates()):
            return [_direction(outcome), "-", "not measured", *("-" for _ in self.links)]
        share, verdict = rates[0] / rates[1], "no target"
        setting = (self.device, len(outcome.ranks), outcome.case.keys)
        if setting == ("cuda", TARGET_RANKS, TARGET_LENGTH):
            verdict = f"at least {TARGET:.0%}: {'met' if share >= TARGET else 'MISSED'}"
        shards = (shortest_hidden_shard(outcome.case, rates[0], x * 1e9) for x in self.links)
        return [_direction(outcome), f"{share:.1%}", verdict, *(f"{x:,}" for x in shards)]

    def report(self) -> str:
        first = self.outcomes[0]
        links = [f"shard at {link:g} GB/s" for link in self.links]
        calls = (
            [
                _direction(outcome),
                name,
                f"{rate(entry) / 1e12:.4g}" if entry.status == "ok" and entry.seconds else "-",
                "-" if entry.error is None else f"{entry.error:.2f}",
                entry.note,
            ]
            for outcome in self.outcomes
            for name, entry in outcome.entries().items()
        )
        parts = [
            f"# A ring of {len(first.ranks)} ranks on {self.machine['device']}",
            machine_list(self.machine),
            f"{first.case.describe()}, {first.case.dtype}, with no communication. The ranks leave "
            f"{self.spare} multiprocessors spare.",
            "## Summary",
            "The share is the slowest rank's rate over the fastest single call's. A shard of the "
            "given tokens or more would hide its transfers on that link, at that rank's rate.",
            markdown_table(["pass", "share", "target", *links], map(self._summary, self.outcomes)),
            "## Calls",
            "The error is against fp64, as a share of what is allowed.",
            markdown_table(["pass", "contender", "TFLOP/s", "error", "note"], calls),
        ]
        return "\n\n".join(parts) + "\n"
