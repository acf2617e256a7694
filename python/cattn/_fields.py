"""The record of a problem. The table of its fields is in python/extension/fields.c."""

from typing import Any

from cattn import _native

Problem = dict[str, Any]
"""From the names of fields to their values, without those that are off. Every call is one of these
from its public function down to the extension, and on its way through an operator."""

# The layers turn k_length, which is one number for all sequences, into k_lengths.
KINDS = _native.fields() | {"k_length": "bound"}
# These are only ever results, which the extension allocates.
KINDS |= dict.fromkeys(("tlse", "row_max", "key_totals"), "per_query")
KINDS |= {"tout": "tokens", "weights": "weights"}

CAPTURED, MASK_CAPTURED = (
    tuple(name for name in KINDS if name.startswith(start)) for start in ("captured", "mask_capt")
)
"""The tensors of score_mod, and those of mask_mod. The gradient of x is the field dx, in fp32."""

KINDS |= {f"with_d{name}": "flag" for name in CAPTURED}  # only the operators know these


def _of_kinds(kinds: str) -> frozenset[str]:
    return frozenset(name for name, kind in KINDS.items() if kind in kinds.split())


SCALARS = _of_kinds("flag number rate bound size integer word block dtype format queries function")
ARRAYS = frozenset(KINDS) - SCALARS
VECTORS = _of_kinds("offsets per_sequence")
INDICES = VECTORS | _of_kinds("table rows per_token")
SCALES = _of_kinds("scale")

LEARNED = tuple(x for x in KINDS if f"d{x}" in KINDS and x not in ("out", "lse", *CAPTURED))
"""The other inputs that have gradients. That of x is the field dx."""

GRADIENTS = tuple(f"d{name}" for name in LEARNED)
TANGENTS = tuple(f"t{name}" for name in LEARNED)
ADDENDS = _of_kinds("bias slopes per_head") - frozenset(GRADIENTS)
"""The arrays of numbers that go into the scores. They may have any float dtype."""

LEARNED_ADDENDS = tuple(name for name in LEARNED if name in ADDENDS)

SAVED_RESULTS = ("out", "lse", "out_remainder", "lse_remainder")
"""What the backward pass needs of the forward's, for the true gradients."""

FOR_TRAINING = {"return_lse": True, "return_remainders": True}
"""The fields that ask for those."""

STATISTICS = ("return_row_max", "return_key_totals", "return_weights")
"""The fields that ask for statistics."""

FOR_FURTHER_RESULTS = frozenset((*STATISTICS, "return_tangents"))

APPEND_NAMES = {"q_offsets": "offsets", "q_lengths": "lengths", "q_starts": "starts"}
"""An append has no queries, and so its own names for these."""


def results_of(problem: Problem) -> list[str]:
    """The names of a forward pass's results, in the order in which it gives them."""
    names = ["out", "lse"] if problem.get("return_lse") else ["out"]
    tangents = [f"t{name}" for name in names] if problem.get("return_tangents") else []
    names += ["out_remainder", "lse_remainder"] if problem.get("return_remainders") else []
    names += tangents
    names += [name for name in ("row_max", "key_totals") if problem.get(f"return_{name}")]
    return [*names, "weights"] if "return_weights" in problem else names


def written(problem: Problem) -> list[str]:
    """The fields whose arrays the call overwrites."""
    names: tuple[str, ...] = GRADIENTS if "dout" in problem else ("out",)
    if "score_mod" in problem:
        names += tuple([f"d{name}" for name in CAPTURED])
    if "k_cache" in problem and "k" in problem:
        names += ("k_cache", "found_k_scale", "found_v_scale", "rotated_q")
        names += ("v_cache",) if "v" in problem else ()  # or they are some of the keys' columns
    return [name for name in names if name in problem]


def has_function(problem: Problem) -> bool:
    return "score_mod" in problem or "mask_mod" in problem


def leader_of(problem: Problem) -> str:
    """The field that decides the array library and the device."""
    return "q" if "q" in problem else "k"


def count_sequences(problem: Problem) -> int:
    """The extension refuses what makes no sense here."""
    if "q_offsets" in problem:
        offsets = problem["q_offsets"]
        entries = (len(offsets),) if isinstance(offsets, (list, tuple, range)) else shape(offsets)
        return max(entries[0] - 1, 0) if entries else 0
    tokens = shape(problem[leader_of(problem)])
    return tokens[0] if len(tokens) == 4 else 1


def shape(x: object) -> tuple[int, ...]:
    """Of what may be no array at all."""
    return getattr(x, "shape", ())
