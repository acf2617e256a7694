"""The row maximum, the key totals and the chosen queries' weights against the accuracy rule."""

import pytest
import torch

import cattn
from harness import fp8
from harness.accuracy import bits
from harness.caches import BATCHES, FP8, LATENT, Step, left_padding
from harness.cases import CORNERS, HARD_VALUES, KINDS, Case, packing
from harness.modifiers import OPTIONS, TOGETHER, Pattern
from harness.reference import Side
from harness.statistics import (
    asking_for_all,
    check_statistics,
    check_step_statistics,
    find_statistics,
    some_queries,
)
from oracle import quant_blocks


@pytest.mark.quick
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(target, kind):
    check_statistics(Case(*target, **KINDS[kind]))


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(target, option):
    check_statistics(Case(*target, keys=328, **OPTIONS[option]))


@pytest.mark.parametrize("kind", ["padded", "packed"])
def test_all_options_in_ragged_batches(one_target, kind):
    check_statistics(Case(*one_target, **KINDS[kind], **TOGETHER))


@pytest.mark.parametrize(("dim", "value_dim"), [(8, 8), (128, 128), (192, 128), (576, 512)])
def test_head_dimensions(target, dim, value_dim):
    check_statistics(Case(*target, batch=1, dim=dim, value_dim=value_dim, causal=True))


@pytest.mark.parametrize(("heads", "kv_heads", "queries"), [(3, 3, 1), (14, 2, 5), (32, 1, 77)])
def test_head_groups(one_target, heads, kv_heads, queries):
    check_statistics(Case(*one_target, 1, queries, 200, heads, kv_heads, **TOGETHER))


def test_short_sequences(target):
    check_statistics(Case(*target, causal=True, **packing([5, 30, 1, 17, 64, 9] * 4)))


@pytest.mark.parametrize("corner", CORNERS)
def test_corners(one_target, corner):
    check_statistics(Case(*one_target, heads=2, dim=32, sinks=Pattern(), **CORNERS[corner]))


@pytest.mark.parametrize("values", [*HARD_VALUES, "low", "high"])
def test_hard_values(target, values):
    """A running maximum that may lag behind the scores is not their maximum."""
    check_statistics(Case(*target, batch=1, keys=600, values=values))


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_scales(one_target, scale):
    check_statistics(Case(*one_target, batch=1, scale=scale, dim=16))


@pytest.mark.parametrize("queries", [2, 70])
def test_split_long_rows(target, queries):
    check_statistics(Case(*target, 1, queries, 20000, 2, 1, dim=32, causal=True))


@pytest.mark.parametrize("queries", [[], [-150, 149], list(range(150))], ids=len)
def test_choices_of_queries(one_target, queries):
    check_statistics(Case(*one_target, batch=1), queries=queries)


def test_rows_that_a_large_bias_hides_share_their_weight(target):
    bias = torch.zeros(1, 1, 150, 333, device=target[0])
    bias[:, :, ::3] = -1e9
    case = Case(*target, bias=bias)
    q, k, v = case.inputs()
    q[:, ::3] = 0
    *_, key_totals, weights = check_statistics(case, [q, k, v], [0, 3])
    torch.testing.assert_close(weights, torch.full_like(weights, 1 / 333), rtol=1e-5, atol=0)
    torch.testing.assert_close(
        key_totals.sum(-1).cpu(), torch.full((2, 2), 300.0), rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("kind", ["padded", "packed"])
def test_nan_in_padding_has_no_effect(target, kind):
    case = Case(*target, **KINDS[kind])
    q, k, v = inputs = case.inputs()
    queries, keys = Side(q, case.q_offsets, case.q_lengths), Side(k, case.k_offsets, case.k_lengths)
    all_sequences = range(case.scores_shape[0])
    sides = (queries, q), (keys, k), (keys, v)
    poisoned = [side.poison(x, all_sequences, torch.nan) for side, x in sides]
    results = find_statistics(case, poisoned, some_queries(case.queries))
    check_statistics(case, inputs, results=results)


def test_fp8_queries(device):
    case = Case(device, torch.bfloat16, batch=1, causal=True)
    quantized, exact = fp8.narrow_inputs(case, 1)
    chosen = some_queries(case.queries)
    results = cattn.attention(*quantized, causal=True, return_lse=True, **asking_for_all(chosen))
    check_statistics(case, exact, chosen, results, dequantized=True)


def test_threads_change_no_bit():
    case = Case("cpu", torch.float32, 1, 300, 2500, dim=16, **TOGETHER)
    inputs, threads, found = case.inputs(), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(find_statistics(case, inputs, [5, 299]))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(bits(x), bits(y)) for x, y in zip(*found, strict=True))


@pytest.mark.parametrize(("queries", "keys"), [(150, 333), (1, 333), (1, 20000)])
def test_the_row_maximum_beside_values_near_the_largest_float(queries, keys):
    q, k, v = Case("cpu", torch.float32, 1, queries, keys).inputs()
    _, row_max = cattn.attention(q, k, torch.full_like(v, 1e38), return_row_max=True)
    assert torch.equal(row_max, cattn.attention(q, k, v, return_row_max=True)[1])


# ---- Caches ----

STEPS = {
    "contiguous": {"page": None, "form": "left padded"},
    "cache rows": {"page": None, "cache_rows": True, "window": (50, 0)},
    "pages of one row": {"page": 1, "form": "padded"},
    "left padding": {"k_starts": left_padding(BATCHES["mixed"]["keys"]), "chunk": 100},
    "modifiers": {"softcap": 3.0, "alibi": "sequence", "sinks": True},
    "masks": {"mask": Pattern("tiles"), "bias": Pattern()},
    "tree": {"tree": 9},
    "invariant": {"invariant": True},
    "latent": LATENT,
}


@pytest.mark.parametrize("batch", BATCHES)
def test_paged_caches(target, batch):
    check_step_statistics(Step(*target, **BATCHES[batch], poison=True))


@pytest.mark.parametrize("name", STEPS)
def test_each_kind_of_cache(one_target, name):
    check_step_statistics(Step(*one_target, **BATCHES["mixed"], **STEPS[name], poison=True))


@pytest.mark.parametrize("scales", ["sequence", "page", 4])
@pytest.mark.parametrize("batch", ["decode", "mixed"])
def test_fp8_caches(device, batch, scales):
    fields = {"cache_dtype": FP8, "scales": scales, "poison": True}
    check_step_statistics(Step(device, torch.bfloat16, **BATCHES[batch], **fields))


@pytest.mark.parametrize("queries", [1, 90])
def test_rows_of_a_cache_that_a_large_bias_hides_share_their_weight(target, queries):
    q, k, v = Case(*target, 1, queries, 640).inputs()
    pages = [x.view(40, 16, *x.shape[2:]) for x in (k, v)]
    options = {
        "page_table": torch.arange(40, device=q.device)[None],
        "bias": torch.full((640,), -1e9, device=q.device),
    }
    _, weights = cattn.cache_attention(0 * q, *pages, 640, return_weights=[-1], **options)
    torch.testing.assert_close(weights, torch.full_like(weights, 1 / 640), rtol=1e-5, atol=0)


def test_fp8_queries_on_a_cache(device):
    step = Step(device, torch.bfloat16, **BATCHES["mixed"], cache_dtype=FP8, scales="head")
    check_step_statistics(fp8.ServedInFp8(step))


def test_a_long_cache(target):
    check_step_statistics(Step(*target, (1, 2), (30000, 9), page=64, dim=32))


@pytest.mark.parametrize(("format", "block_bytes"), [("q8_0", 34), ("q4_0", 18)])
def test_quantized_blocks(format, block_bytes):
    """One-hot queries read the cache back, as the logarithms of their weights."""
    k = Case("cpu", torch.float32, 1, keys=200, kv_heads=1, dim=32).inputs()[1]
    cache = cattn.QuantBlocks(torch.zeros(1, 200, 1, block_bytes, dtype=torch.uint8), format)
    cattn.append(cache, cache, k, None, [200])
    q = torch.eye(32)[None, :, None]
    out, totals, weights = cattn.cache_attention(
        q, cache, cache, 200, causal=False, scale=1, return_key_totals=True,
        return_weights=range(32),
    )  # fmt: skip
    held = quant_blocks.dequantize(cache.data, format)[0, :, 0].float()
    torch.testing.assert_close(weights[0, 0], held.T.softmax(-1))
    torch.testing.assert_close(totals[0, 0], weights[0, 0].sum(0))
    torch.testing.assert_close(out[0, :, 0], weights[0, 0] @ held)


def test_a_step_weighs_its_rotated_queries_and_appends_once(device):
    q, k, v = Case(device, torch.float32, 1, 3, 40, dim=32).inputs()
    angles = torch.rand(40, 16, device=device) * 6
    rotary = cattn.Rotary(angles.cos(), angles.sin())
    caches = k.clone(), v.clone()
    _, totals, weights = cattn.cache_attention(
        q, *caches, 40, k=k[:, -3:], v=v[:, -3:], rotary=rotary, return_key_totals=True,
        return_weights=[0, 1, 2],
    )  # fmt: skip

    def rotated(x):
        (a, b), cos, sin = x.chunk(2, -1), rotary.cos[-3:, None], rotary.sin[-3:, None]
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    torch.testing.assert_close(caches[0][:, -3:], rotated(k[:, -3:]))
    wanted = cattn.attention(
        rotated(q), *caches, causal=True, return_key_totals=True, return_weights=[0, 1, 2]
    )
    torch.testing.assert_close((totals, weights), wanted[1:])
