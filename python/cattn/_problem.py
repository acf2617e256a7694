"""From the arguments of a public call to the record of its problem."""

import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeGuard

from cattn._ambiguity import refuse_two_readings
from cattn._errors import type_name
from cattn._fields import APPEND_NAMES, Problem
from cattn._fp8 import open_quantized
from cattn._functions.fields import open_dcaptured, open_function, take_summary
from cattn._quant_blocks import open_quant_blocks
from cattn._records import BlockMask, Rotary, Summary

if TYPE_CHECKING:
    from torch.nn.attention.bias import CausalBias

_MAY_BE_AMBIGUOUS = (
    "mask", "bias", "block_mask", "tree_mask", "q_lengths", "k_lengths", "q_starts", "k_starts",
)  # fmt: skip
_NEED_A_LOOK = frozenset((*_MAY_BE_AMBIGUOUS, "positions", "_literal", "mask_mod", "dcaptured"))


class Call:
    """A public function, with the TypedDict of its options."""

    def __init__(self, name: str, options: type) -> None:
        self.name, self.options = name, frozenset(options.__annotations__)
        self.fields = self.options - _NEED_A_LOOK - frozenset(_OPENERS)  # just as they stand

    def state(self, problem: Problem, options: Mapping[str, object], is_quantized: bool) -> None:
        """Adds the options to a record of the other arguments, of which some may be quantised.
        A small call is mostly host time, so the usual options take only the loop."""
        needs_a_look = is_quantized
        for name in options:
            value = options[name]
            if name in self.fields and value is not None:
                problem[name] = value
            elif name not in self.options:
                raise TypeError(f"{self.name}() got an unexpected keyword argument {name!r}")
            elif value is not None:
                _OPENERS.get(name, _take)(problem, name, value)
                needs_a_look = needs_a_look or name in _NEED_A_LOOK
        if needs_a_look:
            if "positions" in problem and "cos" not in problem:
                raise TypeError("positions is given; it needs rotary")
            if "_summary" in problem:
                take_summary(problem)
            if "dcaptured" in problem:
                open_dcaptured(problem)
            if not problem.pop("_literal", False) and "q" in problem:
                refuse_two_readings(problem)
            if is_quantized:
                open_quantized(problem)
                open_quant_blocks(problem)


def _take(problem: Problem, name: str, value: object) -> None:
    problem[name] = value


def _is_pair(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, (tuple, list)) and len(value) == 2


def _integer(name: str, value: object, wanted: str) -> int:
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    if isinstance(value, bool) or hasattr(value, "__dlpack__") or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; it must be {wanted}")
    return operator.index(value)


def _open_window(problem: Problem, _name: str, window: object) -> None:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; it must be (left, right) or None")
    left, right = window
    if left is not None:
        problem["window_left"] = left
    if right is not None:
        problem["window_right"] = right


def is_causal_bias(x: object) -> TypeGuard["CausalBias"]:
    """PyTorch's CausalBias is a tensor in name only: its shape and its memory mean nothing."""
    return type(x).__name__ == "CausalBias"  # its module is slow to import


def refuse_causal_bias(name: str, x: object) -> None:
    if is_causal_bias(x):
        raise TypeError(
            f"{name} is a CausalBias, which holds no values; use causal=True, with "
            "query_position=0 for the upper left, or cattn.scaled_dot_product_attention"
        )


def _open_summary(problem: Problem, name: str, x: object) -> None:
    refuse_causal_bias(name, x)
    if not isinstance(x, Summary):
        problem[name] = x
    elif x.data is None:
        problem[name] = x.tensor
    else:
        problem[name], problem[f"{name}_summary"] = x.snapshot, x.data


def _open_block_mask(problem: Problem, _name: str, x: object) -> None:
    if not isinstance(x, BlockMask):
        raise TypeError(f"block_mask is a {type_name(x)}; it must be a cattn.BlockMask")
    if x.blocks is None:
        raise TypeError("block_mask.blocks is None; it must be an array")
    queries, keys = [
        _integer("block_mask.size", each, "an integer or (queries, keys)")
        for each in (x.size if _is_pair(x.size) else (x.size, x.size))
    ]
    if not (1 <= queries <= 10**9 and 1 <= keys <= 10**9):
        raise ValueError(f"block_mask.size is {(queries, keys)}; each must be from 1 to {10**9}")
    problem.update({"block_mask": x.blocks, "block_queries": queries, "block_keys": keys})


def _take_if_on(problem: Problem, name: str, value: object) -> None:
    if value:
        problem[name] = value


def _open_queries(problem: Problem, name: str, queries: object) -> None:
    if queries is False:
        del problem[name]
        return
    if not isinstance(queries, (list, tuple, range)):
        raise TypeError(f"{name} must be a list of queries' indices, not {type_name(queries)}")
    problem[name] = tuple([_integer(f"an entry of {name}", x, "an integer") for x in queries])


def _signed_word(value: object) -> int:
    """The same 64 bits as a signed integer, which is all that PyTorch's operators take."""
    word = _integer("seed", value, "an integer, (seed, offset), an int64 array [2] or None")
    if not -(2**63) <= word < 2**64:
        raise ValueError(f"seed is {word}; it must fit in 64 bits")
    return word if word < 2**63 else word - 2**64


def _open_seed(problem: Problem, _name: str, seed: object) -> None:
    if _is_pair(seed):
        problem["seed"], problem["seed_offset"] = _signed_word(seed[0]), _signed_word(seed[1])
    elif not isinstance(seed, int) and (hasattr(seed, "__dlpack__") or hasattr(seed, "aval")):
        problem["seed_array"] = seed
    else:
        problem["seed"] = _signed_word(seed)


def lacks_seed(problem: Problem) -> bool:
    """For a problem with dropout."""
    return "seed" not in problem and "seed_array" not in problem


def _open_rotary(problem: Problem, _name: str, rotary: object) -> None:
    if not isinstance(rotary, Rotary):
        raise TypeError(f"rotary is a {type_name(rotary)}; it must be a cattn.Rotary")
    if rotary.cos is None or rotary.sin is None:
        raise TypeError("rotary.cos or rotary.sin is None; both must be arrays")
    problem["cos"], problem["sin"] = rotary.cos, rotary.sin
    problem["interleaved"], problem["column"] = rotary.interleaved, rotary.column or 0


def _open_append_name(problem: Problem, name: str, value: object) -> None:
    problem[f"q_{name}"] = value


# For the options that stand for other fields.
_OPENERS = {
    "window": _open_window,
    "mask": _open_summary,
    "bias": _open_summary,
    "block_mask": _open_block_mask,
    "score_mod": open_function,
    "mask_mod": open_function,
    **dict.fromkeys(("dropout", "return_row_max", "return_key_totals"), _take_if_on),
    "return_weights": _open_queries,
    "seed": _open_seed,
    "rotary": _open_rotary,
    **dict.fromkeys(APPEND_NAMES.values(), _open_append_name),
}
