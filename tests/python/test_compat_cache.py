"""`flash_attn_with_kvcache`, beside a loop over its sequences."""

import dataclasses
import itertools
import warnings

import pytest
import torch

from harness.cases import Case
from harness.reference import Reference
from harness.stand_ins import cattns_lse, expect_near, fa2, fa3, int32, rotary_tables, turned

BATCH, ROWS, PAGE, HEADS, KV_HEADS, DIM = 3, 48, 8, 4, 2, 64
FP8 = torch.float8_e4m3fn


@dataclasses.dataclass
class Step:
    queries: int | list = 3  # of each sequence; a list packs them
    new: int | list | None = 3
    filled: int | list | None = dataclasses.field(default_factory=lambda: [20, 7, 41])
    rotary: bool = False
    interleaved: bool = True
    rotary_seqlens: list | None = None
    leftpad: list | None = None
    batch_idx: list | None = None
    spare_rows: int = 0  # of the cache's batch
    paged: bool = False
    causal: bool = False
    window: tuple = (-1, -1)
    chunk: int = 0
    softcap: float = 0.0
    scale: float | None = None
    alibi: bool = False
    fp8: bool = False
    qv: str | None = None  # whether the two caches are "joined" or "apart"


BOTH = {
    "whole cache": Step(new=None, filled=None),
    "no append": Step(new=None, filled=[0, 1, 48], causal=True, scale=0.2),
    "one length for all": Step(filled=9, rotary=True, causal=True, softcap=2.0),
    "decode": Step(queries=1, new=1, filled=[0, 7, 47], rotary=True, interleaved=False),
    "queries at one position": Step(rotary=True),
    "queries in a window": Step(rotary=True, window=(5, -1)),
    "fewer queries than keys": Step(queries=2, new=5, rotary=True, causal=True),
    "more queries than keys": Step(queries=4, new=1, rotary=True, interleaved=False),
    "left padding": Step(rotary=True, causal=True, leftpad=[4, 7, 0]),
    "chosen rows": Step(batch_idx=[4, 0, 2], spare_rows=2, rotary=True, leftpad=[1, 2, 3]),
    "chosen pages": Step(batch_idx=[2, 0, 1], paged=True, causal=True),
    "a larger cache": Step(spare_rows=2),
    "pages": Step(paged=True, rotary=True, causal=True),
}
SECOND = BOTH | {"alibi": Step(alibi=True, causal=True)}
UNEVEN = [1, 0, 6]
THIRD = BOTH | {
    "chunks": Step(chunk=8, rotary=True),
    "rotary_seqlens": Step(rotary=True, causal=True, rotary_seqlens=[3, 30, 0]),
    "rotary_seqlens alone": Step(rotary_seqlens=[3, 30, 0]),
    "packed": Step(UNEVEN, UNEVEN, rotary=True, causal=True, paged=True, rotary_seqlens=[3, 9, 0]),
    "packed at one position": Step(UNEVEN, UNEVEN, filled=11, rotary=True),
    "packed queries": Step(queries=UNEVEN, rotary=True, causal=True),
    "packed keys": Step(new=UNEVEN, rotary=True, causal=True, leftpad=[4, 7, 0]),
    "fp8": Step(fp8=True, causal=True, paged=True),
    "fp8, appended apart": Step(fp8=True, new=2),
    "qv": Step(qv="joined", rotary=True, causal=True, paged=True),
    "qv, caches apart": Step(qv="apart", rotary=True, causal=True),
}


def each(value):
    return value if isinstance(value, list) else [value] * BATCH


def batched(parts, counts):
    return torch.cat(parts) if isinstance(counts, list) else torch.stack(parts)


class Problem:
    """A step's tensors, with one for each sequence in a list."""

    def __init__(self, step, device, dtype):
        self.step, self.device, self.dtype = step, device, dtype
        generator = torch.Generator().manual_seed(0)

        def normal(*shape):
            return torch.randn(shape, generator=generator).to(device, dtype)

        self.q, self.qv = ([normal(n, HEADS, DIM) for n in each(step.queries)] for _ in range(2))
        self.k, self.v = ([normal(n, KV_HEADS, DIM) for n in each(step.new or 0)] for _ in range(2))
        self.cos, self.sin = rotary_tables(ROWS, 16, device, dtype)
        self.slopes = normal(BATCH, HEADS).float().abs() / 4

        pages = BATCH * ROWS // PAGE
        self.table = torch.randperm(pages, generator=generator).view(BATCH, -1).to(device)
        shape = (pages, PAGE) if step.paged else (BATCH + step.spare_rows, ROWS)
        joined = normal(*shape, KV_HEADS, 2 * DIM).to(FP8 if step.fp8 else dtype)
        self.caches = [x if step.qv == "joined" else x.contiguous() for x in joined.chunk(2, -1)][
            ::-1
        ]

        # Powers of 2, so that quantising has one right result.
        powers = torch.randint(-1, 2, (2, BATCH, KV_HEADS), generator=generator)
        self.descales = (2.0 ** (powers * step.fp8)).to(device)

    def place(self, s, rows):
        s = (self.step.batch_idx or range(BATCH))[s]
        return (self.table[s, rows // PAGE], rows % PAGE) if self.step.paged else (s, rows)

    def keywords(self, version):
        step = self.step
        options = {
            "cache_seqlens": step.filled,
            "cache_batch_idx": step.batch_idx,
            "cache_leftpad": step.leftpad,
            "softmax_scale": step.scale,
            "causal": step.causal,
            "window_size": step.window,
            "softcap": step.softcap,
            "rotary_interleaved": step.interleaved,
        }
        if step.new:
            options |= {"k": batched(self.k, step.new), "v": batched(self.v, step.new)}
        if step.rotary:
            options |= {"rotary_cos": self.cos, "rotary_sin": self.sin}
        if step.paged:
            options["block_table" if version is fa2 else "page_table"] = self.table.int()
        if step.alibi:
            options["alibi_slopes"] = self.slopes
        if step.fp8:
            options["k_descale"], options["v_descale"] = self.descales
        if step.qv:
            options["qv"] = batched(self.qv, step.queries)
        if version is fa3:
            options |= {"attention_chunk": step.chunk, "rotary_seqlens": step.rotary_seqlens}
        for name, counts in (("cu_seqlens_q", step.queries), ("cu_seqlens_k_new", step.new)):
            if isinstance(counts, list):
                options[name] = [0, *itertools.accumulate(counts)]
        options = {
            n: int32(x, self.device) if isinstance(x, list) else x for n, x in options.items()
        }
        if step.new is step.queries and isinstance(step.new, list):
            options["cu_seqlens_k_new"] = options["cu_seqlens_q"]
        return options

    def turn(self, x, s, advancing=True):
        step = self.step
        if not step.rotary:
            return x
        first = each(step.rotary_seqlens or step.filled)[s]
        positions = first + torch.arange(len(x), device=self.device) * advancing
        return turned(x, self.cos, self.sin, positions, step.interleaved).to(self.dtype)

    def caches_after(self):
        caches = [x.to(torch.float64, copy=True) for x in self.caches]
        for s in range(BATCH if self.step.new else 0):
            rows = each(self.step.filled)[s] + torch.arange(len(self.k[s]), device=self.device)
            tokens = (self.turn(self.k[s], s), self.v[s])
            for cache, new, descale in zip(caches, tokens, self.descales, strict=True):
                stored = (new / descale[s, :, None]).to(self.caches[0].dtype)
                cache[self.place(s, rows)] = stored.double()
        return caches

    def reference(self, s, caches):
        step = self.step
        end = ROWS if step.filled is None else each(step.filled)[s] + len(self.k[s])
        rows = torch.arange(each(step.leftpad or 0)[s], end, device=self.device)
        k, v = (
            cache[self.place(s, rows)] * descale[s, :, None]
            for cache, descale in zip(caches, self.descales, strict=True)
        )
        q = self.turn(self.q[s], s, step.causal or step.window != (-1, -1) or step.chunk > 0)
        if step.qv:
            q, k = torch.cat((q, self.qv[s]), -1), torch.cat((k, v), -1)
        case = Case(
            self.device,
            self.dtype,
            causal=step.causal,
            scale=step.scale,
            window=[None if x < 0 else x for x in step.window],
            chunk=step.chunk or None,
            softcap=step.softcap or None,
            alibi=self.slopes[s].view(1, HEADS, 1, 1) if step.alibi else None,
        )
        return Reference(case, q[None], k[None], v[None])


@pytest.mark.parametrize(
    ("version", "step"),
    [pytest.param(fa2, step, id=f"2-{name}") for name, step in SECOND.items()]
    + [pytest.param(fa3, step, id=f"3-{name}") for name, step in THIRD.items()],
)
def test_steps(device, version, step):
    # A CPU's fp32 shows the smallest mistake. A GPU takes FP8 only under 16 bits.
    problem = Problem(step, device, torch.float32 if device == "cpu" else torch.bfloat16)
    wanted_caches, options = problem.caches_after(), problem.keywords(version)
    q = batched(problem.q, step.queries)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        out, lse, *rest = version.flash_attn_with_kvcache(
            q, *problem.caches, **options, return_softmax_lse=True
        )
        assert torch.equal(version.flash_attn_with_kvcache(q, *problem.caches, **options), out)
    assert any("copies k_cache" in str(x.message) for x in caught) == (step.qv == "apart")
    assert len(rest) == (0 if version is fa2 else 2)
    assert torch.equal(q, batched(problem.q, step.queries))
    if isinstance(step.filled, list):
        assert options["cache_seqlens"].tolist() == step.filled
    for cache, wanted in zip(problem.caches, wanted_caches, strict=True):
        expect_near(cache.to(problem.dtype), wanted)

    references = [problem.reference(s, wanted_caches) for s in range(BATCH)]
    assert (out.dtype, lse.dtype) == (problem.dtype, torch.float32)
    expect_near(out, batched([x.out[0] for x in references], step.queries))
    lse = (cattns_lse(lse) if version is fa2 else lse).to(
        problem.dtype
    )  # q was rounded once turned
    expect_near(lse.mT, batched([x.lse[0].mT for x in references], step.queries))


def test_rows_that_a_gpu_cannot_read_in_place(device, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 2, 3, 2, 59, generator=generator).half()
    caches, options = torch.randn(2, 2, 9, 2, 59, generator=generator).half(), {"causal": True}
    options |= {"cache_seqlens": 4, "return_softmax_lse": True}
    copies = caches.to(device, copy=True)
    wanted = fa2.flash_attn_with_kvcache(q, *caches, k, v, **options)
    if device == "cpu":
        monkeypatch.setattr("cattn_compat.cache._must_be_copied", lambda _: True)
    got = fa2.flash_attn_with_kvcache(q.to(device), *copies, k.to(device), v.to(device), **options)
    expect_near(got[0].cpu(), wanted[0]), expect_near(got[1].cpu(), wanted[1])
    assert torch.equal(copies.cpu(), caches)


def test_hints_change_nothing(one_target):
    problem = Problem(Step(new=None), *one_target)
    arguments, options = (torch.stack(problem.q), *problem.caches), problem.keywords(fa3)
    schedule = fa3.get_scheduler_metadata(
        3, 3, ROWS, HEADS, KV_HEADS, DIM, options["cache_seqlens"]
    )
    assert (schedule.dtype, schedule.device) == (torch.int32, arguments[0].device)
    hints = {"scheduler_metadata": schedule, "num_splits": 3, "pack_gqa": True, "sm_margin": 8}
    out = fa3.flash_attn_with_kvcache(*arguments, **options, **hints)
    assert torch.equal(out, fa3.flash_attn_with_kvcache(*arguments, **options))


def test_a_query_that_requires_a_gradient_gets_none():
    q, k, v = torch.ones(3, 1, 2, 2, 16, requires_grad=True)
    out = fa2.flash_attn_with_kvcache(q, *torch.zeros(2, 1, 8, 2, 16), k, v, cache_seqlens=0)
    assert not out.requires_grad and torch.equal(out, v)


@pytest.mark.parametrize("version", [fa2, fa3], ids=["2", "3"])
def test_v_without_k_and_sines_without_cosines_have_no_effect(version):
    q, k, v = Case("cpu", torch.float32, queries=2, keys=2).inputs()
    call, caches = version.flash_attn_with_kvcache, [k.repeat(1, 4, 1, 1), v.repeat(1, 4, 1, 1)]
    assert torch.equal(call(q, *caches, v=-v, cache_seqlens=3), call(q, *caches, cache_seqlens=3))
    out = call(q, *caches, k, v, cache_seqlens=3, rotary_sin=torch.ones(8, 8))
    assert torch.equal(out, call(q, *caches, k, v, cache_seqlens=3))


def test_refusals_name_the_argument_and_write_nothing():
    x, table = torch.ones(1, 2, 2, 16), torch.ones(8, 8)
    caches, new = torch.zeros(2, 1, 8, 2, 16), {"k": x, "v": x, "cache_seqlens": 0}
    for message, options in {
        "k is given; it needs v": {"k": x, "cache_seqlens": 0},
        "k is given; it needs cache_seqlens": {"k": x, "v": x},
        "rotary_cos is given; it needs k and v": {"rotary_cos": table, "rotary_sin": table},
        "rotary_cos is given; it needs rotary_sin": new | {"rotary_cos": table},
        "k has shape": new | {"k": x[0]},
        "q has shape": new | {"cu_seqlens_q": int32([0, 1], "cpu")},
        "qv is": new | {"qv": x[:, :1]},
    }.items():
        with pytest.raises(ValueError, match=message):
            fa3.flash_attn_with_kvcache(x, *caches, **options)
    assert not caches.any()
    with pytest.raises(NotImplementedError, match=r"qv .* FP8"):
        fa3.flash_attn_with_kvcache(x, *caches.to(FP8), qv=x)
