"""The options of the attention operators, as the flat list that the dispatcher takes."""

from typing import Any, NamedTuple

from torch import Tensor

from cattn._library import ARRAYS, SEQUENCE_NAMES, Modifiers, Rules, Sequences
from cattn._torch_schemas import flatten_rules, flatten_sequences, real


class Options(NamedTuple):
    """The passes end with these and then `Modifiers`, less any trailing defaults."""

    q_offsets: Tensor | None = None
    k_offsets: Tensor | None = None
    q_lengths: Tensor | None = None
    k_lengths: Tensor | None = None
    q_starts: Tensor | None = None
    k_starts: Tensor | None = None
    causal: bool = False
    scale: float | None = None
    window_left: int | None = None
    window_right: int | None = None
    chunk: int | None = None
    query_position: int | None = None
    invariant: bool = False
    deterministic: bool = False


NO_SEQUENCES = (None,) * len(SEQUENCE_NAMES)
NO_MODIFIERS = Modifiers()
MODIFIERS_AT = len(Options._fields)
OPTIONS = (
    "Tensor? q_offsets=None, Tensor? k_offsets=None, Tensor? q_lengths=None, "
    "Tensor? k_lengths=None, Tensor? q_starts=None, Tensor? k_starts=None, bool causal=False, "
    "float? scale=None, SymInt? window_left=None, SymInt? window_right=None, SymInt? chunk=None, "
    "SymInt? query_position=None, bool invariant=False, bool deterministic=False, "
    "Tensor? bias=None, Tensor? sinks=None, Tensor? alibi=None, Tensor? bias_summary=None, "
    "Tensor? mask=None, Tensor? mask_summary=None, Tensor? block_mask=None, "
    "Tensor? seed_array=None, SymInt block_queries=0, SymInt block_keys=0, float? softcap=None, "
    "float dropout=0.0, SymInt seed=0, SymInt seed_offset=0"
)


def flatten(
    sequences: Sequences | None, rules: Rules, modifiers: Modifiers | None, deterministic: bool
) -> tuple[Any, ...]:
    arrays = flatten_sequences(sequences or NO_SEQUENCES)
    options = (*arrays, *flatten_rules(rules), bool(deterministic))
    if (m := modifiers) is None:
        return options
    reals = real("softcap", m.softcap), real("dropout", m.dropout)
    return (*options, *m[:ARRAYS], m.block_queries, m.block_keys, *reals, m.seed, m.seed_offset)


def unflatten(*flat: Any) -> tuple[Sequences, Rules, Modifiers | None, bool]:
    o, modifiers = Options(*flat[:MODIFIERS_AT]), flat[MODIFIERS_AT:]
    if o.q_offsets is None and o.k_offsets is not None:
        raise TypeError("k_offsets is given; it needs q_offsets")
    k_offsets = o.q_offsets if o.k_offsets is None else o.k_offsets
    sequences = (o.q_offsets, k_offsets, o.q_lengths, o.k_lengths, o.q_starts, o.k_starts)
    window = (o.window_left, o.window_right)
    rules = (o.causal, o.scale, window, o.chunk, o.query_position, o.invariant)
    return sequences, rules, Modifiers(*modifiers) if modifiers else None, o.deterministic
