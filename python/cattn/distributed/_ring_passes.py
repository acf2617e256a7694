"""One rank's forward and backward pass round the ring. Tensors have a batch axis, if packed too.

Keys go straight from their owner to the rank that needs them, and their gradients straight back,
so nothing travels that is not used. Each transfer runs beside the kernels of another step.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cattn
from cattn.distributed._links import Expected, Finish, Start
from cattn.distributed._parts import Parts
from cattn.distributed._schedule import Call, Step, hull


class Ring(NamedTuple):
    steps: list[Step]
    start: Start
    options: dict[str, Any]  # that every call of either pass takes


class _Keys(NamedTuple):
    """The source's keys and values, from its token `first` on."""

    k: Tensor
    v: Tensor
    first: int

    def cut(self, keys: slice) -> list[Tensor]:
        return [x[:, keys.start - self.first : keys.stop - self.first] for x in (self.k, self.v)]

    def like(self, keys: slice) -> list[Expected]:
        tokens = keys.stop - keys.start
        return [Expected((x.shape[0], tokens, *x.shape[2:]), x.dtype) for x in (self.k, self.v)]


def _visit(ring: Ring, own: _Keys) -> Iterator[tuple[Step, _Keys]]:
    """Gives each step with its keys, while those of the next are on their way."""
    keys = own
    for step, following in zip(ring.steps, ring.steps[1:], strict=False):
        needed = hull([call.keys for call in following.calls]) if following.calls else None
        finish = ring.start(
            {following.target: own.cut(hull(following.served))} if following.served else {},
            {following.source: own.like(needed)} if needed else {},
        )
        yield step, keys
        received = finish()
        if needed:
            k, v = received.pop(following.source)
            keys = _Keys(k, v, needed.start)
    yield ring.steps[-1], keys


def _attend(call: Call, q: Tensor, keys: _Keys, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    q, (k, v) = q[:, call.queries], keys.cut(call.keys)
    options = options | call.options | {"out_dtype": torch.float32}
    if "q_offsets" not in options:
        out, lse = cattn.attention(q, k, v, return_lse=True, **options)
        return out, lse
    out, lse = cattn.packed_attention(q[0], k[0], v[0], return_lse=True, **options)
    return out[None], lse[None]


def forward(
    ring: Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape
    parts = Parts(queries)
    for step, keys in _visit(ring, _Keys(k.contiguous(), v.contiguous(), 0)):
        for call in step.calls:
            parts.make_room(call.queries)
            options = ring.options | {"sinks": sinks if call.is_own else None}
            parts.add(call.queries, call.is_own, *_attend(call, q, keys, options))
    out = q.new_empty(batch, queries, heads, v.shape[3], dtype=out_dtype)
    lse = q.new_empty(batch, heads, queries, dtype=torch.float32)
    parts.finish(out, lse)
    return out, lse


class Rows(NamedTuple):
    """What the backward pass knows of each query. out and lse are those over all the keys."""

    q: Tensor
    out: Tensor
    lse: Tensor
    dout: Tensor
    dlse: Tensor | None


def _differentiate(call: Call, rows: Rows, keys: _Keys, options: dict[str, Any]) -> list[Tensor]:
    packed = "q_offsets" in call.options
    batch = 0 if packed else slice(None)
    dout, q, out = (x[batch, call.queries] for x in (rows.dout, rows.q, rows.out))
    k, v = (x[batch] for x in keys.cut(call.keys))
    lse = rows.lse[batch, :, call.queries]
    dlse = None if rows.dlse is None else rows.dlse[batch, :, call.queries]
    gradients = cattn.attention_backward(
        dout, q, k, v, out, lse, dlse=dlse, **options, **call.options
    )
    return [x[None] if packed else x for x in gradients]


class _Sums:
    """The gradients in fp32. The kernels have rounded each term once, and it travels as it is."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> None:
        self.dq, self.dk, self.dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
        self.sinks = None if sinks is None else sinks.float()
        self.dsinks = q.new_zeros(q.shape[2], dtype=torch.float32)

    def work(self, call: Call, rows: Rows, keys: _Keys, options: dict[str, Any]) -> list[Tensor]:
        """Adds a call's terms for this rank's queries, and gives those for the keys' owner."""
        if call.is_own and self.sinks is not None:
            options = options | {"sinks": self.sinks, "dsinks": torch.empty_like(self.dsinks)}
        dq, dk, dv = _differentiate(call, rows, keys, options)
        self.dq[:, call.queries].add_(dq)
        if "dsinks" in options:
            self.dsinks.add_(options["dsinks"])
        return [dk, dv]

    def collect(self, step: Step, finish: Finish) -> None:
        """Adds what a step's target found for this rank's keys."""
        terms = finish().pop(step.target)
        for keys, dk, dv in zip(step.served, terms[::2], terms[1::2], strict=True):
            self.dk[:, keys].add_(dk)
            self.dv[:, keys].add_(dv)


def _send_back(ring: Ring, step: Step, own: _Keys, terms: list[Tensor]) -> Finish:
    if step is ring.steps[0]:
        return lambda: {step.target: terms}
    expected = [x for keys in step.served for x in own.like(keys)]
    return ring.start({step.source: terms}, {step.target: expected})


def backward(
    ring: Ring, rows: Rows, k: Tensor, v: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """dq, dk, dv, and this rank's part of dsinks or None."""
    own, sums = _Keys(k.contiguous(), v.contiguous(), 0), _Sums(rows.q, k, v, sinks)
    returning: list[tuple[Step, Finish]] = []
    for step, keys in _visit(ring, own):
        terms = [x for call in step.calls for x in sums.work(call, rows, keys, ring.options)]
        if returning:
            sums.collect(*returning.pop())
        returning.append((step, _send_back(ring, step, own, terms)))
        del terms, keys  # or they would outlive their transfers
    sums.dq = sums.dq.to(rows.q.dtype)  # while the last terms travel
    sums.collect(*returning.pop())
    dsinks = None if sinks is None else sums.dsinks.to(sinks.dtype)
    return sums.dq, sums.dk.to(k.dtype), sums.dv.to(k.dtype), dsinks
