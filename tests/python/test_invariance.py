"""In invariant mode a token's bits are the same however it is computed."""

import functools

import pytest
import torch

import cattn
from harness.accuracy import check, expect_same_bits, naming
from harness.caches import BATCHES, FP8, LATENT, Served, Step, check_step
from harness.cases import Case

TOKENS = 600


@functools.lru_cache(1)
def document(step):
    """One sequence, of which every token is a query."""
    return Served(step)


def modifiers_of(whole):
    names = ("causal", "window", "chunk", "softcap", "alibi", "sinks", "out_dtype", "invariant")
    return {name: whole.arguments.get(name) for name in names}


def by_training(whole):
    q, k, v = (x.to(whole.step.dtype)[None] for x in (whole.q, whole.k, whole.v))
    return cattn.attention(q, k, v, **modifiers_of(whole), return_lse=True)


def expect_pieces(whole, wanted, pieces, **fields):
    """Each (first, end) of the document's tokens is one sequence of a batch over a cache."""
    queries, keys = zip(*((end - first, end) for first, end in pieces), strict=True)
    tokens = torch.cat([torch.arange(*piece) for piece in pieces])
    k, v = (torch.cat([x[:end] for end in keys]) for x in (whole.k, whole.v))
    served = Served(whole.step.but(queries=queries, keys=keys, **fields), (whole.q[tokens], k, v))
    with naming(f"{served.step}, whose queries are the tokens {pieces}"):
        expect_same_bits(served.used(served.run()), [x[tokens] for x in whole.used(wanted)])


DECODES = [(end - 1, end) for end in (1, 2, 16, 33, 64, 65, 129, 257, 512, 513, TOKENS)]
CHUNKS = [(0, 100), (100, 101), (101, 105), (105, 140), (140, 397), (397, TOKENS)]
WAYS = {
    "decode": (DECODES, {}),
    "decode alone": (DECODES[-1:], {"page": None}),
    "decode from pages of 1": (DECODES, {"page": 1}),
    "drafts": ([(first, first + 4) for first in (0, 62, 254, 596)], {"page": 256}),
    "chunks": (CHUNKS, {"page": 64, "layout": "heads_first"}),
    "chunks in pages of 3": (CHUNKS, {"page": 3, "form": "left padded"}),
    "left padding": (CHUNKS, {"page": None, "k_starts": (5, 0, 37, 16, 131, 1)}),
}


def whole_step(device, dtype, **fields):
    return Step(device, dtype, (TOKENS,), (TOKENS,), invariant=True).but(**fields)


@pytest.mark.parametrize("way", WAYS)
def test_a_cache_gives_the_bits_of_training(target, way):
    whole, (pieces, fields) = document(whole_step(*target)), WAYS[way]
    expect_pieces(whole, by_training(whole), pieces, **fields)


KINDS = {
    "dim 40": {"dim": 40},
    "dim 128": {"dim": 128, "heads": 8, "kv_heads": 1},
    "dim 256": {"dim": 256, "heads": 2},
    "dim 512": {"dim": 512, "heads": 1, "kv_heads": 1},
    "window": {"window": (100, 0)},
    "chunk": {"chunk": 90},
    "modifiers": {"softcap": 5.0, "alibi": "head", "sinks": True},
    "fp32 out": {"out_dtype": torch.float32},
    "rising": {"values": "rising"},
    "peaked": {"values": "peaked"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_with_other_features(one_target, kind):
    whole = document(whole_step(*one_target, **KINDS[kind]))
    expect_pieces(whole, by_training(whole), DECODES + CHUNKS[2:5])


@pytest.mark.parametrize(
    "fields",
    [{"cache_dtype": FP8, "scales": "head"}, LATENT, LATENT | {"heads": 24}],
    ids=["fp8", "latent", "latent with many heads"],
)
def test_caches_that_training_does_not_have(device, fields):
    tokens = 70 if device == "cpu" else 300
    whole = document(
        whole_step(device, torch.bfloat16, queries=(tokens,), keys=(tokens,), **fields)
    )
    wanted = whole.run()
    expect_pieces(whole, wanted, [(tokens - 1, tokens)], page=64)
    expect_pieces(whole, wanted, [(0, 1), (30, 34), (64, 65), (10, 50)], page=3)


def test_an_fp8_cache_gives_the_bits_of_training_on_its_values(device):
    torch.manual_seed(0)
    for dim in (64, 128, 256):
        q = torch.randn(1, 4, 2, dim, device=device).bfloat16()
        k, v = torch.randn(2, 1, 1500, 1, dim, device=device).to(FP8)
        options = {"causal": True, "invariant": True, "return_lse": True}
        wanted = cattn.attention(q, k.bfloat16(), v.bfloat16(), **options)
        expect_same_bits(cattn.cache_attention(q, k, v, None, **options), wanted)


LONG = 2200  # in three of Hopper's fixed splits
LONG_KINDS = {name: fields for name, fields in KINDS.items() if name != "dim 512"}
LONG_KINDS |= {"plain": {}, "a long window": {"window": (1100, 0)}}


def check_long_rows(device, dtype, kind):
    """Training has tiles enough that a thread block folds a row's splits as it goes. The steps have
    so few that each split gets a block of its own."""
    heads = {"heads": 32 if device == "cuda" else 2, "kv_heads": 1}
    step = whole_step(device, dtype, queries=(LONG,), keys=(LONG,)).but(**LONG_KINDS[kind] | heads)
    whole = Served(step)
    wanted = by_training(whole)
    expect_pieces(whole, wanted, [(LONG - 1, LONG)], page=None)
    expect_pieces(whole, wanted, [(2040, 2060), (1024, 1025), (5, 6)], page=16)
    expect_pieces(whole, wanted, [(2048, 2049)], page=3, k_starts=(37,))

    # Its first and last keys are all that some rows see, so those pass over a whole split.
    q, k, v = (x.to(dtype)[None] for x in (whole.q[-70:], whole.k, whole.v))
    mask = torch.ones(70, LONG, dtype=torch.bool, device=q.device)
    mask[::2, 1000:2100] = False
    options = modifiers_of(whole) | {"return_lse": True}
    out, lse = cattn.attention(q, k, v, mask=mask, **options)
    expect_same_bits([out[:, 1::2], lse[..., 1::2]], [wanted[0][:, -69::2], wanted[1][..., -69::2]])
    alone = cattn.attention(q[:, -2:], k, v, mask=mask[-2:], **options)
    expect_same_bits(alone, [out[:, -2:], lse[..., -2:]])
    hidden = cattn.attention(q, k, v, mask=mask[:1], **options)
    expect_same_bits([hidden[0][:, ::2], hidden[1][..., ::2]], [out[:, ::2], lse[..., ::2]])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", LONG_KINDS)
def test_long_rows(kind):
    check_long_rows("cuda", torch.bfloat16, kind)


def test_a_very_long_row(one_target):
    """Beyond the length at which sums are set aside, and at which fixed splits grow."""
    keys = 5000 if one_target[0] == "cpu" else 70_000
    many = Served(Step(*one_target, (150,), (keys,), heads=2, kv_heads=1, invariant=True))
    one = Served(many.step.but(queries=(1,), page=None), (many.q[-1:], many.k, many.v))
    with naming(one.step):
        expect_same_bits(one.used(one.check()), [x[-1:] for x in many.used(many.run())])


@pytest.mark.parametrize("form", ["packed", "padded"])
def test_training_does_not_depend_on_the_batch(target, form):
    whole = document(whole_step(*target))
    inputs = [x.to(whole.step.dtype) for x in (whole.q, whole.k, whole.v)]
    options, ends = modifiers_of(whole) | {"return_lse": True}, [77, 1, TOKENS, 300]
    if form == "packed":
        packed = [torch.cat([x[:end] for end in ends]) for x in inputs]
        out, lse = cattn.packed_attention(*packed, torch.tensor([0, *ends]).cumsum(0), **options)
        outs, lses = out.split(ends), lse.mT.split(ends)
    else:
        padded = [x.expand(len(ends), -1, -1, -1) for x in inputs]
        outs, lse = cattn.attention(*padded, q_lengths=ends, k_lengths=ends, **options)
        lses = lse.mT
    wanted = whole.used(by_training(whole))
    for end, out, lse in zip(ends, outs, lses, strict=True):
        with naming(f"the sequence of {end} tokens"):
            expect_same_bits((out[:end], lse[:end]), [x[:end] for x in wanted])


def test_autograd_does_not_change_the_bits(one_target):
    whole = document(whole_step(*one_target))
    q, k, v = (x.to(whole.step.dtype)[None].requires_grad_() for x in (whole.q, whole.k, whole.v))
    out = cattn.attention(q, k, v, causal=True, invariant=True)
    expect_same_bits([out.detach()], by_training(whole))
    out.sum().backward()
    assert all(x.grad.isfinite().all() and x.grad.any() for x in (q, k, v))


@pytest.mark.parametrize("values", ["normal", "rising", "offset"])
def test_it_is_as_accurate(target, values):
    check_step(Step(*target, **BATCHES["mixed"], invariant=True, values=values))
    case = Case(*target, causal=True, values=values)
    inputs = case.inputs()
    check(case, inputs, cattn.attention(*inputs, causal=True, invariant=True, return_lse=True))
