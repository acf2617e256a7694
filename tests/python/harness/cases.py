"""A problem described by a few numbers, so that a failure message is enough to run it again."""

import dataclasses
import itertools
import math

import torch

import cattn

RULES = ("causal", "scale", "window", "chunk", "query_position")
SEQUENCES = ("q_offsets", "k_offsets", "q_lengths", "k_lengths")
HARD_VALUES = ("peaked", "sink", "rising", "falling", "offset")


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    device: str
    dtype: torch.dtype
    batch: int = 2  # unused if there are offsets
    queries: int = 150
    keys: int = 333
    heads: int = 4
    kv_heads: int = 2
    dim: int = 64
    value_dim: int | None = None
    causal: bool = False
    scale: float | None = None
    window: tuple | None = None
    chunk: int | None = None
    query_position: int | None = None
    q_offsets: list | None = None
    k_offsets: list | None = None
    q_lengths: list | None = None
    k_lengths: list | None = None
    out_dtype: torch.dtype | None = None
    values: str = "normal"
    seed: int = 0

    def __repr__(self):
        given = [
            f"{field.name}={value!r:.400}"
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        ]
        return f"Case({', '.join(given)})"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def packed(self):
        return self.q_offsets is not None

    @property
    def out_shape(self):
        batch = 1 if self.packed else self.batch
        return (batch, self.queries, self.heads, self.value_dim or self.dim)

    def inputs(self):
        """q, k and v with four axes, a packed batch too."""
        batch, _, _, value_dim = self.out_shape
        shapes = [
            (batch, self.queries, self.heads, self.dim),
            (batch, self.keys, self.kv_heads, self.dim),
            (batch, self.keys, self.kv_heads, value_dim),
        ]
        # Small cases get the same numbers on every device.
        source = self.device if sum(map(math.prod, shapes)) > 2**20 else "cpu"
        generator = torch.Generator(source).manual_seed(self.seed)
        normal = [torch.randn(s, generator=generator, device=source) for s in shapes]
        return [x.to(self.device).to(self.dtype) for x in harden(self.values, *normal)]

    def sequences(self):
        """The offsets and lengths that are given, by name, as int32 on the device."""
        return {
            name: torch.tensor(values, dtype=torch.int32, device=self.device)
            for name in SEQUENCES
            if (values := getattr(self, name)) is not None
        }

    def options(self, **changes):
        rules = {name: getattr(self, name) for name in RULES}
        return rules | {"out_dtype": self.out_dtype} | (changes or self.sequences())

    def run(self, q, k, v, **sequences):
        """cattn's out and LSE, with the batch axis of 1 that packed inputs have here."""
        options = self.options(**sequences)
        if not self.packed:
            return cattn.attention(q, k, v, return_lse=True, **options)
        out, lse = cattn.packed_attention(q[0], k[0], v[0], return_lse=True, **options)
        return out[None], lse[None]

    def plan(self, q, k, v):
        inputs = (q[0], k[0], v[0]) if self.packed else (q, k, v)
        return cattn.plan(*inputs, return_lse=True, **self.options())


def harden(values, q, k, v):
    """Turns normal numbers into inputs of a kind that normal numbers would never test."""
    if values == "peaked":  # scores with a deviation of 12
        q *= 12
    elif values == "offset":  # large parts that are common to all keys, and to all values
        k += 20
        v += 50
    elif values != "normal":
        # Column 0 adds a chosen amount to the score of each key, at the default scale.
        along = torch.linspace(0, 1, k.shape[1], device=k.device)
        added = {"sink": 12.0 * (along == 0), "rising": 120 * along, "falling": -120 * along}
        q[..., 0] = q.shape[-1] ** 0.5
        k[..., 0] = added[values][:, None]
    return q, k, v


def packing(q_sizes, k_sizes=None, *, lead=0, tail=0):
    """The fields of a packed Case, with unused tokens before and after its sequences."""
    q_offsets = list(itertools.accumulate(q_sizes, initial=lead))
    k_offsets = list(itertools.accumulate(q_sizes if k_sizes is None else k_sizes, initial=lead))
    return {
        "q_offsets": q_offsets,
        "k_offsets": k_offsets,
        "queries": q_offsets[-1] + tail,
        "keys": k_offsets[-1] + tail,
    }


# One of each kind of batch and of rule, for tests whose subject lies elsewhere.
KINDS = {
    "dense": {},
    "causal": {"causal": True, "queries": 333, "keys": 300},
    "window": {"window": (70, 9), "dim": 40, "value_dim": 24},
    "padded": {"batch": 4, "q_lengths": [150, 0, 77, 1], "k_lengths": [130, 333, 0, 257]},
    "packed": {"causal": True} | packing([1, 0, 200, 67, 5], [140, 9, 200, 30, 0], lead=3, tail=21),
}
