"""The judgement of a problem that is too large to compute whole, on a sample of its rows."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from .passes import Backward, Forward
from .problem import Problem, Side, data_of
from .rule import Estimate, lse_ratios, ratios, roundoff
from .tangents import Tangents
from .tile import Tile

FORWARD_HEADS, BACKWARD_GROUPS, RANDOM_ROWS = 8, 3, 30
SCORES_AT_ONCE = {"cpu": 2**21, "cuda": 2**26}


def _places(problem: Problem, heads: int, count: int, rng: random.Random) -> list[tuple[int, int]]:
    """(sequence, head): the first, the last, one of the largest sequence, and random ones."""
    sizes = problem.queries.lengths * problem.keys.lengths
    sequences = sizes.nonzero().flatten().tolist()
    places = [(sequences[0], 0), (sequences[-1], heads - 1)]
    others = [int(sizes.argmax()), *rng.sample(sequences, len(sequences)) * count]
    return sorted({*places, *((s, rng.randrange(heads)) for s in others[: count - 2])})


def _rows(side: Side, sequences: Sequence[int], rng: random.Random) -> Tensor:
    """The first, the last and some random ones."""
    lengths = side.lengths[list(sequences)].tolist()
    drawn = rng.sample(range(max(lengths)), min(RANDOM_ROWS, max(lengths)))
    lasts = (length - 1 for length in (lengths[0], lengths[-1], max(lengths)))
    return torch.tensor(sorted({0, *lasts, *drawn}))


def _worst(all_ratios: Sequence[Tensor]) -> float:
    return max(float(x.nan_to_num(math.inf, math.inf).max()) for x in all_ratios)


def _read(readers: Sequence[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
    return torch.cat([read(x.detach()).flatten() for read in readers])


def _sampled_tiles(problem: Problem) -> Iterator[Tile]:
    """Some whole rows of some heads."""
    rng = random.Random(0)
    for sequence, head in _places(problem, problem.heads, FORWARD_HEADS, rng):
        queries = _rows(problem.queries, [sequence], rng)
        yield Tile(problem, [sequence], range(head, head + 1), queries)


class SampledForward:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.shape = (*data_of(problem.q).shape[:-1], data_of(problem.v).shape[-1])
        self.readers, estimates, statistics = [], [], []
        for tile in _sampled_tiles(problem):
            forward = Forward(tile)
            self.readers.append(partial(tile.queries.gather, heads=tile.heads))
            estimates.append(forward.estimate)
            statistics.append(
                torch.stack([forward.lse, forward.row_max, forward.magnitude]).flatten(1)
            )
        self.estimate, (self.lse, self.row_max, self.magnitude) = (
            Estimate.joined(estimates),
            torch.cat(statistics, 1),
        )

    def ratio(self, out: Tensor, lse: Tensor | None = None, row_max: Tensor | None = None) -> float:
        """The worst error over its bound: at most 1 passes."""
        if out.shape != self.shape or not out.isfinite().all():
            return math.inf
        found = [ratios(self.problem, "out", self.estimate, _read(self.readers, out), out.dtype)]
        for given, exact in ((lse, self.lse), (row_max, self.row_max)):
            if given is not None:
                got = _read(self.readers, given.mT[..., None])
                found.append(lse_ratios(self.problem, exact, self.magnitude, got))
        return _worst(found)


class SampledTangents:
    def __init__(self, problem: Problem, tangents: Mapping[str, Tensor]) -> None:
        self.problem, self.readers, estimates = problem, [], []
        for tile in _sampled_tiles(problem):
            self.readers.append(partial(tile.queries.gather, heads=tile.heads))
            estimates.append(Tangents(tile, tangents).estimates["tout"])
        self.estimate = Estimate.joined(estimates)

    def ratio(self, tout: Tensor) -> float:
        """The worst error over its bound: at most 1 passes."""
        if not tout.isfinite().all():
            return math.inf
        got = _read(self.readers, tout)
        return _worst([ratios(self.problem, "tout", self.estimate, got, self.problem.dtype)])


def _scores_at_once(problem: Problem, heads: range) -> int:
    return max(SCORES_AT_ONCE[data_of(problem.q).device.type] // len(heads), 1)


def _batches(problem: Problem, sequences: list[int], heads: range) -> Iterator[list[int]]:
    """Short sequences go together, as far as they fit in one tile."""
    longer = torch.maximum(problem.queries.lengths, problem.keys.lengths).tolist()
    rest = sorted(sequences, key=lambda sequence: -longer[sequence])
    while rest:
        size = longer[rest[0]]
        count = _scores_at_once(problem, heads) // (size * max(size, data_of(problem.q).shape[-1]))
        yield rest[: max(count, 1)]
        del rest[: max(count, 1)]


def _forward_of_all_rows(problem: Problem, batch: list[int], heads: range) -> list[Tensor]:
    """The output and the LSE. A long sequence goes in blocks, over the keys that each may see."""
    if len(batch) > 1:
        forward = Forward(Tile(problem, batch, heads))
        return [forward.out, forward.lse]
    queries, keys = (int(x.lengths[batch]) for x in (problem.queries, problem.keys))
    first = keys - queries if problem.query_position is None else problem.query_position
    left, right = (math.inf if x is None else x for x in problem.window or (None, None))
    left, right = (min(x, problem.chunk or x) for x in (left, 0 if problem.causal else right))
    room = _scores_at_once(problem, heads)
    at_once = max(int(room // min(keys, left + right + room**0.5)), 64)
    outs, lses = [], []
    for start in range(0, queries, at_once):
        stop = min(start + at_once, queries)
        low = int(min(max(first + start - left, 0), keys - 1))
        high = int(max(min(first + stop + right, keys), low + 1))
        rows, columns = torch.arange(start, stop), torch.arange(low, high)
        forward = Forward(Tile(problem, batch, heads, rows, columns))
        outs.append(forward.out)
        lses.append(forward.lse)
    return [torch.cat(outs, 2), torch.cat(lses, 2)]


class SampledBackward:
    """It judges the gradients of the bias, the sinks and captured tensors too, if they need any."""

    def __init__(self, problem: Problem, dout: Tensor) -> None:
        self.problem, self.dout, rng = problem, dout, random.Random(0)
        learned = {"dbias": problem.bias, "dsinks": problem.sinks}
        extra = {name: x for name, x in learned.items() if x is not None and x.requires_grad}
        inputs = {"dq": problem.q, "dk": problem.k, "dv": problem.v}
        self.shapes = {name: data_of(x).shape for name, x in (inputs | extra).items()}
        self.bias_shape = (1, 1, 1, 1, *extra["dbias"].shape)[-4:] if "dbias" in extra else None
        self.readers: dict[str, list[Callable[[Tensor], Tensor]]] = defaultdict(list)
        self.parts: dict[str, list[Estimate]] = defaultdict(list)

        # A gradient that is a sum over the sequences, or over the heads, needs them all.
        width = problem.heads if self.bias_shape and self.bias_shape[1] == 1 else problem.group
        places = _places(problem, problem.heads // width, BACKWARD_GROUPS, rng)
        samples = [([sequence], group) for sequence, group in places]
        if extra:
            every = (problem.queries.lengths * problem.keys.lengths).nonzero().flatten().tolist()
            samples = [(every, group) for group in sorted({group for _, group in places})]
        for sequences, group in samples:
            self._add(sequences, range(group * width, (group + 1) * width), list(extra), rng)
        if problem.captured:
            self._add_captured()
        self.estimates = {name: Estimate.joined(parts) for name, parts in self.parts.items()}

    def _add_captured(self) -> None:
        """Any pair may read any element, so these sums take every score."""
        problem, summands = self.problem, []
        names = [name for name in problem.learned if name.startswith("dcaptured")]
        for sequence, head in product(range(len(problem.keys.lengths)), range(problem.heads)):
            heads = range(head, head + 1)
            queries, keys = (int(x.lengths[sequence]) for x in (problem.queries, problem.keys))
            at_once = max(_scores_at_once(problem, heads) // (keys + 1), 1)
            for rows in torch.split(torch.arange(queries), at_once):
                tile = Tile(problem, [sequence], heads, rows)
                forward, dout = Forward(tile), tile.queries.gather(self.dout, tile.heads)
                given = forward.out, forward.lse, dout, torch.zeros_like(forward.lse)
                estimates = Backward(tile, *given, names).estimates
                summands.append([estimates[name] for name in names])
        for name, parts in zip(names, zip(*summands, strict=True), strict=True):
            self.shapes[name] = problem.learned[name].shape
            self._keep(name, Estimate.summed(parts), torch.Tensor.double)

    def _add(
        self, sequences: list[int], heads: range, extra: list[str], rng: random.Random
    ) -> None:
        """dQ comes from a tile of a few whole rows, and dK and dV from one of a few columns."""
        problem, shape = self.problem, self.bias_shape
        rows, columns = (_rows(x, sequences, rng) for x in (problem.queries, problem.keys))
        longest = torch.arange(int(problem.keys.lengths[sequences].max())) if shape else None
        if shape and shape[2:] == (1, 1):
            raise NotImplementedError("a bias with one number for all scores cannot be sampled")
        summands = defaultdict(list)
        for batch in _batches(problem, sequences, heads):
            out, lse = _forward_of_all_rows(problem, batch, heads)
            of_rows = Tile(problem, batch, heads, rows, longest)
            of_columns = Tile(problem, batch, heads, None, columns)
            by_rows, by_columns = (
                self._estimates(x, out, lse, extra) for x in (of_rows, of_columns)
            )
            self._keep("dq", by_rows["dq"], partial(of_rows.queries.gather, heads=of_rows.heads))
            read_keys = partial(of_columns.keys.gather, heads=of_columns.kv_heads)
            self._keep("dk", by_columns["dk"], read_keys)
            self._keep("dv", by_columns["dv"], read_keys)
            if shape:
                tile, found = (of_rows, by_rows) if shape[2] > 1 else (of_columns, by_columns)
                if shape[0] > 1:
                    self._keep("dbias", found["dbias"], tile.select)
                else:
                    summands["dbias"].append(found["dbias"])
            if "dsinks" in extra:
                summands["dsinks"].append(by_columns["dsinks"])
        if "dbias" in summands:
            self._keep("dbias", Estimate.summed(summands["dbias"]), tile.select)
        if "dsinks" in summands:
            dsinks = Estimate.summed(summands["dsinks"])
            self._keep("dsinks", dsinks, lambda x: x[heads.start : heads.stop])

    def _estimates(
        self, tile: Tile, out: Tensor, lse: Tensor, extra: list[str]
    ) -> dict[str, Estimate]:
        index = tile.queries.index.clamp(max=out.shape[2] - 1)
        dout, lse = tile.queries.gather(self.dout, tile.heads), lse[:, :, index]
        whole_rows = bool(tile.keys.used.sum() == tile.keys.lengths.sum())
        given = out[:, :, index], lse, dout, torch.zeros_like(lse)
        return Backward(tile, *given, extra, whole_rows).estimates

    def _keep(self, name: str, estimate: Estimate, read: Callable[[Tensor], Tensor]) -> None:
        if name != "dv":  # a contender takes delta from its own rounded output, not the exact one
            unknown = 4 * roundoff(self.problem.dtype) * estimate.squares.sqrt()
            estimate = estimate._replace(slack=estimate.slack + unknown)
        self.parts[name].append(estimate)
        self.readers[name].append(read)

    def ratio(self, gradients: Sequence[Tensor]) -> float:
        """The worst error over its bound: at most 1 passes."""
        if [x.shape for x in gradients] != list(self.shapes.values()):
            return math.inf
        if not all(x.isfinite().all() for x in gradients):
            return math.inf
        found = []
        for name, x in zip(self.shapes, gradients, strict=True):
            got = _read(self.readers[name], x)
            found.append(ratios(self.problem, name, self.estimates[name], got, x.dtype))
        return _worst(found)
