"""The traffic as a Markdown table, and cattn's against its target."""

from ..table import machine_list, markdown_table
from .record import Sample, Traffic

MOST_RATIO = 1.5  # to reading Q, K and V once and writing the output once


def failures(traffic: Traffic) -> list[str]:
    return [
        f"{sample.label}: {sample.entry.note}"
        for sample in traffic.samples
        if sample.entry.status != "ok"
    ]


def verdict(traffic: Traffic) -> str:
    if failed := failures(traffic):
        return f"No verdict, because results were wrong: {'; '.join(failed)}"
    ours = [sample for sample in traffic.samples if sample.contender == "cattn"]
    counted = max(sample.moved / sample.case.tensor_bytes for sample in ours)
    bound = max(traffic.most_moved(sample) / sample.case.tensor_bytes for sample in ours)
    return (
        f"In its worst of {len(ours)} cases cattn moves {counted:.2f}x the minimum, which is "
        "reading Q, K and V once and writing the output once. If every kernel ends with L2 full of "
        f"writes that were not counted, it is {bound:.2f}x. "
        f"Target: within {MOST_RATIO}x: {'met' if bound <= MOST_RATIO else 'MISSED'}."
    )


def _cells(sample: Sample) -> dict[str, str]:
    def megabytes(count: float) -> str:
        return f"{count / sample.case.batch / 1e6:,.1f}"

    return {
        "shape": sample.case.describe(),
        "contender": sample.contender,
        "kernels": str(len(sample.launches)),
        "read": megabytes(sum(launch.read for launch in sample.launches)),
        "written": megabytes(sum(launch.written for launch in sample.launches)),
        "minimum": megabytes(sample.case.tensor_bytes),
        "moved / minimum": f"{sample.moved / sample.case.tensor_bytes:.2f}",
        "peak extra memory": megabytes(sample.entry.extra_bytes or 0),
    }


def report(traffic: Traffic) -> str:
    rows = [_cells(sample) for sample in traffic.samples]
    parts = [
        f"# DRAM traffic on {traffic.machine['device']}",
        machine_list(traffic.machine),
        verdict(traffic),
        "In MB for each sequence of the batch. Extra memory is that beyond inputs and output.",
        markdown_table(list(rows[0]), (list(row.values()) for row in rows)),
    ]
    return "\n\n".join(parts) + "\n"
