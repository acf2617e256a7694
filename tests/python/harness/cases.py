"""A problem described by a few numbers, so that a failure message is enough to run it again."""

import dataclasses
import functools
import itertools
import math
import random

import torch

import cattn
from harness import SWEEP
from harness.modifiers import TENSORS, Pattern, brief, realize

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
    mask: Pattern | torch.Tensor | None = None
    bias: Pattern | torch.Tensor | None = None
    block_mask: Pattern | torch.Tensor | None = None
    block: tuple = (64, 64)
    softcap: float | None = None
    alibi: Pattern | torch.Tensor | None = None
    sinks: Pattern | torch.Tensor | None = None
    dropout: float = 0.0
    dropout_seed: tuple = (2**40 + 7, 3)  # the seed and the offset
    kv_dtype: torch.dtype | None = None
    index_dtype: torch.dtype = torch.int32
    out_dtype: torch.dtype | None = None
    deterministic: bool = False
    with_dlse: bool = False
    with_dbias: bool = True  # and dsinks, of whichever is given
    dout_offset: float = 0.0
    values: str = "normal"
    seed: int = 0
    on_reference: bool = False  # the C calls go to that back end

    __repr__ = brief

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def packed(self):
        return self.q_offsets is not None

    @property
    def out_shape(self):
        batch = 1 if self.packed else self.batch
        return (batch, self.queries, self.heads, self.value_dim or self.dim)

    @property
    def scores_shape(self):
        if not self.packed:
            return (self.batch, self.heads, self.queries, self.keys)
        longest = [
            max([1, *(end - start for start, end in itertools.pairwise(offsets))])
            for offsets in (self.q_offsets, self.k_offsets)
        ]
        return (len(self.q_offsets) - 1, self.heads, *longest)

    @functools.cached_property
    def modifiers(self):
        """Those that are tensors, by name, each with the four axes of the scores."""
        given = [name for name in TENSORS if getattr(self, name) is not None]
        return {name: realize(name, getattr(self, name), self) for name in given}

    def is_summarized(self, name):
        return getattr(getattr(self, name), "summarized", False)

    def differentiated(self):
        """The bias and the sinks, by the names of the gradients that are wanted."""
        names = [name for name in ("bias", "sinks") if name in self.modifiers and self.with_dbias]
        return {f"d{name}": self.modifiers[name] for name in names}

    def inputs(self):
        """q, k and v with four axes, a packed batch too."""
        batch, _, _, value_dim = self.out_shape
        shapes = [
            (batch, self.queries, self.heads, self.dim),
            (batch, self.keys, self.kv_heads, self.dim),
            (batch, self.keys, self.kv_heads, value_dim),
        ]
        normal = self.normal(shapes, self.seed)
        q, k, v = (x.to(self.device) for x in harden(self.values, *normal))
        return [q.to(self.dtype), *(x.to(self.kv_dtype or self.dtype) for x in (k, v))]

    def normal(self, shapes, seed):
        # Small cases get the same numbers on every device.
        source = self.device if sum(map(math.prod, shapes)) > 2**20 else "cpu"
        generator = torch.Generator(source).manual_seed(seed)
        return [torch.randn(shape, generator=generator, device=source) for shape in shapes]

    def upstream(self):
        """dout, and dlse or None."""
        batch, queries, heads, _ = self.out_shape
        dout, dlse = self.normal([self.out_shape, (batch, heads, queries)], self.seed + 1000)
        dout = (dout + self.dout_offset).to(self.device).to(self.dtype)
        return dout, (4 * dlse).to(self.device) if self.with_dlse else None

    def tensors(self, inputs=None):
        """All that the backward pass reads: q, k, v, cattn's out and lse, dout and dlse."""
        inputs = inputs or self.inputs()
        return [*inputs, *self.run(*inputs), *self.upstream()]

    def sequences(self):
        """The offsets and lengths that are given, by name, on the device."""
        return {
            name: torch.tensor(values, dtype=self.index_dtype, device=self.device)
            for name in SEQUENCES
            if (values := getattr(self, name)) is not None
        }

    def modifier_options(self):
        """As Python takes them."""
        forms = {
            "block_mask": lambda x: cattn.BlockMask(x, self.block),
            "alibi": lambda x: x[0, :, 0, 0] if len(x) == 1 else x[:, :, 0, 0],
            "sinks": lambda x: x[0, :, 0, 0],
        }
        options = {
            name: cattn.summarize(x)
            if self.is_summarized(name)
            else forms.get(name, lambda x: x)(x)
            for name, x in self.modifiers.items()
        }
        if self.softcap is not None:
            options["softcap"] = self.softcap
        if self.dropout:
            options |= {"dropout": self.dropout, "seed": self.dropout_seed}
        return options

    def options(self, **changes):
        rules = {name: getattr(self, name) for name in RULES} | self.modifier_options()
        rules["_literal"] = True  # a case states what the library is given
        return rules | {"deterministic": self.deterministic} | (changes or self.sequences())

    def run(self, q, k, v, **sequences):
        """cattn's out and LSE, with the batch axis of 1 that packed inputs have here."""
        options = self.options(**sequences) | {"out_dtype": self.out_dtype}
        if not self.packed:
            return cattn.attention(q, k, v, return_lse=True, **options)
        out, lse = cattn.packed_attention(q[0], k[0], v[0], return_lse=True, **options)
        return out[None], lse[None]

    def backward(self, *tensors, into=(None, None, None), **sequences):
        """cattn's dq, dk and dv for what `tensors` gives, then those of `differentiated`."""
        q, k, v, out, lse, dout, dlse, dq, dk, dv = (
            x[0] if self.packed and x is not None else x for x in (*tensors, *into)
        )
        more = {name: x.new_full(x.shape, torch.nan) for name, x in self.differentiated().items()}
        if "dsinks" in more:
            more["dsinks"] = more["dsinks"].flatten()
        options = self.options(**sequences) | more
        gradients = cattn.attention_backward(
            dout, q, k, v, out, lse, dlse=dlse, dq=dq, dk=dk, dv=dv, **options
        )
        return [*(x[None] if self.packed else x for x in gradients), *more.values()]

    def plan(self, q, k, v, backward=False):
        inputs = (q[0], k[0], v[0]) if self.packed else (q, k, v)
        options = self.options() | {"out_dtype": self.out_dtype, "backward": backward}
        if backward and "dbias" in self.differentiated():
            options["with_dbias"] = True
        return cattn.plan(*inputs, return_lse=True, **options)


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
        added |= {"low": -150 + 0 * along, "high": 8000 + 0 * along}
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

CORNERS = {
    "more queries than keys": {"causal": True, "queries": 600, "keys": 70},
    "one key for many queries": {"causal": True, "keys": 1},
    "one query and one key": {"queries": 1, "keys": 1},
    "before all keys": {"causal": True, "query_position": -(10**9)},
    "after all keys": {"window": (5, 5), "query_position": 10**9},
    "leaving the keys": {"window": (20, 0), "query_position": 300},
    "only itself": {"window": (0, 0)},
    "chunks of one": {"chunk": 1},
    "first tiles hidden": {"window": (3, None), "queries": 700, "keys": 1200},
    "last tiles hidden": {"causal": True, "query_position": 0, "keys": 1200},
    "chunks across tiles": {"chunk": 100, "queries": 700, "keys": 650},
    "boundless bounds": {"window": (2**31, 2**62), "chunk": 2**32 + 1},
    "no batch": {"batch": 0},
    "no queries": {"queries": 0},
    "no keys": {"keys": 0},
    "no used keys": {"k_lengths": [0, 0]},
    "no used queries": {"q_lengths": [0, 0]},
    "no sequences": packing([], tail=40),
    "only empty sequences": packing([0, 0, 0], tail=300),
    "no packed queries": packing([0, 0], [5, 200]),
    "no packed keys": packing([5, 200], [0, 0]),
    "empty sequences anywhere": packing([0, 0, 130, 0, 1, 70, 0], [0, 4, 130, 0, 0, 300, 9]),
    "a long tail": packing([3, 70], tail=1000),
}


FIVE_SEQUENCES = {
    "padded": {"batch": 5, "q_lengths": [150, 3, 77, 129, 1], "k_lengths": [130, 333, 1, 257, 64]},
    "packed": packing([1, 130, 200, 67, 5], [140, 9, 200, 300, 1], lead=3, tail=21),
    "packed with lengths": packing([40] * 5, [200] * 5)
    | {"k_lengths": [1, 199, 0, 128, 65], "dim": 36},
}

SOUND = packing([100] * 6) | {"q_lengths": [90] * 6, "k_lengths": [90] * 6}
GARBAGE = {
    "past the end": [0, 100, 601, 700, 10**6, 2**31 - 1, 2**31 - 1],
    "negative": [-(2**31), -5, 0, 100, -1, 300, 400],
    "overlapping": [0, 600, 0, 600, 0, 600, 0],
    "falling": [600, 500, 400, 300, 200, 100, 0],
    "extremes": [2**31 - 1, -(2**31)] * 3 + [2**31 - 1],
    "random": [random.Random(i).randrange(-300, 900) for i in range(7)],
}


def garbage_case(device, name, garbage):
    fields = SOUND if "lengths" in name else packing([100] * 6)
    values = GARBAGE[garbage][: len(SOUND[name])]
    return Case(device, torch.bfloat16, causal=True, **fields).but(**{name: values})


MANY = {
    "batch": {"batch": 66000, "heads": 1, "kv_heads": 1},
    "heads": {"batch": 1, "heads": 66000, "kv_heads": 66000},
    "group": {"batch": 1, "heads": 66000, "kv_heads": 1},
    "sequences": {"heads": 1, "kv_heads": 1} | packing([2, 0, 1] * 22000, [3, 1, 2] * 22000),
}


def head_dimensions():
    """Pairs of dim and value_dim."""
    largest = 512
    dims = {*range(1, 10), *range(8, largest + 1, 8), *range(15, largest, 32), 65, 129, largest - 1}
    dims = sorted(range(1, largest + 1) if SWEEP > 1 else dims)
    return [pair for dim in dims for pair in [(dim, dim), (dim, largest + 1 - dim)]]


def whole_number_scores(case, largest):
    """Small whole q.k make ties, and keep plain attention exact enough to give a tight bound.

    Yields a case and its inputs twice: the scale reaches `largest` alone, then with large q and k.
    """
    q, k, v = case.inputs()
    q, k = ((x > 0).to(x.dtype) for x in (q, k))
    q[..., 0] = k[..., 0] = 1  # so that all scores have the same sign
    products = torch.einsum("bihd,bjgd->bijhg", q.float(), k.float())
    scale = torch.tensor(largest / products.max().item()).item()
    grown = 2.0 ** min(int(largest).bit_length() // 2 - 4, 15 if q.dtype == torch.float16 else 60)
    for size in (1, grown):
        yield case.but(scale=scale / size**2, values="whole numbers"), (q * size, k * size, v)
