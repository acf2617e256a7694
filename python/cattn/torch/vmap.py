"""The operators under vmap. Each example gets the result that it would get alone.

The mapped axis is folded into the batch, or else into the heads. Only where both would change the
result or expand a mask is there a call for each example. A score or mask function sees both axes.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cattn._ambiguity import refuse_masks_of_all_tokens
from cattn._errors import check_like
from cattn._fields import ARRAYS, INDICES, KINDS, TANGENTS, Problem, count_sequences, has_function
from cattn._folding import HAVE_TOKENS, RANKS, fold, fold_arrays, folded_shape, unfold
from cattn.torch import direct, private
from cattn.torch.operator import OPERATORS, Operator, Results, library
from cattn.torch.tensors import Named, unexpanded

_HEAD_AXES = {
    "tokens": -2, "remainder": -2, "per_query": -2, "mask": -3, "bias": -3, "slopes": -1,
    "per_head": -1, "weights": -3,
}  # fmt: skip


class _Mapped(NamedTuple):
    """A call of an operator on `size` examples."""

    operator: Operator
    size: int
    options: Problem
    arrays: Named  # with the mapped axis in front, of size 1 if the examples share the array
    results: Results  # of one example, with only shapes

    def is_mapped(self, name: str) -> bool:
        return len(self.arrays[name]) == self.size

    def run(self, arrays: Named) -> Results:
        """A packed problem's mask must not be taken for one of all the folded tokens."""
        problem = self.options | arrays
        for name in ("mask", "bias"):
            try:
                refuse_masks_of_all_tokens(problem, (name,))
            except ValueError:
                shape = (1, 1, 1, *problem[name].shape)[-3:]
                problem[name] = problem[name].expand(count_sequences(problem), *shape)
        if "tbias" in problem:  # only one of the two may have been mapped
            problem["bias"], problem["tbias"] = torch.broadcast_tensors(  # type: ignore[no-untyped-call]
                problem["bias"], problem["tbias"]
            )
        return self.operator(problem)


def _example_of(arrays: Named) -> Named:
    return {x: torch.empty(y.shape[1:], dtype=y.dtype, device="meta") for x, y in arrays.items()}


def _size_at(x: Tensor, axis: int) -> int:
    """Of an example, along an axis that is counted from the end and may be left out."""
    return x.shape[axis] if x.ndim - 1 >= -axis else 1


def _is_regular(arrays: Named, sequences: int) -> bool:
    """Folding could hide a wrong size. A call for one example has the library name it."""
    is_packed, heads, kv_heads = "q_offsets" in arrays, arrays["q"].shape[-2], arrays["k"].shape[-2]
    for name, x in arrays.items():
        kind, rank = KINDS[name], x.ndim - 1
        if kind in HAVE_TOKENS:
            fits = rank == RANKS[kind] - is_packed and (is_packed or x.shape[1] == sequences)
        elif name in INDICES:
            fits = x.shape[1:] == (sequences + (kind == "offsets"),)
        elif kind in RANKS:
            fits = rank <= RANKS[kind] and _size_at(x, -RANKS[kind]) in (1, sequences)
            fits = fits and _size_at(x, _HEAD_AXES[kind]) in (1, heads)
        else:
            fits = kind != "per_head" or x.shape[1:] == (heads,)
        if not fits:
            return False
    return kv_heads > 0 and heads % kv_heads == 0


def _into_batch(call: _Mapped, sequences: int) -> Results | None:
    arrays, is_packed = call.arrays, "q_offsets" in call.arrays
    mapped = {*filter(call.is_mapped, arrays), *call.results}
    shapes = fold(call.options | _example_of(arrays) | call.results, mapped, call.size, sequences)
    indices = [x for name, x in arrays.items() if name in INDICES]
    if shapes is None or any(x.dtype not in (torch.int32, torch.int64) for x in indices):
        return None
    if is_packed and len({x.device for x in indices}) > 1:  # they are computed with each other
        device = arrays["q"].device
        arrays = arrays | {name: arrays[name].to(device) for name in INDICES.intersection(arrays)}
    folded = fold_arrays(torch, arrays, mapped, shapes)
    for name in shapes.keys() & arrays.keys():
        folded[name] = folded[name].expand(folded_shape(name, shapes, is_packed))
    found = call.run(folded)
    return {x: unfold(x, found[x], shapes, y.shape, is_packed) for x, y in call.results.items()}


def _into_heads(call: _Mapped) -> Results | None:
    """It copies the tensors of tokens, but serves masks that vary by sequence, and sinks."""
    if call.options.get("dropout") or any(map(call.is_mapped, INDICES.intersection(call.arrays))):
        return None
    # With the examples inside the heads, those that share their keys are one larger GQA group.
    of_keys = [name for name in ("k", "v", "tk", "tv") if name in call.arrays]
    has_results_by_key = "dk" in call.results or "key_totals" in call.results
    shares_keys = not (any(map(call.is_mapped, of_keys)) or has_results_by_key)
    heads, folded = call.arrays["q"].shape[-2], {}
    for name, x in call.arrays.items():
        kind, has_gradient = KINDS[name], f"d{name}" in call.results
        if kind not in _HEAD_AXES or (shares_keys and name in of_keys):
            folded[name] = x[0]
            continue
        axis = _HEAD_AXES[kind]
        own = _size_at(x, axis)
        if kind not in HAVE_TOKENS and not has_gradient:
            if own == 1 and kind != "per_head" and not call.is_mapped(name):
                folded[name] = x[0]
                continue
            is_matrix = axis == -3 and _size_at(x, -2) > 1 and _size_at(x, -1) > 1
            if is_matrix and (own != heads or not call.is_mapped(name)):
                return None
        elif kind not in HAVE_TOKENS and own != heads:
            return None
        x = x[(slice(None), *[None] * (1 - axis - x.ndim))]
        shape = [call.size, *x.shape[1:]]
        shape[axis] = own if kind in HAVE_TOKENS else heads
        folded[name] = x.expand(shape).movedim(0, axis - 1 + shares_keys).flatten(axis - 1, axis)

    found, results = call.run(folded), {}
    for name, example in call.results.items():
        axis = _HEAD_AXES[KINDS[name]]
        own = found[name].shape[axis] // call.size
        x = torch.unflatten(
            found[name], axis, (own, call.size) if shares_keys else (call.size, own)
        )
        results[name] = x.movedim(axis - 1 + shares_keys, 0).reshape(call.size, *example.shape)
    return results


def _one_by_one(call: _Mapped) -> Results:
    if call.size == 0:
        q = call.arrays["q"]
        return {name: q.new_empty(0, *x.shape, dtype=x.dtype) for name, x in call.results.items()}
    # Unlike indexing, unbind has one gradient for all its parts.
    parts = [
        x.unbind() if call.is_mapped(name) else [x[0]] * call.size
        for name, x in call.arrays.items()
    ]
    found = [
        call.run(dict(zip(call.arrays, each, strict=True))) for each in zip(*parts, strict=True)
    ]
    return {name: torch.stack([each[name] for each in found]) for name in call.results}


def _map(
    operator: Operator, size: int, axes: Sequence[int | None], values: tuple[object, ...]
) -> list[tuple[Tensor, bool]]:
    """A `private.Rule` for the operator."""
    problem, axis_of = operator.problem(values), dict(zip(operator.fields, axes, strict=False))
    direct.refuse_outdated_summary(problem)
    options = {name: x for name, x in problem.items() if name not in ARRAYS}
    arrays = {
        name: x[None] if (axis := axis_of[name]) is None else x.movedim(axis, 0)
        for name, x in problem.items()
        if name in ARRAYS and KINDS[name] != "summary"  # which fits only the mask as it is
    }
    example = options | _example_of(arrays)
    refuse_masks_of_all_tokens(example)
    if "tbias" in example:  # folding would broadcast a wrong one
        check_like("tbias", example["tbias"], example.get("bias"))
    call = _Mapped(operator, size, options, arrays, operator.kernels.fake(example))

    found, sequences = None, count_sequences(example)
    if size > 0 and sequences > 0 and not has_function(problem) and _is_regular(arrays, sequences):
        stored = {
            name: unexpanded(x)  # or merging its axes might copy it
            for name, x in arrays.items()
            if KINDS[name] in ("mask", "bias") and f"d{name}" not in call.results
        }
        call = call._replace(arrays=arrays | stored)
        found = _into_batch(call, sequences) or _into_heads(call)
    found = found or _one_by_one(call)
    results = {
        x: found[x] if x in found else arrays["q"].new_empty(size, 0) for x in operator.results
    }
    # Under jacfwd only the tangents are mapped, and the examples share all other results.
    shares = size > 0 and all(axis is None or name in TANGENTS for name, axis in axis_of.items())
    return [
        (x[0], False) if shares and name not in ("tout", "tlse") else (x, True)
        for name, x in results.items()
    ]


def _register(operator: Operator) -> None:
    rule = functools.partial(_map, operator)

    def unmapped(*values: object) -> object:
        return operator.overload(*operator.gathered(values))

    for key, kernel in (
        ("FuncTorchBatched", lambda *x: private.under_vmap(unmapped, rule, *operator.spread(x))),
        ("Batched", lambda *x: private.under_older_vmap(rule, *operator.spread(x))),
    ):
        library.impl(operator.name, kernel, key)  # type: ignore[no-untyped-call]


def register(*names: str) -> None:
    for name in names:
        _register(OPERATORS[name])
