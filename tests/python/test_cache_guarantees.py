"""What a cache may hold where nobody looks, what bad contents do, size, and CUDA graphs."""

import pytest
import torch

import cattn
from harness.accuracy import bits, expect_none, expect_same_bits, naming
from harness.caches import BATCHES, FP8, LATENT, NO_PAGES, Served, Step, check_step, left_padding
from harness.huge import FAR, reserve

few_and_many = pytest.mark.parametrize("batch", ["drafts", "prefill"])
WIDE_LATENT = {"queries": (1, 2, 1, 0), "keys": (9, 70, 41, 5), "heads": 24, **LATENT}
ROUTES = {name: BATCHES[name] for name in ("drafts", "prefill")} | {"latent": WIDE_LATENT}


@pytest.mark.parametrize("page", [1, 3, 16, 256, None])
@few_and_many
def test_unused_rows_and_entries_may_hold_anything(one_target, batch, page):
    check_step(Step(*one_target, **BATCHES[batch], page=page, poison=True))


@pytest.mark.parametrize("page", [1, 16, 64, None])
@pytest.mark.parametrize("rule", [{"window": (45, 0)}, {"chunk": 50}], ids=["window", "chunk"])
@few_and_many
def test_pages_behind_a_window_can_be_freed(one_target, batch, rule, page):
    check_step(Step(*one_target, **BATCHES[batch], **rule, page=page, poison=True))


EXTREME_ROUTES = ROUTES | {"a split row": {"queries": (1,), "keys": (9000,)}}


@pytest.mark.parametrize("scale", [1e8, -1e30])
@pytest.mark.parametrize("route", EXTREME_ROUTES)
def test_huge_scores(device, route, scale):
    check_step(Step(device, torch.bfloat16, **EXTREME_ROUTES[route], scale=scale))


@pytest.mark.parametrize("route", ["drafts", "prefill", "a split row"])
def test_largest_fp16_values_stay_finite(device, route):
    step = Step(device, torch.float16, **EXTREME_ROUTES[route])
    usual = Served(step)
    Served(step, (usual.q, usual.k, usual.v.fill_(65504))).check()


POISONED = {
    "left padding": {"k_starts": left_padding(range(7))},
    "left padding in rows": {"k_starts": left_padding(range(7)), "page": None, "cache_rows": True},
    "padded queries": {"form": "left padded"},
    "between the rows": {"layout": "sliced", "dim": 40, "value_dim": 24},
    "fp8": {"cache_dtype": FP8, "scales": "head", "window": (45, 0)},
    "fp8 in blocks": {"cache_dtype": FP8, "scales": 2, "window": (45, 0)},
    "tree": {"tree": 9},
    "invariant": {"invariant": True, "window": (45, 0)},
    "a split row in a window": {"queries": (3,), "keys": (9000,), "window": (4000, 0)},
    "latent": WIDE_LATENT | {"page": 64},
    "latent in a window": WIDE_LATENT | {"window": (20, 0)},
}


@pytest.mark.parametrize("kind", POISONED)
def test_poison_with_other_features(device, kind):
    check_step(Step(device, torch.bfloat16, **BATCHES["mixed"], poison=True).but(**POISONED[kind]))


@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache"])
@pytest.mark.parametrize("queries", [1, 40])
def test_a_visible_nan_shows_in_its_own_sequence_only(one_target, queries, name):
    served = Served(Step(*one_target, (queries,) * 3, (100, 3000, 50), heads=2, kv_heads=1))
    key = tuple(x[100 + 1777] for x in served.k_places)
    served.arguments[name][1 if name == "q" else key] = torch.nan
    out, _ = served.check(sequences=[0, 2])
    expect_none(~out[1].isnan(), f"out[1] hides the NaN in {name}", out[1])


@pytest.mark.parametrize("route", ROUTES)
def test_the_same_call_gives_the_same_bits(device, route):
    served = Served(Step(device, torch.bfloat16, **ROUTES[route]))
    before = bits(served.arguments["k_cache"]).clone()
    first, *others = [served.call() for _ in range(4)]
    for results in others:
        expect_same_bits(results, first)
    assert torch.equal(bits(served.arguments["k_cache"]), before)


# Each spoils sequence 1 of the arguments.
FAULTS = {
    "a length past the end": ("k_lengths", 1, 10**5),
    "the largest length": ("k_lengths", 1, 2**31 - 1),
    "a negative length": ("k_lengths", 1, -3),
    "a start past the length": ("k_starts", 1, 2**31 - 1),
    "a negative start": ("k_starts", 1, -(2**31)),
    "the page after the last": ("page_table", (1, 1), None),
    **{f"page {page}": ("page_table", (1, 1), page) for page in NO_PAGES[:3]},
    "the row after the last": ("cache_rows", 1, None),
    "a negative row": ("cache_rows", 1, -1),
}


def spoilt(device, route, fault):
    name, place, value = FAULTS[fault]
    step = Step(device, torch.bfloat16, **ROUTES[route])
    if name == "cache_rows":
        step = step.but(page=None, cache_rows=True)
    served = Served(step.but(k_starts=(0,) * len(step.keys)) if name == "k_starts" else step)
    served.arguments[name][place] = len(served.arguments["k_cache"]) if value is None else value
    return served


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_contents_are_an_error_on_the_cpu_and_when_validated(device, fault, monkeypatch):
    monkeypatch.setenv("CATTN_VALIDATE", str(int(device == "cuda")))
    with pytest.raises(ValueError, match=rf"{FAULTS[fault][0]}\[1"):
        spoilt(device, "drafts", fault).call()


@pytest.mark.gpu
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("route", ROUTES)
def test_bad_contents_harm_no_other_sequence(route, fault):
    """All of the cache is finite, and the memory around it is NaN."""
    served = spoilt("cuda", route, fault)
    out, _ = served.used_only(served.check(sequences=[s for s in range(served.count) if s != 1]))
    first = served.step.queries[0]
    own = torch.zeros_like(out, dtype=torch.bool)
    own[first : first + served.step.queries[1]] = True
    expect_none(~out.isfinite() & ~own, "out shows a read from outside the cache", out)
    expect_none(~out.isnan() & own, "the sequence's output looks right", out)


@pytest.mark.gpu
@pytest.mark.parametrize("value", [-(2**31), -1, 10**6, 2**31 - 1])
@pytest.mark.parametrize("route", ROUTES)
def test_bad_offsets_write_nothing_outside(route, value):
    served = Served(Step("cuda", torch.bfloat16, **ROUTES[route], form="packed"))
    served.arguments["q_offsets"][2] = value
    served.run()


@pytest.mark.gpu
def test_validation_accepts_what_is_unused(monkeypatch):
    monkeypatch.setenv("CATTN_VALIDATE", "1")
    step = Step("cuda", torch.bfloat16, **BATCHES["mixed"], window=(45, 0), poison=True)
    check_step(step.but(cache_dtype=FP8, scales="sequence"))


@pytest.mark.parametrize("value", [0.0, -1.0, torch.inf, torch.nan])
def test_a_bad_scale_is_an_error_likewise(device, value, monkeypatch):
    monkeypatch.setenv("CATTN_VALIDATE", str(int(device == "cuda")))
    served = Served(Step(device, torch.bfloat16, (1,), (9,), cache_dtype=FP8, scales="head"))
    served.arguments["v_scale"][1] = value
    with pytest.raises(ValueError, match=r"v_scale\[0, 1\]"):
        served.call()


@pytest.mark.alone
@pytest.mark.parametrize("page", [16, None])
@pytest.mark.parametrize("route", ROUTES)
def test_a_cache_of_more_than_2_to_the_32_elements(device, route, page):
    """K and V alternate in it, page by page. The tokens get there by an append to their slots."""
    served = Served(Step(device, torch.bfloat16, **ROUTES[route], page=page, cache_rows=not page))
    given, step = served.arguments, served.step
    pages, *shape = given["k_cache"].shape
    count = FAR // (2 * torch.Size(shape).numel())
    memory = reserve(FAR, device)[: count * 2 * torch.Size(shape).numel()].view(count, 2, *shape)
    given["k_cache"] = memory[:, 0]
    given["v_cache"] = memory[:, 0, ..., : step.value_dim] if step.latent else memory[:, 1]
    far = served.integers([count - 1 - i * (count // pages) for i in range(pages)])
    table = "page_table" if page else "cache_rows"
    given[table] = far[given[table]]
    slots = far[served.k_places[0]] * shape[0] + served.integers(served.k_places[1])
    k, v = served.k.bfloat16(), None if step.latent else served.v.bfloat16()
    cattn.append(
        given["k_cache"], given["v_cache"], k, v, slots=slots.where(served.seen.to(device), -1)
    )
    served.check()


def lengths(queries, keys, tokens):
    return {"queries": queries, "keys": keys, "tail": tokens - sum(queries), "form": "packed"}


REPLAYS = {
    "decode": [
        {"queries": (1,) * 4, "keys": keys}
        for keys in [(1, 1, 1, 1), (3000, 5, 70, 0), (2999, 3000, 2500, 2048), (17, 16, 1, 2100)]
    ],
    "mixed": [
        lengths((1, 1, 1, 1), (9, 9, 9, 9), 200),
        lengths((1, 190, 4, 0), (3000, 700, 64, 5), 200),
        lengths((0, 0, 0, 0), (0, 0, 0, 0), 200),
        lengths((50, 50, 50, 50), (50, 51, 1000, 333), 200),
        lengths((2, 1, 8, 3), (2900, 1, 800, 3), 200),
    ],
    "latent": [
        lengths(queries, keys, 6) | LATENT | {"heads": 32, "page": 64, "room": 1000}
        for queries, keys in [((1, 1), (1, 1)), ((1, 4), (1000, 70)), ((0, 2), (0, 513))]
    ],
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        *((kind, {}) for kind in REPLAYS),
        ("decode", {"page": None}),
        ("decode", {"cache_dtype": FP8, "scales": "sequence"}),
        ("mixed", {"page": 3, "tree": 8, "window": (500, 0), "sinks": True}),
    ],
    ids=str,
)
def test_a_graph_follows_the_lengths_and_pages(kind, fields):
    base = Step("cuda", torch.bfloat16, (), (), room=3000, poison=True, **fields)
    steps = [base.but(**replay, seed=seed) for seed, replay in enumerate(REPLAYS[kind])]
    captured = Served(steps[0])
    captured.call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = captured.call()
    for step in [*steps[1:], steps[0]]:
        served = Served(step)
        for name, held in captured.arguments.items():
            if isinstance(held, torch.Tensor):
                bits(held).copy_(bits(served.arguments[name]))
        for result in results:
            result.fill_(torch.nan)
        graph.replay()
        served.check(results)


@pytest.mark.gpu
@pytest.mark.parametrize("fields", [{}, {"page": None}, LATENT | {"heads": 32}], ids=str)
@pytest.mark.parametrize("sequences", [3, 70])
def test_lengths_that_change_after_the_kernel_has_started(sequences, fields):
    """On Hopper a decode starts while cattn's earlier kernels still run. Here a slow one holds
    back an append, whose one row is the bits of the true lengths."""
    keys = tuple(300 - 4 * sequence for sequence in range(sequences))
    served = Served(Step("cuda", torch.bfloat16, (1,) * sequences, keys, **fields))
    true = served.arguments["k_lengths"]
    stale, one = torch.full_like(true, 40), torch.ones_like(true[:1])
    row, new = (x.view(torch.float32).view(1, 1, 1, -1) for x in (stale, true))
    slow = torch.zeros(1, 2**18, 1, 64, dtype=torch.bfloat16, device="cuda")
    for _ in range(2):  # the first loads the kernels, which waits
        stale.fill_(40)
        cattn.attention(slow[:, :64], slow, slow)
        cattn.append(row, None, new, None, one)
        results = served.call(k_lengths=stale)
    assert torch.equal(stale, true)
    served.check(results)


@pytest.mark.gpu
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_a_graph_of_a_whole_step_runs_back_to_back(index_dtype):
    """Each step's query and new key are the output of the step before, and nothing waits."""
    step = Step("cuda", torch.bfloat16, (1,) * 3, (2000,) * 3, kv_heads=4)
    angles = torch.outer(torch.arange(2000.0), 0.9 ** torch.arange(16.0)).cuda()
    rotary = cattn.Rotary(angles.cos(), angles.sin())

    def begin():
        given = Served(step).arguments
        given["k_lengths"] = torch.tensor([0, 15, 1900], dtype=index_dtype, device="cuda")

        def advance():
            given["k_lengths"] += 1
            x = given["q"]
            x += cattn.cache_attention(**given, k=x, v=-x, rotary=rotary)

        return given, advance

    (waited, advance), (replayed, captured) = begin(), begin()
    for _ in range(40):
        advance()
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(4):
            captured()
    for _ in range(10):
        graph.replay()
    assert waited["q"].isfinite().all()
    for name in ("q", "k_cache", "v_cache"):
        with naming(name):
            expect_same_bits([replayed[name]], [waited[name]])


@pytest.mark.gpu
def test_two_streams_decode_at_once():
    steps = [Step("cuda", torch.bfloat16, (1, 2), (9000, 300), seed=seed) for seed in range(2)]
    jobs = [(torch.cuda.Stream(), Served(step), []) for step in steps]
    torch.cuda.synchronize()
    for _ in range(20):
        for stream, served, results in jobs:
            with torch.cuda.stream(stream):
                results.append(served.call())
    torch.cuda.synchronize()
    for _, served, results in jobs:
        wanted = served.check()
        for got in results:
            expect_same_bits(got, wanted)
