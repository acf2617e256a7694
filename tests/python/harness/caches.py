"""A call on a KV cache, described by a few numbers, and its judgement by the accuracy rules."""

import collections
import contextlib
import dataclasses
import itertools
from unittest import mock

import torch

import cattn
from cattn.arrays import HOST
from cattn.torch.direct import LIBRARY
from harness.accuracy import bits, check_rows, expect_none, gathering, naming, on_own_cores
from harness.cases import Case, harden
from harness.layouts import LAYOUTS, poisoned, take
from harness.modifiers import Pattern, brief
from oracle import Problem
from oracle.tile import Tile

FP8 = torch.float8_e4m3fn
SCORE_OPTIONS = ("causal", "scale", "window", "chunk", "softcap", "alibi", "sinks", "tree_mask")
NO_PAGES = (-1, 2**31 - 1, -(2**31), 10**6, -77)


@dataclasses.dataclass(frozen=True, repr=False)
class Step:
    device: str
    dtype: torch.dtype
    queries: tuple  # of each sequence
    keys: tuple  # likewise, without any padding
    heads: int = 4
    kv_heads: int = 2
    dim: int = 64
    value_dim: int | None = None
    latent: bool = False  # V is a view of K
    form: str | None = None  # of q: "packed", "padded" or "left padded"; by default the simplest
    tail: int = 3  # unused tokens in a packed or padded q
    page: int | None = 16  # None: each sequence is contiguous
    in_order: bool = False  # the pages are not shuffled, and none is spare
    cache_rows: bool = False
    k_starts: tuple | None = None
    room: int | None = None  # rows for each sequence, whatever it uses
    layout: str = "dense"  # of the cache
    cache_dtype: torch.dtype | None = None
    # Of FP8: one "number", by "head", or by head and "sequence", "page" or block of so many rows.
    scales: str | int | None = None
    poison: bool = False  # what no query sees is NaN or no page, and not just wrong
    causal: bool = True
    scale: float | None = None
    window: tuple | None = None
    chunk: int | None = None
    softcap: float | None = None
    alibi: str | None = None  # by "head", or by "sequence" and head
    sinks: bool = False
    tree: int | None = None  # its size
    shared_tree: bool = False
    mask: Pattern | None = None  # whose `spare` keys lie beyond the longest sequence
    bias: Pattern | None = None
    block_mask: Pattern | None = None
    block: tuple = (64, 64)
    index_dtype: torch.dtype = torch.int32
    invariant: bool = False
    out_dtype: torch.dtype | None = None
    values: str = "normal"
    seed: int = 0

    __repr__ = brief

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def has_scale_blocks(self):
        return self.scales == "page" or isinstance(self.scales, int)

    def first_seen(self, queries, keys):
        """No query of such a sequence sees an earlier key."""
        if not queries:
            return keys
        position, left = max(keys - queries, 0), (self.window or (None,))[0]
        by_window = 0 if left is None else position - left
        return max(0, by_window, position - position % self.chunk if self.chunk else 0)


# On a GPU, few queries and many go to different kernels.
BATCHES = {
    "decode": {"queries": (1,) * 6, "keys": (1, 17, 64, 333, 256, 700)},
    "drafts": {"queries": (4, 2, 1, 3, 0, 8), "keys": (4, 40, 129, 300, 50, 517)},
    "prefill": {"queries": (70,) * 3, "keys": (70, 201, 390)},
    "mixed": {"queries": (1, 140, 4, 0, 1, 33, 9), "keys": (500, 290, 67, 40, 1, 33, 260)},
    # A decode kernel and a forward one share such a batch, on Hopper too.
    "mostly empty": {"queries": (1, 20, 4, *[0] * 22), "keys": (500, 290, 67, *[0] * 22)},
}
LATENT = {"kv_heads": 1, "dim": 576, "value_dim": 512, "latent": True}


def left_padding(keys):
    return tuple((5, 0, 37, 16, 131)[i % 5] for i in range(len(keys)))


def enumerate_tokens(sizes):
    """The sequence of each token of a packed batch, and its index in that."""
    sizes = torch.tensor(sizes, dtype=torch.long)
    sequence = torch.repeat_interleave(sizes)
    return sequence, torch.arange(len(sequence)) - (sizes.cumsum(0) - sizes)[sequence]


def allocating_with(allocate, device):
    ordinal = HOST if device == "cpu" else torch.cuda.current_device()
    return mock.patch.dict(LIBRARY.allocators, {ordinal: allocate})


@contextlib.contextmanager
def guarded_allocations(device):
    """cattn's outputs and workspace arrive full of NaN, and it must write nothing beside them."""
    views = []

    def allocate(shape, _strides, dtype):
        views.append(poisoned((1, 1, 1, torch.Size(shape).numel()), dtype, device).view(shape))
        return views[-1]

    with allocating_with(allocate, device):
        yield
    for view in views:
        view.copy_(take(f"the new array of shape {list(view.shape)}", view))


class Served:
    """The tensors of a step. `q`, `k` and `v` are its sequences end to end, the last two as fp32
    copies of what the cache holds. `arguments` are for cattn.cache_attention."""

    def __init__(self, step, tokens=None):
        self.step, self.count = step, len(step.queries)
        self.generator = torch.Generator().manual_seed(step.seed)
        self.cache_dtype = step.cache_dtype or step.dtype
        rules = ("causal", "scale", "window", "chunk", "softcap", "invariant", "out_dtype")
        self.arguments = {name: getattr(step, name) for name in rules}
        self.draw_modifiers()
        self.place_keys()
        self.block_scales = self.draw_block_scales() if step.has_scale_blocks else {}
        self.q, self.k, self.v = tokens or self.draw_tokens()
        self.place_queries()
        self.draw_masks()
        self.fill_caches()

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator).to(self.step.device)

    def integers(self, values):
        return torch.as_tensor(values, dtype=self.step.index_dtype).to(self.step.device)

    def draw_modifiers(self):
        step, given = self.step, self.arguments
        leading = {"head": (), "sequence": (self.count,)}
        if step.alibi:
            given["alibi"] = 2 ** (-2 - 6 * self.uniform(*leading[step.alibi], step.heads))
        if step.sinks:
            given["sinks"] = 1 + 6 * self.uniform(step.heads)
        if step.tree:
            drawn = self.uniform(*[self.count][step.shared_tree :], step.tree, step.tree) < 0.5
            given["tree_mask"] = drawn | torch.eye(step.tree, dtype=torch.bool, device=step.device)
        for name in ("k_scale", "v_scale"):
            if step.scales == "number":
                given[name] = (0.02 + 0.1 * self.uniform()).item()
            elif step.scales in leading:
                given[name] = 0.02 + 0.1 * self.uniform(*leading[step.scales], step.kv_heads)

    def draw_masks(self):
        """`masks` has them and the bias as the oracle takes them."""
        step = self.step
        patterns = {
            name: x for name in ("mask", "bias", "block_mask") if (x := getattr(step, name))
        }
        queries = self.q_shape[1] if len(self.q_shape) == 2 else max(step.queries, default=0)
        keys = max(step.keys, default=0) + max([0, *(x.spare for x in patterns.values())])
        sizes = self.count, queries, keys, step.heads
        case = Case(step.device, step.dtype, *sizes, **patterns, block=step.block, seed=step.seed)
        self.arguments |= case.modifier_options()
        self.masks = {
            name: (x, step.block) if name == "block_mask" else x
            for name, x in case.modifiers.items()
        }

    def draw_block_scales(self):
        """[pages, kv_heads, blocks] for each cache. They differ widely, so that one from the wrong
        place shows."""
        (pages, size), scales = self.cache_shape, {}
        self.block = size if self.step.scales == "page" else self.step.scales
        page, row = (x[self.seen] for x in self.k_places)
        for name in ("k_scale", "v_scale"):
            drawn = 0.02 * 16 ** self.uniform(pages, -(-size // self.block), self.step.kv_heads)
            scales[name] = torch.full_like(drawn, torch.nan if self.step.poison else 5).mT
            scales[name].mT[page, row // self.block] = drawn[page, row // self.block]
        if self.step.latent:
            scales["v_scale"] = scales["k_scale"]
        return scales

    def scale_of(self, name):
        """For each key: [keys, kv_heads, 1]."""
        if self.block_scales:
            page, row = (x[self.seen] for x in self.k_places)
            scale = torch.ones(len(self.seen), self.step.kv_heads, device=self.step.device)
            scale[self.seen] = self.block_scales[name].mT[page, row // self.block]
            return scale[..., None]
        scale = torch.as_tensor(self.arguments.get(name, 1.0), device=self.step.device)
        sequence, _ = enumerate_tokens(self.step.keys)
        return scale.expand(self.count, self.step.kv_heads)[sequence][..., None]

    def draw_tokens(self):
        step = self.step
        shapes = [
            (1, sum(step.queries), step.heads, step.dim),
            (1, sum(step.keys), step.kv_heads, step.dim),
            (1, sum(step.keys), step.kv_heads, step.value_dim or step.dim),
        ]
        normal = Case(step.device, step.dtype).normal(shapes, step.seed)
        q, k, v = (x[0].to(step.device) for x in harden(step.values, *normal))
        if step.scales:
            k, v = k / self.scale_of("k_scale"), v / self.scale_of("v_scale")
        k, v = (x.to(self.cache_dtype).float() for x in (k, v))
        return q.to(step.dtype), k, k[..., : v.shape[-1]] if step.latent else v

    def place_queries(self):
        """`q_places` indexes the used tokens in the q that is passed."""
        step, given = self.step, self.arguments
        sequence, index = enumerate_tokens(step.queries)
        sizes, longest = torch.tensor(step.queries, dtype=torch.long), max(step.queries, default=0)
        form = step.form or ("packed" if len(set(step.queries)) > 1 else "dense")
        if form == "packed":
            given["q_offsets"] = self.integers([*itertools.accumulate(step.queries, initial=0)])
            self.q_shape, self.q_places = (len(index) + step.tail,), (torch.arange(len(index)),)
        elif form == "dense":
            self.q_shape, self.q_places = (self.count, longest), (sequence, index)
        else:
            self.q_shape = (self.count, longest + step.tail)
            starts = (longest + 1 - sizes) * (form == "left padded")
            given["q_lengths"] = self.integers(starts + sizes)
            if form == "left padded":
                given["q_starts"] = self.integers(starts)
            self.q_places = (sequence, starts[sequence] + index)
        given["q"] = self.like_q(self.q)

    def like_q(self, packed):
        """Lays out something that has a row for each query."""
        unused = torch.nan if self.step.poison else 3
        result = packed.new_full((*self.q_shape, *packed.shape[1:]), unused)
        result[self.q_places] = packed
        return result

    def draw_table(self, size, starts, firsts):
        """Shuffled pages for the rows from `firsts` on, and the count of all pages."""
        step = self.step
        ends = starts + torch.tensor(step.keys, dtype=torch.long)
        longest = step.room or max([0, *ends.tolist()])
        column = torch.arange(-(-longest // size) + 2 if step.page else 1)
        used = (column >= (firsts // size)[:, None]) & (column * size < ends[:, None])
        used &= (firsts < ends)[:, None]
        pages = (used.numel() if step.room else int(used.sum())) + (0 if step.in_order else 2)
        order = torch.randperm(pages, generator=self.generator)
        order = order.sort().values if step.in_order else order
        unused = torch.tensor([*NO_PAGES, pages]) if step.poison else order[-1:]
        table = unused[torch.arange(used.numel()).view(used.shape) % len(unused)]
        return table.masked_scatter(used, order), pages

    def place_keys(self):
        """`k_places` has the page and the row of each key, and `seen` says which of them count."""
        step, given = self.step, self.arguments
        starts = torch.tensor(step.k_starts or [0] * self.count, dtype=torch.long)
        ends = starts + torch.tensor(step.keys, dtype=torch.long)
        firsts = torch.tensor([*map(step.first_seen, step.queries, step.keys)], dtype=torch.long)
        size = step.page or step.room or max([0, *ends.tolist()]) + 7
        table, pages = torch.arange(self.count)[:, None], self.count
        if step.page or step.cache_rows:
            table, pages = self.draw_table(size, starts, starts + firsts)
            name, entries = ("page_table", table) if step.page else ("cache_rows", table[:, 0])
            given[name] = self.integers(entries)
        given["k_lengths"] = self.integers(ends)
        if step.k_starts:
            given["k_starts"] = self.integers(starts)
        sequence, index = enumerate_tokens(step.keys)
        row, self.seen = starts[sequence] + index, index >= firsts[sequence]
        self.k_places = (table[sequence, row // size], row % size)
        self.cache_shape = (pages, size)

    def fill_caches(self):
        step, given = self.step, self.arguments
        given["k_cache"] = self.new_cache(self.k)
        if step.latent:
            given["v_cache"] = given["k_cache"][..., : step.value_dim]
        else:
            given["v_cache"] = self.new_cache(self.v)

    def new_cache(self, rows):
        step, dtype = self.step, self.cache_dtype
        cache = poisoned(
            (*self.cache_shape, *rows.shape[1:]), dtype, step.device, LAYOUTS[step.layout]
        )
        if not step.poison:
            bits(cache).fill_(bits(torch.tensor(7.0).to(dtype)).item())
        bits(cache)[tuple(x[self.seen] for x in self.k_places)] = bits(rows[self.seen].to(dtype))
        return cache

    def quantized_caches(self):
        """The arguments that take the place of the caches, if those have scales for blocks."""
        caches = {}
        for name, scale in self.block_scales.items():
            rest = (scale[..., 0],) if self.step.scales == "page" else (scale, self.block)
            caches[f"{name[0]}_cache"] = cattn.Quantized(self.arguments[f"{name[0]}_cache"], *rest)
        return caches

    def call(self, **changes):
        arguments = self.arguments | self.quantized_caches() | changes
        return cattn.cache_attention(**arguments, return_lse=True, _literal=True)

    def run(self, **changes):
        with naming(self.step), guarded_allocations(self.step.device):
            return self.call(**changes)

    def used(self, results):
        """out and lse as [used queries, heads, ...]. The other queries must have got nothing."""
        out, lse = results[0], results[1].mT
        assert (out.shape[:-1], lse.shape) == ((*self.q_shape, self.step.heads),) * 2
        is_unused = torch.ones_like(lse, dtype=torch.bool)
        is_unused[self.q_places] = False
        expect_none(is_unused[..., None] & (out != 0), "out is not 0 for an unused query", out)
        expect_none(is_unused & (lse != -torch.inf), "lse is not -inf for an unused query", lse)
        return out[self.q_places], lse[self.q_places]

    def problem(self):
        """The same sequences end to end, so that it owes nothing to the caches and the table."""
        step, given, k, v = self.step, self.arguments, self.k, self.v
        if step.scales:
            k, v = k.double() * self.scale_of("k_scale"), v.double() * self.scale_of("v_scale")
        offsets = ([*itertools.accumulate(x, initial=0)] for x in (step.queries, step.keys))
        options = {name: given[name] for name in SCORE_OPTIONS if name in given}
        kind = {"normal": step.values == "normal", "dequantized": self.q.dtype == torch.float64}
        return Problem(self.q, k, v, *offsets, **options, **self.masks, **kind)

    def check(self, results=None, sequences=None):
        """Sequences of like lengths are judged together, which saves padding. In fp32 it also
        keeps a long one's faults from hiding behind a short one's larger outputs."""
        step, results = self.step, results or self.run()
        groups = collections.defaultdict(list)
        for s in range(self.count) if sequences is None else sequences:
            if step.queries[s]:
                groups[step.queries[s] > 8, step.keys[s].bit_length() // 3].append(s)
        with naming(step), on_own_cores(), gathering() as attempt:
            out, lse = self.used(results) if sequences is None else self.used_only(results)
            assert (out.dtype, lse.dtype) == (step.out_dtype or step.dtype, torch.float32)
            assert out.shape[-1] == self.v.shape[-1]
            problem = self.problem()
            for group in groups.values():
                with attempt(), naming(f"the batch that is sequences {group!r:.200}"):
                    check_rows(Tile(problem, group), out, lse.mT)
        return results

    def used_only(self, results):
        return results[0][self.q_places], results[1].mT[self.q_places]


def check_step(step):
    return Served(step).check()
