"""Measured traffic as points on the model's lines, and peak memory beside them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ..cases import mask_name
from ..plot import STYLES, tidy
from .model import MODELS
from .record import CONTENDERS, Sample, Traffic

# Label and line style.
_MODEL_LINES = {
    "standard": ("model: 3 passes over the scores", "-"),
    "tiled": ("model: no reread of K and V is cached", ":"),
    "tiled_cached": ("model: every reread is cached", "-"),
}


def _curve(
    axes: Axes, samples: Sequence[Sample], count: Callable[[Sample], int], **style: Any
) -> None:
    """Bytes for one sequence against its length. The batch shrinks as the length grows."""
    if samples:
        lengths = [sample.case.keys for sample in samples]
        values = [count(sample) / sample.case.batch for sample in samples]
        axes.plot(lengths, values, color=STYLES[samples[0].contender][1], **style)


def _draw_traffic(axes: Axes, traffic: Traffic, causal: bool) -> None:
    for name in CONTENDERS:
        samples, label = traffic.series(name, causal), f"{STYLES[name][0]}, measured"
        _curve(axes, samples, lambda each: each.moved, marker="o", linestyle="", label=label)
        for model in MODELS[name]:
            label, line = _MODEL_LINES[model]

            def modelled(sample: Sample, model: str = model) -> int:
                return sample.modelled[model]

            _curve(axes, samples, modelled, linestyle=line, label=label)
    axes.set_title(f"DRAM traffic, {mask_name(causal)}", loc="left", fontsize=11)


def _draw_memory(axes: Axes, traffic: Traffic) -> None:
    def peak(sample: Sample) -> int:
        return sample.case.tensor_bytes + (sample.entry.extra_bytes or 0)

    for name in CONTENDERS:
        label = f"{STYLES[name][0]}, measured"
        _curve(axes, traffic.series(name, False), peak, marker="o", linestyle="--", label=label)
    axes.set_title("Peak memory with inputs and output, full", loc="left", fontsize=11)


def draw(traffic: Traffic, path: Path) -> None:
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    case = traffic.samples[0].case
    title = f"One sequence of {case.heads} heads, d{case.dim}, {case.dtype}"
    figure.suptitle(f"{title}, on {traffic.machine['device']}", fontweight="bold")
    full, causal, memory = panels = figure.subplots(1, 3, sharey=True)
    _draw_traffic(full, traffic, False)
    _draw_traffic(causal, traffic, True)
    _draw_memory(memory, traffic)

    lengths = sorted({sample.case.keys for sample in traffic.samples})
    for axes in panels:
        axes.loglog()
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.minorticks_off()
        axes.set_xlabel("tokens")
        tidy(axes)
    full.yaxis.set_major_formatter(EngFormatter("B"))
    full.set_ylim(top=full.get_ylim()[1] * 6)  # room for the legends
    figure.savefig(path, dpi=130)
