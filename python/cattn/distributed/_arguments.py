"""The checks of an attention call on one rank, and the facts that all ranks must share."""

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cattn
from cattn._errors import spell, type_name
from cattn._fields import ARRAYS, KINDS
from cattn._options import PositionOptions, ScoreOptions, Window
from cattn.distributed._agreement import Facts, agreeing
from cattn.distributed._layout import Layout
from cattn.torch.autocast import autocast
from cattn.torch.tensors import NUMBERS, refuse_transforms, to_float32, with_own_data

_LENGTHS = "give the Layout the offsets of the documents, and make any padding one of them"
_WHOLE_SCORES = "no rank knows the whole matrix of scores"
_REASONS = {
    **dict.fromkeys(("mask", "bias", "block_mask"), _WHOLE_SCORES),
    **dict.fromkeys(("q_lengths", "k_lengths", "q_starts", "k_starts"), _LENGTHS),
    **dict.fromkeys(("q_offsets", "k_offsets"), _LENGTHS),
    **dict.fromkeys(("alibi", "chunk"), "all_to_all_attention has it"),
    **dict.fromkeys(("dropout", "seed"), "it could not drop the weights that one process drops"),
    "query_position": "queries and keys are the same tokens",
    "out": "the output is put together from several parts",
    "invariant": "the bits depend on how the sequence is split",
}


class RingOptions(ScoreOptions, total=False):
    deterministic: bool
    out_dtype: torch.dtype | None


class AllToAllOptions(RingOptions, PositionOptions, total=False):
    pass


class Arguments(NamedTuple):
    q: Tensor  # with a batch axis, if packed too
    k: Tensor
    v: Tensor
    options: dict[str, Any]  # for cattn.attention; `window` says whether it is causal


def _refuse(call: str, others: Mapping[str, object]) -> None:
    """An option that is off may be passed, as code that serves several kinds of attention does."""
    for name, value in others.items():
        if name not in _REASONS:
            raise TypeError(f"{call}() got an unexpected keyword argument {name!r}")
        is_off = name in ("dropout", "invariant") and isinstance(value, int | float) and not value
        if value is not None and not is_off:
            raise NotImplementedError(f"{name} is given, and {call} has none: {_REASONS[name]}")


def _shard(name: str, value: object, layout: Layout) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type_name(value)}; it must be a torch.Tensor")
    x, packed = with_own_data(name, value), layout.offsets is not None
    if x.ndim != 4 - packed or x.shape[-3] != layout.local_length:
        raise ValueError(
            f"{name} has shape {spell(x.shape)}; it must be [{'' if packed else 'batch, '}"
            f"{layout.local_length}, heads, dim], which is this rank's shard of {layout}"
        )
    return x[None] if packed else x


def _fold_window(causal: bool, window: Window | None) -> Window:
    left, right = (None if x is None else operator.index(x) for x in window or (None, None))
    return left, 0 if causal else right


def _check(
    layout: Layout, qkv: tuple[object, ...], options: dict[str, Any], facts: Facts
) -> Arguments:
    q, k, v = (_shard(name, x, layout) for name, x in zip("qkv", qkv, strict=True))
    cast = {"q": q, "k": k, "v": v}
    autocast(cast)
    q, k, v = cast.values()
    given = {
        name: with_own_data(name, x)
        for name, x in options.items()
        if name in ARRAYS and x is not None
    }
    options = options | {
        name: to_float32(x) if x.is_floating_point() and x.dtype not in NUMBERS else x
        for name, x in given.items()
    }
    deterministic = bool(options.pop("deterministic"))
    for name, x in zip("qkv", (q, k, v), strict=True):
        batch = x.shape[:1] if layout.offsets is None else ()
        facts[f"{name}'s shape"] = spell((*batch, "tokens", *x.shape[2:]))
        facts.update(layout._describe(name, x))
    refuse_transforms(cast | given)
    cattn.plan(q, k, v, **options)  # all the checks of a call in one process

    causal = bool(options.pop("causal"))
    options["window"] = _fold_window(causal, options["window"])
    options["out_dtype"] = options["out_dtype"] or q.dtype
    options["deterministic"] = deterministic
    options |= {
        name: float(x)
        for name, x in options.items()
        if KINDS.get(name) == "number" and x is not None
    }
    facts["causal"] = causal
    for name, value in options.items():
        facts[name] = f"a tensor {spell(value.shape)}" if name in given else value
    for name, x in given.items():
        facts.update(layout._describe(name, x))
    return Arguments(q, k, v, options)


@contextlib.contextmanager
def checking(
    call: str,
    layout: Layout,
    qkv: tuple[object, ...],
    accepted: type,
    given: Mapping[str, object],
    return_lse: bool,
) -> Iterator[Arguments]:
    """Its body may check more. Past it, every rank has sound arguments that fit the others'.
    `accepted` is the TypedDict of the call's options."""
    if not isinstance(layout, Layout):
        raise TypeError(f"layout is a {type_name(layout)}; it must be a cattn.distributed.Layout")
    with agreeing(layout.group, call) as facts:
        options = {name: given.get(name) for name in accepted.__annotations__}
        _refuse(call, {name: x for name, x in given.items() if name not in options})
        facts.update(layout._facts, return_lse=bool(return_lse))
        yield _check(layout, qkv, options, facts)


def as_results(layout: Layout, out: Tensor, lse: Tensor | None) -> Tensor | tuple[Tensor, ...]:
    """Without the batch axis that packed tensors were given."""
    results = [x if layout.offsets is None else x.squeeze(0) for x in (out, lse) if x is not None]
    return results[0] if lse is None else tuple(results)
