"""Who can enter a race, and which problems each takes.

The modules beside this one prepare the calls. Only the process that measures imports them, so that
reading this table needs neither PyTorch nor cattn.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..problem import Problem

RANKS = 8  # of the ring
MOST_PADDED_BYTES = 2**33
MOST_MASK_ELEMENTS = 2**30
MOST_MASKED_SCORES = 2**33  # PyTorch computes the hidden ones too


@dataclass(frozen=True)
class Contender:
    label: str
    # "module:function", which takes the contender's name, a problem and a device, and gives a Call.
    prepare: str = "ours:prepare"
    # The features that a peer takes, so that it never races with one left out. None is cattn.
    takes: str | None = None
    # Why it cannot take a problem that has only those features, if it cannot.
    objection: Callable[[Problem], str] = lambda _: ""
    # The related problem that it runs, as something to compare with.
    instead: Callable[[Problem], Problem] = lambda problem: problem
    is_yardstick: bool = False  # it measures the machine, and computes no attention
    compiles: bool = False  # it takes seconds for each kernel, and keeps them on disk

    @property
    def is_ours(self) -> bool:
        return self.takes is None and not self.is_yardstick

    @property
    def is_peer(self) -> bool:
        return self.takes is not None

    def refusal(self, problem: Problem) -> str:
        """Why it does not take a problem, or nothing if it does."""
        if self.takes is None:
            return ""
        unknown = [name for name in problem.features if name not in self.takes.split()]
        return f"it is not set up for {unknown[0]}" if unknown else self.objection(problem)


def needs_dense_mask(problem: Problem) -> bool:
    """Whether PyTorch's `is_causal` is too little to say which keys are visible."""
    if problem.mask or problem.window or problem.chunk or problem.tree:
        return True
    if problem.causal and problem.queries > 1:  # the flag starts at the top left
        return any(queries != keys for queries, keys in problem.lengths)
    return bool(problem.k_lengths)


def _too_large_padded(problem: Problem) -> str:
    padded = replace(problem, q_lengths=(), k_lengths=(), window=0, chunk=0)
    is_ragged = problem.q_lengths or problem.k_lengths
    return "the padded batch is too large" if is_ragged and padded.bytes > MOST_PADDED_BYTES else ""


def _too_large_dense(problem: Problem) -> str:
    heads = problem.heads if problem.alibi or problem.bias else int(needs_dense_mask(problem))
    batch = problem.batch if problem.q_lengths or problem.k_lengths else 1
    square = problem.queries * problem.keys if heads else 0
    scores = problem.batch * problem.heads * square
    if batch * heads * square > MOST_MASK_ELEMENTS or scores > MOST_MASKED_SCORES:
        return "the dense mask is too large"
    return _too_large_padded(problem)


def _beyond_efficient(problem: Problem) -> str:
    if problem.backward and problem.dropout:
        return "its backward with dropout faults in a CUDA graph that lacks its forward"
    return _too_large_dense(problem)


def _not_16_bits(problem: Problem) -> str:
    return "it has no fp32" if problem.dtype == "fp32" else ""


def _beyond_fa4(problem: Problem) -> str:
    is_ragged = problem.q_lengths or problem.k_lengths
    return (
        "it is not set up for ragged chunks"
        if problem.chunk and is_ragged
        else _not_16_bits(problem)
    )


def _not_even(problem: Problem) -> str:
    is_even = problem.heads == problem.kv_heads and not (problem.q_lengths or problem.k_lengths)
    return "" if is_even else "it is not set up for grouped heads or unequal lengths"


def _not_square(problem: Problem) -> str:
    is_square = problem.queries == problem.keys and not problem.cold
    return _not_even(problem) if is_square else "it is set up only for self-attention"


def _changed(**changes: Any) -> Callable[[Problem], Problem]:
    return partial(replace, **changes)


def _dense(problem: Problem) -> Problem:
    """Only a cache takes a tree, which hides next to nothing."""
    interface: Any = "packed" if problem.q_lengths else "attention"
    return replace(problem, interface=interface, page_size=0, tree=0)


def _aligned(problem: Problem) -> Problem:
    queries, keys = (length // 8 * 8 for length in (problem.queries, problem.keys))
    return replace(problem, queries=queries, keys=keys, wide_bias=False)


def _share_of_heads(problem: Problem) -> Problem:
    """As near to one rank's work as whole groups come. A long call meets a GPU's power limit."""
    kv_heads = math.ceil(problem.kv_heads / RANKS)
    return replace(problem, kv_heads=kv_heads, heads=kv_heads * problem.heads // problem.kv_heads)


_MASKS = "backward value_dim window chunk mask documents prefix scattered blocks image dilation"
_SDPA = f"{_MASKS} tree bias alibi dropout work layers"
_FLASH = "value_dim page_size window softcap sinks"

CONTENDERS = {
    "cattn": Contender("cattn"),
    "unprepared": Contender("cattn, summary not prepared"),
    "quantizing": Contender("cattn, with quantising"),
    "plain": Contender("cattn's plain path", instead=Problem.plain),
    "ordinary": Contender(
        "cattn's ordinary mode", instead=_changed(deterministic=False, invariant=False)
    ),
    "frozen": Contender(
        "cattn without the table's gradient", instead=_changed(learned_table=False)
    ),
    "dense": Contender("cattn without a cache", instead=_dense),
    "contiguous": Contender("cattn without pages", instead=_changed(page_size=0)),
    "16-bit": Contender(
        "cattn on a 16-bit cache", instead=_changed(kv_dtype="", token_scales=False)
    ),
    "aligned": Contender("cattn with an aligned 16-bit bias", instead=_aligned),
    "direct": Contender("cattn's plain call", instead=_changed(work="")),
    "from-torch": Contender("cattn from PyTorch"),
    "one-token": Contender("cattn on one token", instead=_changed(queries=1, tree=0)),
    # A head takes as long among few as among many.
    "one-thread": Contender(
        "cattn on one thread", "ours:prepare_on_one_thread", instead=_changed(heads=2, kv_heads=2)
    ),
    "fewer-heads": Contender("cattn on a rank's share of the heads", instead=_share_of_heads),
    **{f"rank-{rank}": Contender(f"rank {rank}", "ring:prepare") for rank in range(RANKS)},
    "fa4": Contender(
        "FlashAttention-4",
        "flash:prepare_fa4",
        f"{_FLASH} {_MASKS} alibi score deterministic",
        _beyond_fa4,
        compiles=True,
    ),
    "fa3": Contender("FlashAttention-3", "flash:prepare_fa3", f"{_FLASH} latent", _not_16_bits),
    "cudnn": Contender("cuDNN", "pytorch:prepare_sdpa", _SDPA, _too_large_dense),
    "fa2": Contender("FlashAttention-2", "pytorch:prepare_sdpa", _SDPA, _too_large_dense),
    "efficient": Contender("memory-efficient", "pytorch:prepare_sdpa", _SDPA, _beyond_efficient),
    "pytorch": Contender("PyTorch", "pytorch:prepare_sdpa", _SDPA, _too_large_dense),
    "standard": Contender(
        "standard attention", "pytorch:prepare_standard", f"{_MASKS} work", _not_even
    ),
    "flex": Contender(
        "FlexAttention",
        "pytorch:prepare_flex",
        f"{_MASKS} softcap alibi score",
        _too_large_padded,
        compiles=True,
    ),
    "jax.nn": Contender("jax.nn.dot_product_attention", "in_jax:prepare", "backward work"),
    "openvino": Contender("OpenVINO", "openvino:prepare", "", _not_square),
    "peak": Contender("peak", "yardsticks:prepare_peak", is_yardstick=True),
    "one-thread-peak": Contender("one thread's peak", "yardsticks:prepare_peak", is_yardstick=True),
    "memory": Contender("the memory's bandwidth", "yardsticks:prepare_memory", is_yardstick=True),
}

# Who prepares the call, whatever the contender, where the work is more than attention.
WORKS = {
    "jvp": "transforms:prepare_jvp",
    "vmap": "transforms:prepare_vmap",
    "row max": "transforms:prepare_row_max",
    "jax": "in_jax:prepare",
    "gpt": "gpt:prepare",
    "training": "models:prepare",
    "prefill": "models:prepare",
    "decode": "models:prepare",
    "summary": "ours:prepare_summary",
    "new function": "startup:prepare_function",
    "known function": "startup:prepare_function",
    "import": "startup:prepare",
    "first call": "startup:prepare",
}
