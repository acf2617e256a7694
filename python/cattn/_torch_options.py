"""The options of the attention operators, as the flat list that the dispatcher takes."""

from typing import Any, NamedTuple

from torch import Tensor

from cattn._library import ARRAYS, SEQUENCE_NAMES, Modifiers, Rules, Sequences
from cattn._torch_schemas import flatten_rules, flatten_sequences, real


class Options(NamedTuple):
    """The passes end with these, `Modifiers` and `LaterOptions`, less any trailing defaults."""

    q_offsets: Tensor | None = None
    k_offsets: Tensor | None = None
    q_lengths: Tensor | None = None
    k_lengths: Tensor | None = None
    causal: bool = False
    scale: float | None = None
    window_left: int | None = None
    window_right: int | None = None
    chunk: int | None = None
    query_position: int | None = None
    deterministic: bool = False


class LaterOptions(NamedTuple):
    q_starts: Tensor | None = None
    k_starts: Tensor | None = None
    invariant: bool = False


NO_SEQUENCES = (None,) * len(SEQUENCE_NAMES)
NO_MODIFIERS = Modifiers()
MODIFIERS_AT = len(Options._fields)
LATER_AT = MODIFIERS_AT + len(Modifiers._fields)
OPTIONS = (
    "Tensor? q_offsets=None, Tensor? k_offsets=None, Tensor? q_lengths=None, "
    "Tensor? k_lengths=None, bool causal=False, float? scale=None, SymInt? window_left=None, "
    "SymInt? window_right=None, SymInt? chunk=None, SymInt? query_position=None, "
    "bool deterministic=False, Tensor? bias=None, Tensor? sinks=None, Tensor? alibi=None, "
    "Tensor? bias_summary=None, Tensor? mask=None, Tensor? mask_summary=None, "
    "Tensor? block_mask=None, Tensor? seed_array=None, SymInt block_queries=0, "
    "SymInt block_keys=0, float? softcap=None, float dropout=0.0, SymInt seed=0, SymInt offset=0, "
    "Tensor? q_starts=None, Tensor? k_starts=None, bool invariant=False"
)


def flatten(
    sequences: Sequences | None, rules: Rules, modifiers: Modifiers | None, deterministic: bool
) -> tuple[Any, ...]:
    """To `Options`, `Modifiers` and `LaterOptions`, as far as they are needed."""
    *arrays, q_starts, k_starts = flatten_sequences(sequences or NO_SEQUENCES)
    *older_rules, invariant = flatten_rules(rules)
    options = (*arrays, *older_rules, bool(deterministic))
    has_later = invariant or q_starts is not None or k_starts is not None
    if modifiers is None and not has_later:
        return options
    m = NO_MODIFIERS if modifiers is None else modifiers
    reals = real("softcap", m.softcap), real("dropout", m.dropout)
    options = (*options, *m[:ARRAYS], m.block_queries, m.block_keys, *reals, m.seed, m.offset)
    return (*options, q_starts, k_starts, invariant) if has_later else options


def unflatten(*flat: Any) -> tuple[Sequences, Rules, Modifiers | None, bool]:
    o, later = Options(*flat[:MODIFIERS_AT]), LaterOptions(*flat[LATER_AT:])
    if o.q_offsets is None and o.k_offsets is not None:
        raise TypeError("k_offsets is given; it needs q_offsets")
    k_offsets = o.q_offsets if o.k_offsets is None else o.k_offsets
    sequences = (o.q_offsets, k_offsets, o.q_lengths, o.k_lengths, later.q_starts, later.k_starts)
    window = (o.window_left, o.window_right)
    rules = (o.causal, o.scale, window, o.chunk, o.query_position, later.invariant)
    modifiers = flat[MODIFIERS_AT:LATER_AT]
    return sequences, rules, Modifiers(*modifiers) if modifiers else None, o.deterministic
