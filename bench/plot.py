"""Results as one picture: a panel of bars for each suite, and for each dtype in it."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import BEST_PEER, Results, Row, Section
from .table import RATE_UNITS

# Label and colour. The colours stay distinct with the common kinds of colour blindness.
STYLES = {
    "cattn": ("cattn", "#d55e00"),
    BEST_PEER: ("best peer (cuDNN x recorded FlashAttention-3 multiple)", "#56b4e9"),
    "ordinary": ("cattn, not deterministic", "#e69f00"),
    "unprepared": ("cattn, summary not prepared", "#e69f00"),
    "plain": ("cattn's plain path", "#cc79a7"),
    "quantizing": ("cattn, with quantising", "#e69f00"),
    "one-thread": ("cattn on one thread", "#e69f00"),
    "one-thread-peak": ("one thread's peak", "#999999"),
    "efficient": ("memory-efficient", "#999999"),
    "cudnn": ("cuDNN", "#0072b2"),
    "fa2": ("FlashAttention-2", "#999999"),
    "flex": ("FlexAttention", "#009e73"),
    "openvino": ("OpenVINO", "#56b4e9"),
    "pytorch": ("PyTorch", "#0072b2"),
    "standard": ("standard attention", "#777777"),
    "peak": ("peak", "#222222"),
}
GROUP_WIDTH = 0.8
MOST_CASES_IN_HALF_PANEL = 4

Panel = tuple[Section, list[Row]]


def tidy(axes: Axes, legend_columns: int = 1) -> None:
    axes.legend(loc="upper left", ncols=legend_columns, fontsize=9, edgecolor="white", framealpha=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e6e6")
    axes.set_axisbelow(True)


def _draw_panel(axes: Axes, device: str, section: Section, rows: list[Row]) -> None:
    unit, scale = RATE_UNITS[device]
    names = [name for name in section.contenders() if any(row.rate(name) for row in rows)]
    bars = [name for name in names if name != "peak"]
    for name in names:
        label, colour = STYLES[name]
        rates = [(row.rate(name) or math.nan) / scale for row in rows]
        if name == "peak":
            lefts = [index - GROUP_WIDTH / 2 for index in range(len(rows))]
            axes.hlines(rates, lefts, [x + GROUP_WIDTH for x in lefts], colour, label=label)
            continue
        width = GROUP_WIDTH / max(len(bars), 2)
        shift = (bars.index(name) - (len(bars) - 1) / 2) * width
        places = [index + shift for index in range(len(rows))]
        drawn = axes.bar(places, rates, width, color=colour, label=label)
        if name == "cattn":
            axes.bar_label(drawn, fmt="%.0f", fontsize=8, color=colour, padding=1)

    dtype = rows[0].case.dtype
    ticks = [row.case.name.removeprefix(f"{dtype}/").replace("/", "\n") for row in rows]
    axes.set_xticks(range(len(rows)), ticks, fontsize=9)
    axes.set_xlim(-0.6, len(rows) - 0.4)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.2)  # room for the legend
    axes.set_ylabel(unit)
    axes.set_title(f"{section.title} ({dtype})", loc="left", fontsize=11)
    tidy(axes, legend_columns=len(names))


def _lines_of_panels(results: Results) -> list[list[Panel]]:
    """Small panels go two to a line. Times and memory are left to the table."""
    lines: list[list[Panel]] = []
    half_full = False
    for section in results.sections:
        timed = [row for row in section.rows if row.rate("cattn")]
        if section.method in ("host", "once", "step"):
            continue
        for dtype in dict.fromkeys(row.case.dtype for row in timed):
            rows = [row for row in timed if row.case.dtype == dtype]
            small = len(rows) <= MOST_CASES_IN_HALF_PANEL
            if not (small and half_full):
                lines.append([])
            lines[-1].append((section, rows))
            half_full = small and len(lines[-1]) == 1
    return lines


def draw(results: Results, path: Path) -> None:
    lines = _lines_of_panels(results)
    if not lines:
        path.unlink(missing_ok=True)  # an earlier run's picture would pass for this one's
        return
    figure = Figure(figsize=(12, 0.4 + 3.2 * len(lines)), layout="constrained")
    figure.suptitle(results.title, fontweight="bold")
    grid = figure.add_gridspec(len(lines), 2, hspace=0.06)
    for index, line in enumerate(lines):
        for column, (section, rows) in enumerate(line):
            place = grid[index, :] if len(line) == 1 else grid[index, column]
            _draw_panel(figure.add_subplot(place), results.device, section, rows)
    figure.savefig(path, dpi=130)
