"""Each suite's headline figures, stated against their targets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from statistics import geometric_mean

from .cases import DTYPE_BYTES, Case
from .results import BEST_PEER, Results, Row, Section

STANDARD_TARGETS = {1024: 7.0, 2048: 8.4, 4096: 10.4}  # times standard attention, by length
SPARSE_TARGETS = {"documents": 575, "window": 550}  # TFLOP/s
PEAK_TARGETS = {"fp32": 0.82, "bf16": 0.77}  # share of the CPU's peak, from length 2,048 up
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

    def _qualified(self, figure: Figure) -> Figure:
        if len(self.by_case) == self.planned:
            return figure
        return replace(figure, verdict=f"only {len(self.by_case)} of {self.planned} cases")

    def mean(
        self, what: str = "", least: float | None = None, aim: str = "", form: str = "{:.3f}x"
    ) -> Iterator[Figure]:
        if self.by_case:
            what = f"{what or f'cattn / {self.peer}'}, geometric mean"
            mean = geometric_mean(self.by_case.values())
            yield self._qualified(_against(what, mean, form, least, aim))

    def worst(self, least: float) -> Iterator[Figure]:
        if self.by_case:
            name = min(self.by_case, key=self.by_case.__getitem__)
            what = f"cattn / {self.peer}, worst case ({name})"
            yield self._qualified(_against(what, self.by_case[name], "{:.3f}x", least))


def _ratios(section: Section, peer: str, keep: Callable[[Case], bool] = lambda _: True) -> Ratios:
    rows = (row for row in section.rows if keep(row.case))
    by_case = {row.case.name: ratio for row in rows if (ratio := row.ratio(peer))}
    return Ratios(peer, by_case, sum(map(keep, section.planned)))


def _gpu_grid(section: Section) -> Iterator[Figure]:
    if rates := [rate for row in section.rows if (rate := row.rate("cattn"))]:
        yield Figure("cattn, geometric mean", f"{geometric_mean(rates) / 1e12:.0f} TFLOP/s")
    yield from _ratios(section, BEST_PEER).mean(least=1.02, aim="1.10x")
    yield from _ratios(section, BEST_PEER).worst(least=0.95)
    yield from _ratios(section, "cudnn").mean(least=1.13)
    yield from _ratios(section, "fa2").mean()


def _standard(section: Section) -> Iterator[Figure]:
    for row in section.rows:
        if ratio := row.ratio("standard"):
            what = f"cattn / standard at {row.case.keys:,} tokens"
            yield _against(what, ratio, "{:.2f}x", STANDARD_TARGETS.get(row.case.keys))


def _sparse(section: Section) -> Iterator[Figure]:
    for row in section.rows:
        if rate := row.rate("cattn"):
            name = row.case.name
            yield _against(name, rate / 1e12, "{:.1f} TFLOP/s", SPARSE_TARGETS.get(name))


def _awkward(section: Section) -> Iterator[Figure]:
    yield from _ratios(section, "cudnn").mean()
    yield from _ratios(section, "cudnn").worst(least=1)


def _host(section: Section) -> Iterator[Figure]:
    for row in section.rows:
        if seconds := row.seconds("cattn"):
            verdict = "met" if seconds < 10e-6 else "MISSED"
            yield Figure("host time", f"{seconds * 1e6:.1f} us", "under 10 us (aim 5)", verdict)


def _long(section: Section) -> Iterator[Figure]:
    def bytes_per_token(row: Row) -> float:
        return (row.entries["cattn"].extra_bytes or 0) / row.case.keys

    rows = [row for row in section.rows if row.seconds("cattn")]
    if len(rows) > 1:
        first, last = bytes_per_token(rows[0]), bytes_per_token(rows[-1])
        yield Figure(
            f"extra bytes per token, from {rows[0].case.keys:,} to {rows[-1].case.keys:,} tokens",
            f"{first:.3g} to {last:.3g}",
            "does not grow",
            "met" if last <= first else "MISSED",
        )
    for row in section.rows:
        if row.case.keys == LONGEST:
            seconds = row.seconds("cattn")
            measured = f"{seconds:.2f} s" if seconds else row.entries["cattn"].status
            verdict = "met" if seconds else "MISSED"
            yield Figure(f"one call at {LONGEST:,} tokens", measured, "is right", verdict)


def _sustained(section: Section) -> Iterator[Figure]:
    yield from _ratios(section, BEST_PEER).mean()
    yield from _ratios(section, "cudnn").mean()


def _share_of_peak(section: Section, dtype: str) -> Iterator[Figure]:
    long = _ratios(section, "peak", lambda case: case.dtype == dtype and case.keys >= 2048)
    short = _ratios(section, "peak", lambda case: case.dtype == dtype and case.keys == 512)
    peaks = [rate for row in section.rows if row.case.dtype == dtype and (rate := row.rate("peak"))]
    if peaks:
        # A wide range gives away a machine that was busy with something else.
        spread = f"{min(peaks) / 1e9:.0f} to {max(peaks) / 1e9:.0f} GFLOP/s"
        yield Figure(f"{dtype}: peak, lowest to highest case", spread)
    what = f"{dtype}: share of peak"
    yield from long.mean(f"{what} from 2,048 up", PEAK_TARGETS.get(dtype), "90%", "{:.1%}")
    yield from short.mean(f"{what} at 512", None, "80%", "{:.1%}")


def _cpu_grid(section: Section) -> Iterator[Figure]:
    for dtype in DTYPE_BYTES:
        yield from _share_of_peak(section, dtype)
    for peer in ("pytorch", "openvino", "standard"):
        yield from _ratios(section, peer).mean()
        yield from _ratios(section, peer).worst(least=1)


_SUMMARIES = {
    ("cuda", "grid"): _gpu_grid,
    ("cuda", "standard"): _standard,
    ("cuda", "sparse"): _sparse,
    ("cuda", "awkward"): _awkward,
    ("cuda", "host"): _host,
    ("cuda", "long"): _long,
    ("cuda", "sustained"): _sustained,
    ("cpu", "grid"): _cpu_grid,
}


def summarise(results: Results, section: Section) -> list[Figure]:
    return list(_SUMMARIES[results.device, section.name](section))
