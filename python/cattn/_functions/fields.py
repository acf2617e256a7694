"""From the options score_mod, mask_mod and dcaptured to the fields of a problem."""

from typing import Any

from cattn._errors import spell, type_name
from cattn._fields import CAPTURED, MASK_CAPTURED, Problem, shape
from cattn._functions.program import Opcode, Words
from cattn._records import MaskModSummary, Quantized
from cattn.arrays import layer_of

_PLACES = ("q_offsets", "k_offsets", "q_lengths", "k_lengths", "q_starts", "k_starts")


def open_function(problem: Problem, name: str, function: object) -> None:
    if name == "mask_mod" and isinstance(function, MaskModSummary):
        problem.update(function.fields)
        problem["_summary"] = function  # for `take_summary`
        return
    if not callable(function):
        raise TypeError(f"{name} is a {type_name(function)}; it must be a function")
    q = problem["q"].data if isinstance(problem["q"], Quantized) else problem["q"]
    problem[name], captured = layer_of(q).trace(name, function, q)
    names = CAPTURED if name == "score_mod" else MASK_CAPTURED
    for place, x in enumerate(captured):
        problem[names[place]] = x


def open_dcaptured(problem: Problem) -> None:
    """Once score_mod is open."""
    pairs = problem.pop("dcaptured")
    if not isinstance(pairs, (list, tuple)) or not all(
        isinstance(pair, tuple) and len(pair) == 2 for pair in pairs
    ):
        raise TypeError("dcaptured must be a list of pairs (captured array, its gradient)")
    for place, (x, gradient) in enumerate(pairs):
        names = [name for name in CAPTURED if problem.get(name) is x]
        if not names:
            raise ValueError(
                f"dcaptured[{place}] is for an array that score_mod does not index as it is"
            )
        problem[f"d{names[0]}"] = gradient


def _reads(words: Words, opcode: int) -> bool:
    """Whether an argument is the operand of anything. A mask function begins with its four."""
    place, start = opcode - Opcode.BATCH, 0
    while start < len(words):
        end = start + 3 + words[start + 2]
        if place in words[start + 3 : end]:
            return True
        start = end
    return False


def _kept(indices: Any) -> object:
    """Only a tensor counts its changes, so the values of anything else are copied."""
    if type(indices).__module__ == "numpy":
        return indices.tolist()
    return list(indices) if isinstance(indices, (list, tuple, range)) else indices


def geometry_of(problem: Problem) -> dict[str, Any]:
    """All that a mask function's summary depends on, beside the function and q's shape."""
    places = {name: _kept(problem.get(name)) for name in _PLACES}
    if places["k_offsets"] is None:
        places["k_offsets"] = places["q_offsets"]
    keys = (0, 0, 0, *shape(problem["k"]))[-3]
    return {"the number of keys": keys, "query_position": problem.get("query_position"), **places}


def new_summary(function: object, problem: Problem) -> MaskModSummary:
    sizes: list[int | None] = list(shape(problem["q"])[:-1])
    geometry = geometry_of(problem)
    data = layer_of(problem["q"]).summarize_mask_mod(problem)
    if sizes[-1] == 1 and not _reads(problem["mask_mod"], Opcode.HEAD):
        sizes[-1] = None
    is_plain_batch = all(name not in problem for name in _PLACES)
    if is_plain_batch and sizes[0] == 1 and not _reads(problem["mask_mod"], Opcode.BATCH):
        sizes[0] = None
    fields = {name: problem[name] for name in ("mask_mod", *MASK_CAPTURED) if name in problem}
    return MaskModSummary(function, fields, tuple(sizes), geometry, data)


def serves_shape(summary: MaskModSummary, q_shape: tuple[int, ...]) -> bool:
    sizes = zip(summary.shape, q_shape, strict=False)
    return len(summary.shape) == len(q_shape) - 1 and all(x is None or x == y for x, y in sizes)


def _is_same(name: str, given: object, kept: object) -> bool:
    """The contents of tensors may be on a GPU, so those must be one object."""
    are_lists = isinstance(given, list) and isinstance(kept, list)
    return given == kept if are_lists or name not in _PLACES else given is kept


def take_summary(problem: Problem) -> None:
    """Once all other options are open. Over a cache the lengths change at every step, so there each
    call makes its own."""
    summary: MaskModSummary = problem.pop("_summary")
    if summary.data is None or "k_cache" in problem:
        return
    if not serves_shape(summary, shape(problem["q"])):
        sizes = spell(["any" if x is None else x for x in summary.shape] + ["dim"])
        raise ValueError(
            f"q has shape {spell(shape(problem['q']))}; mask_mod was summarised for {sizes}"
        )
    for name, given in geometry_of(problem).items():
        if not _is_same(name, given, summary.geometry[name]):
            raise ValueError(
                f"{name} is not what mask_mod was summarised for; it must be equal, and as a "
                "tensor the very same object"
            )
    problem["mask_mod_summary"] = summary.data
