"""Attention over a KV cache, one feature at a time, by the accuracy rules."""

import random

import pytest
import torch

import cattn
from harness.accuracy import expect_none, expect_same_bits
from harness.caches import BATCHES, FP8, LATENT, Served, Step, check_step, left_padding
from harness.cases import HARD_VALUES

each_batch = pytest.mark.parametrize("batch", BATCHES)
few_and_many = pytest.mark.parametrize("batch", ["drafts", "prefill"])


@pytest.mark.parametrize("page", [1, 3, 16, 64, 256, None])
@pytest.mark.parametrize("batch", ["decode", "prefill"])
def test_page_sizes(target, batch, page):
    check_step(Step(*target, **BATCHES[batch], page=page))


@pytest.mark.quick
@pytest.mark.parametrize("page", [16, None])
def test_a_mixed_batch(target, page):
    check_step(Step(*target, **BATCHES["mixed"], heads=8, dim=128, page=page))


@pytest.mark.parametrize("form", ["packed", "padded", "left padded"])
@each_batch
def test_forms_of_q(one_target, batch, form):
    check_step(Step(*one_target, **BATCHES[batch], form=form))


@pytest.mark.parametrize("page", [16, None])
@pytest.mark.parametrize("layout", ["heads_first", "tokens_first", "sliced"])
@few_and_many
def test_layouts_of_the_cache(one_target, batch, layout, page):
    check_step(Step(*one_target, **BATCHES[batch], layout=layout, page=page))


@each_batch
def test_cache_rows(one_target, batch):
    check_step(Step(*one_target, **BATCHES[batch], page=None, cache_rows=True))


@pytest.mark.parametrize("cache", ["contiguous", "rows", "pages"])
@few_and_many
def test_left_padding(one_target, batch, cache):
    step = Step(*one_target, **BATCHES[batch], page=16 if cache == "pages" else None)
    check_step(step.but(k_starts=left_padding(step.keys), cache_rows=cache == "rows"))


@few_and_many
def test_sequences_that_share_their_first_pages(one_target, batch):
    step = Step(*one_target, **BATCHES[batch])
    step = step.but(keys=tuple(keys + 48 for keys in step.keys))
    served = Served(step)
    for rows in (served.k, served.v):
        for own in rows.split(step.keys):
            own[:48] = rows[:48]
    table = served.arguments["page_table"]
    table[1:, :3] = table[0, :3]
    served.check()


CORNERS = {
    "no sequences": {"queries": (), "keys": ()},
    "no packed sequences": {"queries": (), "keys": (), "form": "packed"},
    "no queries": {"queries": (0, 0), "keys": (5, 300), "form": "packed"},
    "no keys": {"queries": (1, 1), "keys": (0, 0)},
    "some without keys": {"queries": (1, 40, 1, 2), "keys": (0, 0, 90, 0)},
    "more queries than keys": {"queries": (5, 100), "keys": (2, 30)},
    "no keys but a sink": {"queries": (1, 40, 1), "keys": (0, 0, 90), "sinks": True},
    "much room": {"queries": (1, 3, 40), "keys": (1, 20, 40), "room": 5000},
    "one key": {"queries": (1,), "keys": (1,), "page": 1},
}


@pytest.mark.parametrize("corner", CORNERS)
def test_corners(one_target, corner):
    check_step(Step(*one_target, **CORNERS[corner]))


@pytest.mark.parametrize("group", [1, 4, 8, 16])
def test_every_count_of_queries_up_to_40(one_target, group):
    """Somewhere among these, one kernel hands over to another."""
    queries = tuple(range(41))
    keys = tuple(n + 7 * n % 50 for n in queries)
    check_step(Step(*one_target, queries, keys, heads=group, kv_heads=1, dim=32))


@pytest.mark.parametrize("group", [1, 2, 3, 5, 7, 8, 12, 16, 17, 24, 32, 48, 64, 128])
@pytest.mark.parametrize("queries", [(1, 1, 1), (3, 1, 20)], ids=["decode", "mixed"])
def test_groups_of_heads(one_target, queries, group):
    kv_heads = 3 if group < 20 else 2
    step = Step(*one_target, queries, (130, 9, 77), group * kv_heads, kv_heads, dim=32)
    check_step(step.but(alibi="head", sinks=True) if group % 2 else step)


@pytest.mark.parametrize("kv_heads", [1, 5, 8, 17, 32, 40])
def test_counts_of_kv_heads(one_target, kv_heads):
    check_step(Step(*one_target, (1, 2, 1), (130, 9, 400), kv_heads, kv_heads, dim=32))


DIMS = [(dim, dim) for dim in (8, 24, 40, 64, 72, 80, 96, 128, 136, 192, 256, 264, 384, 512)]
DIMS += [(192, 128), (64, 256), (512, 8), (8, 512)]


@pytest.mark.parametrize(("dim", "value_dim"), DIMS)
def test_head_dimensions(target, dim, value_dim):
    check_step(Step(*target, (1, 3, 40), (150, 70, 90), dim=dim, value_dim=value_dim))


@pytest.mark.parametrize(("dim", "value_dim"), [(4, 4), (12, 20), (100, 36), (132, 132)])
def test_fp32_rows_in_any_multiple_of_16_bytes(device, dim, value_dim):
    step = Step(device, torch.float32, (1, 3, 40), (150, 70, 90), dim=dim, value_dim=value_dim)
    check_step(step)


@pytest.mark.parametrize(("dim", "value_dim"), [(1, 1), (7, 3), (33, 65), (575, 511)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_cpu_takes_any_head_dimension(dtype, dim, value_dim):
    check_step(Step("cpu", dtype, (1, 3, 40), (150, 70, 90), dim=dim, value_dim=value_dim))


@pytest.mark.parametrize("values", ["normal", *HARD_VALUES])
@pytest.mark.parametrize("queries", [1, 4])
def test_a_long_row_is_split(target, queries, values):
    keys = 6001 if target[0] == "cpu" else 40_001
    check_step(Step(*target, (queries,), (keys,), kv_heads=1, values=values))


@pytest.mark.parametrize("keys", [1024, 8192, pytest.param(300_000, marks=pytest.mark.sweep)])
def test_one_sequence_on_the_whole_chip(one_target, keys):
    heads = {"heads": 32, "kv_heads": 8} if one_target[0] == "cuda" and keys < 10**4 else {}
    check_step(Step(*one_target, (1,), (keys,), **heads, dim=128 if heads else 32, page=None))


@pytest.mark.parametrize("place", [0, 30, 63])
def test_a_long_sequence_among_short_ones(one_target, place):
    long, short = (8000, 100) if one_target[0] == "cpu" else (131_072, 1000)
    keys = tuple(long if s == place else short + s for s in range(64))
    check_step(Step(*one_target, (1,) * 64, keys, heads=2, dim=32 if long == 8000 else 64))


@pytest.mark.parametrize("count", [31, 33, 257, 3000])
def test_many_sequences(one_target, count):
    chance = random.Random(count)
    queries = tuple(chance.choice([0, 1, 1, 1, 1, 2, 5]) for _ in range(count - 1))
    keys = tuple(chance.randrange(1, 40 if count > 1000 else 300) for _ in range(count))
    check_step(Step(*one_target, (*queries, 35), keys, heads=2, kv_heads=1, dim=16))


@pytest.mark.parametrize("what", ["sequences", "heads", "group"])
def test_counts_above_65535(device, what):
    count, heads = (66000, 1) if what == "sequences" else (1, 66000)
    kv_heads = heads if what == "heads" else 1
    check_step(Step(device, torch.bfloat16, (1,) * count, (3,) * count, heads, kv_heads, 8, page=2))


RULES = {
    "not causal": {"causal": False},
    "window": {"window": (100, 0)},
    "only itself": {"window": (0, 0)},
    "both sides": {"causal": False, "window": (37, 2)},
    "chunks": {"chunk": 48},
    "soft cap": {"softcap": 2.5},
    "alibi": {"alibi": "head"},
    "alibi by sequence": {"alibi": "sequence", "causal": False},
    "sinks": {"sinks": True},
    "negative scale": {"scale": -0.2},
    "zero scale": {"scale": 0.0},
    "fp32 out": {"out_dtype": torch.float32},
    "together": {"window": (150, 0), "softcap": 5.0, "alibi": "sequence", "sinks": True},
}


@pytest.mark.parametrize("rule", RULES)
@few_and_many
def test_rules_and_modifiers(one_target, batch, rule):
    check_step(Step(*one_target, **BATCHES[batch], **RULES[rule]))


@pytest.mark.parametrize("rule", ["soft cap", "alibi", "sinks", "fp32 out", "negative scale"])
def test_modifiers_of_a_row_that_is_split(one_target, rule):
    check_step(Step(*one_target, (2,), (5000,), **RULES[rule]))


@pytest.mark.parametrize("values", HARD_VALUES)
def test_hard_values(target, values):
    check_step(Step(*target, (1, 4, 70), (400, 300, 333), values=values))


TREES = {
    "shared": {"queries": (5,) * 3, "keys": (5, 66, 300), "tree": 5, "shared_tree": True},
    "own": {"queries": (7,) * 3, "keys": (7, 130, 35), "tree": 7},
    "fewer than the tree": {"queries": (3, 1, 8, 0, 6), "keys": (33, 9, 260, 4, 17), "tree": 8},
    "largest": {"queries": (64, 33, 20), "keys": (64, 290, 140), "tree": 64},
    "beside prefill": {"queries": (6, 100, 1, 7), "keys": (70, 200, 50, 40), "tree": 6},
    "not causal": {"queries": (8, 30), "keys": (100, 140), "tree": 30, "causal": False},
    "in a window": {"queries": (8, 30), "keys": (100, 140), "tree": 30, "window": (12, 0)},
    "split": {"queries": (4,), "keys": (4099,), "tree": 4},
    "padded": {"queries": (4, 20), "keys": (50, 81), "tree": 20, "k_starts": (5, 37), "page": None},
}


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("heads", [2, 16])
def test_tree_masks(one_target, heads, tree):
    check_step(Step(*one_target, **TREES[tree], heads=heads))


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def half(request):
    return request.param


@pytest.mark.parametrize("scales", [None, "number", "head", "sequence", "page", 1, 8])
@few_and_many
def test_fp8_scales(device, half, batch, scales):
    check_step(Step(device, half, **BATCHES[batch], dim=128, cache_dtype=FP8, scales=scales))


FP8_STEPS = {f"dim {dim}": {"dim": dim} for dim in (16, 48, 64, 80, 144, 256, 272, 512)} | {
    "narrower values": {"dim": 192, "value_dim": 128},
    "pages of 1": {"page": 1},
    "contiguous": {"page": None, "layout": "heads_first"},
    "split": {"queries": (1,), "keys": (5000,), "dim": 128},
    "modifiers": RULES["together"],
    "tree": {"tree": 40},
}


@pytest.mark.parametrize("kind", FP8_STEPS)
def test_fp8(device, kind):
    step = Step(device, torch.bfloat16, (1, 3, 40), (150, 70, 90), cache_dtype=FP8, scales="head")
    check_step(step.but(**FP8_STEPS[kind]))


@pytest.mark.parametrize("scales", ["head", 1])
@pytest.mark.parametrize("which", "kv")
def test_a_scale_that_is_left_out_is_1(device, which, scales):
    step = Step(device, torch.bfloat16, (1, 3, 40), (150, 70, 90), cache_dtype=FP8, scales=scales)
    served, name, cache = Served(step), f"{which}_scale", f"{which}_cache"
    (served.block_scales or served.arguments)[name].fill_(1)
    bare = cattn.Quantized(served.arguments[cache], None)
    without = {cache: bare} if step.has_scale_blocks else {name: None}
    expect_same_bits(served.run(**without), served.check())


@pytest.mark.parametrize("power", [-90, -20, 20, 90])
def test_bf16_queries_keep_their_range_over_an_fp8_cache(device, power):
    step = Step(device, torch.bfloat16, (70,), (150,), dim=64, cache_dtype=FP8, scales="head")
    served = Served(step)
    scaled = served.run(q=served.arguments["q"] * 2.0**power, scale=2.0**-power / 8)
    served.check(scaled)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 256])
def test_a_long_prefill_reads_each_fp8_block_before_the_next_lands(half, dim):
    """Every multiprocessor is busy, so that shared memory's loads take long."""
    torch.manual_seed(0)
    k, v = torch.randn(2, 192, 16, 8, dim, device="cuda").to(FP8)
    q = torch.randn(1, 3072, 32, dim, device="cuda", dtype=half)
    table = torch.randperm(192, device="cuda")[None]
    first = cattn.cache_attention(q, k, v, 3072, page_table=table)
    for _ in range(200):
        assert torch.equal(cattn.cache_attention(q, k, v, 3072, page_table=table), first)


@pytest.mark.parametrize("queries", [1, 40])
def test_every_fp8_number_is_read_exactly(device, half, queries):
    step = Step(device, half, (queries,), (1,), 1, 1, 256, causal=False, cache_dtype=FP8)
    numbers = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num().to(device)
    q, k, _ = Served(step).draw_tokens()
    out, _ = Served(step, (q, k, numbers[None, None])).run()
    expect_none(out != numbers, "out is not the one value", out, numbers.expand(out.shape))


@pytest.mark.quick
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float16, FP8], ids=str)
@few_and_many
def test_fp32_queries_read_a_narrower_cache_on_the_cpu(batch, cache_dtype):
    step = Step("cpu", torch.float32, **BATCHES[batch], cache_dtype=cache_dtype)
    check_step(step.but(scales="sequence" if cache_dtype == FP8 else None))


def latent_step(device, dtype, heads, queries, **fields):
    """The reference has a copy of the keys for each head."""
    keys = (9, 37, 20) if device == "cpu" else (9, 700, 193)
    return Step(device, dtype, queries, keys, heads, **LATENT, page=64).but(**fields)


@pytest.mark.parametrize("queries", [(1, 1, 1), (2, 2, 2), (4, 1, 3)], ids=str)
@pytest.mark.parametrize("heads", [16, 32, 64, 128])
def test_latent_attention(device, heads, queries):
    check_step(latent_step(device, torch.bfloat16, heads, queries))


LATENT_STEPS = {
    "fp16": {"dtype": torch.float16},
    "pages of 1": {"page": 1},
    "pages of 8": {"page": 8},
    "pages of 48": {"page": 48},
    "pages of 256": {"page": 256},
    "contiguous": {"page": None},
    "left padding": {"k_starts": (5, 37, 64)},
    "prefill": {"queries": (9, 1, 20)},
    "empty sequences": {"queries": (0, 1, 2), "keys": (5, 0, 30)},
    "modifiers": RULES["together"] | {"window": (15, 0)},
    "the model's scale": {"scale": 192**-0.5, "out_dtype": torch.float32},
    "tree": {"tree": 4},
    "fp8": {"cache_dtype": FP8, "scales": "head"},
    "fp8 in blocks": {"cache_dtype": FP8, "scales": 1},
    "values of their own": {"latent": False},
    "narrower": {"dim": 320, "value_dim": 256},
}


@pytest.mark.parametrize("kind", LATENT_STEPS)
@pytest.mark.parametrize("heads", [8, pytest.param(40, marks=pytest.mark.sweep)])
def test_kinds_of_latent_attention(device, heads, kind):
    check_step(latent_step(device, torch.bfloat16, heads, (4, 1, 3)).but(**LATENT_STEPS[kind]))


@pytest.mark.gpu
@pytest.mark.parametrize("values", ["normal", "rising", "sink"])
@pytest.mark.parametrize(("heads", "keys"), [(16, 9001), (32, 4100), (128, 1500)])
def test_a_latent_row_that_is_split(heads, keys, values):
    check_step(latent_step("cuda", torch.bfloat16, heads, (1,), keys=(keys,), values=values))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 32])
def test_more_latent_sequences_than_multiprocessors(heads):
    keys = tuple(1 + 37 * s % 70 for s in range(150))
    check_step(latent_step("cuda", torch.bfloat16, heads, (1,) * len(keys), keys=keys))
