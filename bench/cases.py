"""An attention problem: its shape, which keys each query sees, and the work that it counts for."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal

DTYPE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    causal: bool = False
    dtype: str = "bf16"
    window: int | None = None  # the keys that a causal query sees, its own included
    documents: tuple[int, ...] = ()  # lengths of the sequences packed into a batch of 1
    backward: bool = False  # only the backward pass is timed
    deterministic: bool = False
    layers: int = 0  # if not 0, a training step of a GPT with this attention in each layer

    # How cattn is told which keys are visible: by its own rules, or only by a [queries, keys] mask.
    dense: Literal["", "bool", "additive"] = ""
    scattered: bool = False  # in a full and dense case: each query sees a random half of the keys
    bias: bool = False  # a learned one, [1, heads, queries, keys]
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    dropout: float = 0.0
    fp8: Literal["", "head", "token"] = ""  # the inputs are quantised, with a scale for each

    @property
    def plain(self) -> "Case":
        """The nearest case that takes cattn's plain path."""
        unmasked = replace(self, dense="", scattered=False, fp8="")
        return replace(unmasked, bias=False, softcap=0.0, alibi=False, sinks=False, dropout=0.0)

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *accumulate(self.documents)]

    @property
    def needs_mask(self) -> bool:
        """Whether a peer's `is_causal` flag is too little to say which keys are visible."""
        continues = self.causal and self.queries != self.keys
        return bool(self.documents or self.window or self.scattered or continues)

    def visible_keys(self, query: int) -> range:
        """In a scattered case, the query sees half of these."""
        first, end = 0, self.keys
        if self.documents:
            document = bisect_right(self.offsets, query) - 1
            first, end = self.offsets[document : document + 2]
        if self.causal:
            end = query + self.keys - self.queries + 1
        if self.window:
            first = max(first, end - self.window)
        return range(first, end)

    @cached_property
    def pairs(self) -> float:
        """Visible query-key pairs of one head. By convention a causal square counts half."""
        if self.scattered:
            return self.queries * (self.keys // 2)
        if not self.window and self.queries == self.keys:
            squares = sum(length**2 for length in self.documents or (self.keys,))
            return squares / 2 if self.causal else squares
        return sum(len(self.visible_keys(query)) for query in range(self.queries))

    @property
    def flop(self) -> float:
        """A multiply and an add for each pair and dimension, in each product of attention."""
        # The forward has two products, the backward five, and a training step has both.
        products = 7 * self.layers or (5 if self.backward else 2)
        return 2 * products * self.dim * self.pairs * self.heads * self.batch

    @property
    def tensor_bytes(self) -> int:
        """The size of Q, K, V and the output together."""
        rows = 2 * self.queries * self.heads + 2 * self.keys * self.kv_heads
        return self.batch * rows * self.dim * DTYPE_BYTES[self.dtype]

    def describe(self) -> str:
        length = f"{self.queries}" + (f" on {self.keys}" if self.queries != self.keys else "")
        heads = f"{self.heads}" + (f" on {self.kv_heads}" if self.heads != self.kv_heads else "")
        return f"{self.batch} x {length}, {heads} heads, d{self.dim}, {mask_name(self.causal)}"


def mask_name(causal: bool) -> str:
    return "causal" if causal else "full"


def square(
    batch: int, length: int, heads: int, dim: int, causal: bool, dtype: str | None = None
) -> Case:
    """Plain self-attention, named after its shape. The name has the dtype if one is given."""
    name = f"d{dim}/{mask_name(causal)}/{length}"
    name = f"{dtype}/{name}" if dtype else name
    return Case(name, batch, length, length, heads, heads, dim, causal, dtype or "bf16")
