"""Results as one picture: a panel of bars for each suite of rates, or else the traffic's curves."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from . import traffic
from .contenders import CONTENDERS
from .problem import mask_name
from .results import RATES, Results, Row, Section

# They stay distinct with the common kinds of colour blindness. cattn has the first.
COLOURS = ("#d55e00", "#0072b2", "#56b4e9", "#009e73", "#999999", "#e69f00", "#cc79a7")
GROUP_WIDTH = 0.8

# By the name of the model: whose it is, its label and its line.
_MODELS = {
    "tiled": ("cattn", "no reread of K and V is cached", ":"),
    "tiled_cached": ("cattn", "every reread is cached", "-"),
    "standard": ("standard", "3 passes over the scores", "-"),
}


def _tidy(axes: Axes, title: str, legend_columns: int = 1) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.legend(loc="upper left", ncols=legend_columns, fontsize=9, edgecolor="white", framealpha=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e6e6")
    axes.set_axisbelow(True)


def _draw_bars(axes: Axes, section: Section, rows: list[Row]) -> None:
    unit, dtype = section.suite.unit, rows[0].problem.dtype
    names = [name for name in section.contenders() if any(row.seconds(name) for row in rows)]
    bars = [name for name in names if name != "peak"]
    for name in names:
        label, rates = CONTENDERS[name].label, [row.measure(name, unit) or math.nan for row in rows]
        if name == "peak":
            lefts = [index - GROUP_WIDTH / 2 for index in range(len(rows))]
            axes.hlines(rates, lefts, [x + GROUP_WIDTH for x in lefts], "#222222", label=label)
            continue
        width, place = GROUP_WIDTH / max(len(bars), 2), bars.index(name)
        centres = [index + (place - (len(bars) - 1) / 2) * width for index in range(len(rows))]
        drawn = axes.bar(
            centres, rates, width, color=COLOURS[min(place, len(COLOURS) - 1)], label=label
        )
        if name == "cattn":
            axes.bar_label(drawn, fmt="%.0f", fontsize=8, color=COLOURS[0], padding=1)
    ticks = [row.case.removeprefix(f"{dtype}/").replace("/", "\n") for row in rows]
    axes.set_xticks(range(len(rows)), ticks, fontsize=9 if len(rows) < 20 else 7)
    axes.set_xlim(-0.6, len(rows) - 0.4)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.2)  # room for the legend
    axes.set_ylabel(unit)
    _tidy(axes, f"{section.suite.title} ({dtype}, {section.suite.direction})", min(len(names), 6))


def _bars(results: Results) -> Figure | None:
    """Each dtype of a suite has a panel. Times and memory are left to the table."""
    panels = []
    for section in results.sections:
        is_drawn = section.suite.unit in RATES and section.suite.method not in ("once", "counted")
        timed = [row for row in section.rows if is_drawn and row.seconds("cattn")]
        for dtype in dict.fromkeys(row.problem.dtype for row in timed):
            panels.append((section, [row for row in timed if row.problem.dtype == dtype]))
    if not panels:
        return None
    figure = Figure(figsize=(12, 0.4 + 3.2 * len(panels)), layout="constrained")
    figure.suptitle(results.title, fontweight="bold")
    for index, panel in enumerate(panels):
        _draw_bars(figure.add_subplot(len(panels), 1, index + 1), *panel)
    return figure


def _curve(
    axes: Axes, rows: Sequence[Row], name: str, count: Callable[[Row], int], **style: Any
) -> None:
    """Bytes for one sequence against its length. The batch shrinks as the length grows."""
    rows = traffic.counted_rows(rows, name)
    values = [count(row) / row.problem.batch for row in rows]
    axes.loglog([row.problem.keys for row in rows], values, color=COLOURS[name != "cattn"], **style)


def _count(name: str, what: str, row: Row) -> int:
    return row.entries[name].counts[what] + (row.problem.bytes if what == "extra bytes" else 0)


def _curves(results: Results) -> Figure:
    """Measured traffic as points on the model's lines, and peak memory beside them."""
    rows = traffic.counted_rows(results.sections[0].rows, "cattn")
    figure, first = Figure(figsize=(12, 4.8), layout="constrained"), rows[0].problem
    title = f"One sequence of {first.heads} heads, d{first.dim}, {first.dtype}"
    figure.suptitle(f"{title}, on {results.machine['device']}", fontweight="bold")
    lengths, panels = sorted({row.problem.keys for row in rows}), figure.subplots(1, 3, sharey=True)
    for axes, causal in zip(panels, (False, True, None), strict=True):
        draw = partial(_curve, axes, [row for row in rows if row.problem.causal == bool(causal)])
        for name in ("standard", "cattn"):
            style = {"marker": "o", "label": f"{CONTENDERS[name].label}, measured"}
            if causal is None:
                draw(name, partial(_count, name, "extra bytes"), linestyle="--", **style)
            else:
                draw(name, partial(traffic.moved, name=name), linestyle="", **style)
        for model, (name, label, line) in _MODELS.items() if causal is not None else ():
            count = partial(_count, "cattn", f"model {model}")
            draw(name, count, linestyle=line, label=f"model: {label}")
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.minorticks_off()
        axes.set_xlabel("tokens")
        what = "Peak memory with inputs and output" if causal is None else "DRAM traffic"
        _tidy(axes, f"{what}, {mask_name(bool(causal))}")
    panels[0].yaxis.set_major_formatter(EngFormatter("B"))
    panels[0].set_ylim(top=panels[0].get_ylim()[1] * 6)  # room for the legends
    return figure


def draw(results: Results, path: Path) -> None:
    is_traffic = traffic.counted_rows(results.sections[0].rows, "cattn")
    if figure := _curves(results) if is_traffic else _bars(results):
        figure.savefig(path, dpi=130)
