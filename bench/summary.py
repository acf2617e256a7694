"""Each suite's headline figures, stated against their targets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from statistics import geometric_mean
from typing import NamedTuple

from .cases import DTYPE_BYTES, Case
from .results import BEST_PEER, Results, Section

STANDARD_TARGETS = {1024: 7.0, 2048: 8.4, 4096: 10.4}  # times standard attention, by length
LONGEST = 1_048_576


@dataclass(frozen=True)
class Figure:
    what: str
    measured: str
    target: str = ""
    verdict: str = ""


def _against(what: str, value: float, form: str, least: float | None, aim: str = "") -> Figure:
    if least is None:
        return Figure(what, form.format(value), f"aim {aim}" if aim else "")
    target = f"at least {form.format(least)}" + (f" (aim {aim})" if aim else "")
    return Figure(what, form.format(value), target, "met" if value >= least else "MISSED")


@dataclass(frozen=True)
class Ratios:
    """cattn's speed over a peer's, in those of the planned cases where both have one."""

    peer: str
    by_case: dict[str, float]
    planned: int
    of: str  # the way in which cattn is called

    def _qualified(self, figure: Figure) -> Figure:
        if len(self.by_case) == self.planned:
            return figure
        return replace(figure, verdict=f"only {len(self.by_case)} of {self.planned} cases")

    def mean(
        self, what: str = "", least: float | None = None, aim: str = "", form: str = "{:.3f}x"
    ) -> Iterator[Figure]:
        if self.by_case:
            what = f"{what or f'{self.of} / {self.peer}'}, geometric mean"
            mean = geometric_mean(self.by_case.values())
            yield self._qualified(_against(what, mean, form, least, aim))

    def worst(self, least: float | None) -> Iterator[Figure]:
        if self.by_case:
            name = min(self.by_case, key=self.by_case.__getitem__)
            what = f"{self.of} / {self.peer}, worst case ({name})"
            yield self._qualified(_against(what, self.by_case[name], "{:.3f}x", least))


def _ratios(
    section: Section, peer: str, keep: Callable[[Case], bool] = lambda _: True, of: str = "cattn"
) -> Ratios:
    rows = (row for row in section.rows if keep(row.case))
    by_case = {row.case.name: ratio for row in rows if (ratio := row.ratio(peer, of))}
    return Ratios(peer, by_case, sum(map(keep, section.planned)), of)


def _mean_rate(section: Section) -> Iterator[Figure]:
    if rates := [rate for row in section.rows if (rate := row.rate("cattn"))]:
        yield Figure("cattn, geometric mean", f"{geometric_mean(rates) / 1e12:.0f} TFLOP/s")


def _gpu_grid(section: Section, *, backward: bool) -> Iterator[Figure]:
    yield from _mean_rate(section)
    best, cudnn = _ratios(section, BEST_PEER), _ratios(section, "cudnn")
    if backward:
        yield from best.mean(least=1, aim="1.15x")
        yield from best.worst(least=None)
        yield from cudnn.mean(least=1.18)
        yield from cudnn.worst(least=1)
    else:
        yield from best.mean(least=1.02, aim="1.10x")
        yield from best.worst(least=0.95)
        yield from cudnn.mean(least=1.13)
    yield from _ratios(section, "fa2").mean()


def _portable(section: Section, least: float | None = None, aim: str = "") -> Iterator[Figure]:
    yield from _mean_rate(section)
    yield from _ratios(section, "fa2").mean(least=least, aim=aim)
    yield from _ratios(section, "fa2").worst(least=None)


def _standard(section: Section) -> Iterator[Figure]:
    for row in section.rows:
        if ratio := row.ratio("standard"):
            what = f"cattn / standard at {row.case.keys:,} tokens"
            yield _against(what, ratio, "{:.2f}x", STANDARD_TARGETS.get(row.case.keys))


def _rates(section: Section, least: dict[str, float]) -> Iterator[Figure]:
    """`least` is in TFLOP/s, by the name of the case."""
    for row in section.rows:
        if rate := row.rate("cattn"):
            name = row.case.name
            yield _against(name, rate / 1e12, "{:.1f} TFLOP/s", least.get(name))


def _deterministic(section: Section) -> Iterator[Figure]:
    yield from _rates(section, {"d128/causal/4096": 440})
    for row in section.rows:
        if ratio := row.ratio("ordinary"):
            yield _against("deterministic / ordinary", ratio, "{:.3f}x", None, "0.95x")


class Target(NamedTuple):
    """For the speed of one contender over another's, in each case whose name starts so."""

    cases: tuple[str, ...]
    peer: str
    least: float | None
    aim: str = ""
    of: str = "cattn"


_SPARSE_MASKS = ("documents/bool", "window/bool")
_MASK_TARGETS = (Target(_SPARSE_MASKS, "flex", 1.4), Target(_SPARSE_MASKS, "plain", None, "0.90x"))
_FORWARD_MASK_TARGETS = (*_MASK_TARGETS, Target(_SPARSE_MASKS, "cudnn", 13, of="unprepared"))
_MODIFIER_TARGETS = (
    Target(("softcap", "alibi"), "flex", 1.2),
    Target(("dropout",), "cudnn", 1),
    Target(("sinks",), "plain", 0.97),
)


def _each_case(section: Section, targets: Sequence[Target]) -> Iterator[Figure]:
    for row, target in product(section.rows, targets):
        if row.case.name.startswith(target.cases):
            what = f"{row.case.name}: {target.of} / {target.peer}"
            ratio = row.ratio(target.peer, target.of)
            figure = _against(what, ratio or 0, "{:.3f}x", target.least, target.aim)
            yield figure if ratio else replace(figure, measured="-", verdict="not measured")


def _wide(section: Section, least: float) -> Iterator[Figure]:
    full = Target(("d512/full",), "efficient", least)
    yield from _each_case(section, [full, Target(("d512/causal",), "efficient", None)])


def _fp8(section: Section) -> Iterator[Figure]:
    targets = {"d128/full/16384": 950.0, "d256/full/16384": 1050.0}
    least = {f"{way}/{name}": x for way in ("head", "token") for name, x in targets.items()}
    yield from _rates(section, least)
    yield from _ratios(section, "plain").mean("FP8 / bf16")
    yield from _ratios(section, "plain", of="quantizing").mean("FP8 with quantising / bf16")


def _training(section: Section) -> Iterator[Figure]:
    for row in section.rows:
        for name, entry in row.entries.items():
            if seconds := row.seconds(name):
                memory = f", {entry.peak_bytes / 2**20:,.0f} MiB" if entry.peak_bytes else ""
                what = f"{name} at {row.case.keys:,} tokens"
                yield Figure(what, f"{seconds * 1e3:.1f} ms{memory}")


def _awkward(section: Section) -> Iterator[Figure]:
    yield from _ratios(section, "cudnn").mean()
    yield from _ratios(section, "cudnn").worst(least=1)


def _host(section: Section) -> Iterator[Figure]:
    for row in section.rows:
        if seconds := row.seconds("cattn"):
            verdict = "met" if seconds < 10e-6 else "MISSED"
            yield Figure("host time", f"{seconds * 1e6:.1f} us", "under 10 us (aim 5)", verdict)


def _growth(section: Section) -> Iterator[Figure]:
    """Linear memory costs no more for each added token at the longest lengths than just before.

    Differences leave out any constant part, which would otherwise hide a quadratic one.
    """
    longest = section.planned[-3:]
    extra = {
        row.case.keys: row.entries["cattn"].extra_bytes or 0
        for row in section.rows
        if row.case in longest and row.seconds("cattn")
    }
    lengths = ", ".join(f"{case.keys:,}" for case in longest)
    what, target = f"extra bytes for each added token, between {lengths}", "does not grow"
    if len(extra) < len(longest):
        yield Figure(what, "-", target, f"only {len(extra)} of {len(longest)} cases")
        return
    before, last = ((extra[b] - extra[a]) / (b - a) for a, b in pairwise(extra))
    # The byte of slack is for sizes that are rounded up to whole tiles.
    verdict = "met" if last <= max(before, 0) + 1 else "MISSED"
    yield Figure(what, f"{before:.3g}, then {last:.3g}", target, verdict)


def _long(section: Section) -> Iterator[Figure]:
    yield from _growth(section)
    for row in section.rows:
        if row.case.keys == LONGEST:
            seconds = row.seconds("cattn")
            measured = f"{seconds:.2f} s" if seconds else row.entries["cattn"].status
            verdict = "met" if seconds else "MISSED"
            yield Figure(f"one call at {LONGEST:,} tokens", measured, "is right", verdict)


def _sustained(section: Section) -> Iterator[Figure]:
    yield from _ratios(section, BEST_PEER).mean()
    full = Target(("d128/full",), "cudnn", 1.05, "1.08x")
    yield from _each_case(section, [full, Target(("d128/causal",), "cudnn", 1.14, "1.18x")])


def _share_of_peak(
    section: Section, dtype: str, least: float | None, aims: tuple[str, str]
) -> Iterator[Figure]:
    """`least` and the first aim hold from length 2,048 up, and the second aim at 512."""
    long = _ratios(section, "peak", lambda case: case.dtype == dtype and case.keys >= 2048)
    short = _ratios(section, "peak", lambda case: case.dtype == dtype and case.keys == 512)
    peaks = [rate for row in section.rows if row.case.dtype == dtype and (rate := row.rate("peak"))]
    if peaks:
        # A wide range gives away a machine that was busy with something else.
        spread = f"{min(peaks) / 1e9:.0f} to {max(peaks) / 1e9:.0f} GFLOP/s"
        yield Figure(f"{dtype}: peak, lowest to highest case", spread)
    what = f"{dtype}: share of peak"
    yield from long.mean(f"{what} from 2,048 up", least, aims[0], "{:.1%}")
    yield from short.mean(f"{what} at 512", None, aims[1], "{:.1%}")


def _cpu_grid(section: Section, least: dict[str, float], aims: tuple[str, str]) -> Iterator[Figure]:
    for dtype in DTYPE_BYTES:
        yield from _share_of_peak(section, dtype, least.get(dtype), aims)
    for peer in ("pytorch", "openvino", "standard"):
        yield from _ratios(section, peer).mean()
        yield from _ratios(section, peer).worst(least=1)


def _cpu_modifiers(section: Section) -> Iterator[Figure]:
    yield from _ratios(section, "pytorch").mean()
    yield from _ratios(section, "pytorch").worst(least=1)
    yield from _ratios(section, "pytorch", lambda case: bool(case.dense), "unprepared").worst(1)


def _avx2(section: Section, least: float | None) -> Iterator[Figure]:
    for dtype in dict.fromkeys(case.dtype for case in section.planned):
        yield from _share_of_peak(section, dtype, least, ("", ""))


def _server(section: Section, *, backward: bool) -> Iterator[Figure]:
    least = None if backward else 1.2
    bf16 = Target(("bf16",), "pytorch", least, "" if backward else "2x")
    yield from _each_case(section, [bf16, Target(("fp32",), "pytorch", least)])
    for row in section.rows:
        if (gain := row.ratio("one-thread")) and section.cores:
            what = f"{row.case.name}: rate of each of {section.cores} cores / one alone"
            yield _against(what, gain / section.cores, "{:.1%}", None if backward else 0.8)
        # Far fewer than the cores, if a virtual machine passes hyperthreads off as those.
        if gain := row.ratio("one-thread-peak", of="peak"):
            yield Figure("peak loop, all threads / one thread", f"{gain:.2f}x")


_FOR_BOTH_GPU_PASSES: dict[str, Callable[[Section], Iterator[Figure]]] = {
    "fp32": partial(_each_case, targets=[Target(("fp32",), "efficient", 1, "2x")]),
    "portable": partial(_portable, least=1, aim="1.15x"),
    "portable-99": _portable,
}

# By the name of the results, and then of the suite.
_SUMMARIES: dict[str, dict[str, Callable[[Section], Iterator[Figure]]]] = {
    "cuda": {
        **_FOR_BOTH_GPU_PASSES,
        "wide": partial(_wide, least=2),
        "grid": partial(_gpu_grid, backward=False),
        "standard": _standard,
        "sparse": partial(_rates, least={"documents": 575, "window": 550}),
        "awkward": _awkward,
        "host": _host,
        "long": _long,
        "sustained": _sustained,
        "fp8": _fp8,
        "masks": partial(_each_case, targets=_FORWARD_MASK_TARGETS),
        "bias": partial(_each_case, targets=[Target(("bias",), "cudnn", 1.2)]),
        "modifiers": partial(_each_case, targets=_MODIFIER_TARGETS),
    },
    "cuda-backward": {
        **_FOR_BOTH_GPU_PASSES,
        "wide": partial(_wide, least=4),
        "grid": partial(_gpu_grid, backward=True),
        "sparse": partial(_rates, least={"documents": 460, "window": 420}),
        "awkward": _awkward,
        "deterministic": _deterministic,
        "masks": partial(_each_case, targets=_MASK_TARGETS),
        "bias": partial(_each_case, targets=[Target(("bias",), "efficient", 2.5)]),
        "modifiers": partial(_each_case, targets=_MODIFIER_TARGETS),
        "training": _training,
    },
    "cpu": {
        "grid": partial(_cpu_grid, least={"fp32": 0.82, "bf16": 0.77}, aims=("90%", "80%")),
        "avx2": partial(_avx2, least=0.8),
        "server": partial(_server, backward=False),
        "modifiers": _cpu_modifiers,
    },
    "cpu-backward": {
        "grid": partial(_cpu_grid, least={"fp32": 0.70, "bf16": 0.60}, aims=("85%", "")),
        "avx2": partial(_avx2, least=None),
        "server": partial(_server, backward=True),
        "modifiers": _cpu_modifiers,
        "training": _training,
    },
}


def summarise(results: Results, section: Section) -> list[Figure]:
    return list(_SUMMARIES[results.name][section.name](section))
