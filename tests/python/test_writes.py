"""Calls that write in place do so under a compiler too: to the caller's memory, for any views."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import cattn
from harness.accuracy import expect_same_bits
from harness.calls import watch
from harness.stand_ins import fa2
from harness.training import frugal_inductor

pytestmark = pytest.mark.usefixtures("fresh_compiler")

LAYERS, PAGE, HEADS, DIM = 3, 8, 2, 64

# From the number of pages to a pool's shape, and from a layer of it to k_cache and v_cache.
POOLS = {
    "stacked": (lambda pages: (2, pages, PAGE, HEADS, DIM), lambda x: (x[0], x[1])),
    "interleaved": (lambda pages: (pages, 2, PAGE, HEADS, DIM), lambda x: (x[:, 0], x[:, 1])),
    "latent": (lambda pages: (pages, PAGE, HEADS, DIM), lambda x: (x, x[..., :32])),
}


def draw_step(device, with_v=True):
    q, k, v = torch.randn(3, 2, 1, HEADS, DIM, device=device).bfloat16()
    table = torch.tensor([[4, 1], [0, 3]], dtype=torch.int32, device=device)
    lengths = torch.tensor([11, 5], dtype=torch.int32, device=device)
    new = {"k": k.clone(), "v": v.clone() if with_v else None}
    return {"q": q.clone(), "k_lengths": lengths, "page_table": table, **new}


def step(k_cache, v_cache, given):
    return cattn.cache_attention(k_cache=k_cache, v_cache=v_cache, **given)


@pytest.mark.patience(150)
@pytest.mark.parametrize(
    ("pool", "is_sliced_inside", "dynamic"),
    [
        ("stacked", False, None),
        ("stacked", True, True),
        ("interleaved", False, None),
        ("interleaved", True, None),
        ("latent", False, True),
        ("latent", True, True),
    ],
)
def test_a_compiled_step_is_eagers_for_any_views(
    device, pool, is_sliced_inside, dynamic, monkeypatch
):
    shape, split = POOLS[pool]
    inside = torch.compile(
        lambda layer, given: step(*split(layer), given), fullgraph=True, dynamic=dynamic
    )
    outside = torch.compile(step, fullgraph=True, dynamic=dynamic)
    calls = watch(monkeypatch, "forward", "append")
    for pages, layer in [(5, 1), (5, 2), (7, 1)]:
        ours = torch.randn(LAYERS, *shape(pages), device=device).bfloat16()
        eager, given = ours.clone(), draw_step(device, pool != "latent")
        wanted, caches = step(*split(eager[layer]), given), split(ours[layer])
        calls.clear()
        with frugal_inductor():
            out = inside(ours[layer], given) if is_sliced_inside else outside(*caches, given)
        expect_same_bits([out, ours], [wanted, eager])
        (call,) = calls  # one call of the library, on the pool itself
        for name, cache in zip(("k_cache", "v_cache"), caches, strict=True):
            assert call[name].data_ptr() == cache.data_ptr()


@pytest.mark.patience(150)
def test_a_compiled_model_keeps_the_order_of_its_reads_and_writes(device, monkeypatch):
    """Its scales are views of one tensor too, and it has the layers of one pool."""

    def model(pool, scales, given):
        results = [2 * scales]
        for layer in range(2):
            caches = [cattn.Quantized(pool[layer, i], scales[layer, i], 1) for i in range(2)]
            places = {"k_lengths": given["k_lengths"], "page_table": given["page_table"]}
            if layer:
                cattn.append(*caches, given["k"], given["v"], **places)
                results.append(cattn.cache_attention(given["q"], *caches, **places))
            else:
                results.append(step(*caches, given))
            results.append(2 * scales)
        return results

    pool = torch.randn(2, 2, 5, PAGE, HEADS, DIM, device=device).to(torch.float8_e4m3fn)
    ours = [pool, torch.rand(2, 2, 5, HEADS, PAGE, device=device) + 0.5]
    eager, given = [x.clone() for x in ours], draw_step(device)
    wanted, appends = model(*eager, given), watch(monkeypatch, "append")
    with frugal_inductor():
        results = torch.compile(model, fullgraph=True, dynamic=True)(*ours, given)
    expect_same_bits([*results, *ours], [*wanted, *eager])
    assert appends[0]["v_cache"].data_ptr() == pool[1, 1].data_ptr()


@pytest.mark.patience(150)
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_step_that_keeps_old_contents(device, dynamic):
    """Inductor drops such a clone, and writes a copy of the cache instead."""

    def run(k_cache, v_cache, given):
        before = [x.clone() for x in (k_cache, v_cache)]
        return step(k_cache, v_cache, given), before[0] - k_cache, before[1] - v_cache

    ours = torch.randn(LAYERS, 2, 5, HEADS, PAGE, DIM, device=device).bfloat16().transpose(3, 4)
    eager, given = ours.clone(), draw_step(device)
    with frugal_inductor():
        results = torch.compile(run, fullgraph=True, dynamic=dynamic)(*ours[1], given)
    expect_same_bits([*results, ours], [*run(*eager[1], given), eager])


@pytest.mark.patience(150)
def test_the_stand_in_compiles_in_inference_mode():
    def run(k_cache, v_cache, given):
        places = {"cache_seqlens": given["k_lengths"], "block_table": given["page_table"]}
        return fa2.flash_attn_with_kvcache(
            given["q"], k_cache, v_cache, given["k"], given["v"], **places
        )

    with torch.inference_mode(), frugal_inductor():
        ours, given = torch.randn(2, 5, PAGE, HEADS, DIM).bfloat16(), draw_step("cpu")
        eager, compiled = ours.clone(), torch.compile(run, fullgraph=True, dynamic=True)
        expect_same_bits([compiled(*ours, given), ours], [run(*eager, given), eager])


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("pool", POOLS)
def test_an_exported_step_is_eagers(pool, decomposed):
    shape, split = POOLS[pool]

    class Step(torch.nn.Module):
        def forward(self, layers, given):
            return step(*split(layers[1]), given)

    ours, given = torch.randn(LAYERS, *shape(5)).bfloat16(), draw_step("cpu", pool != "latent")
    eager = ours.clone()
    program = torch.export.export(Step(), (ours.clone(), given))
    program = program.run_decompositions() if decomposed else program
    expect_same_bits([program.module()(ours, given), ours], [Step()(eager, given), eager])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_step_refuses_a_missing_v(backend):
    """v_cache has the strides of a view of k_cache's columns, but is none."""
    pool = torch.zeros(2, 5, PAGE, HEADS, DIM, dtype=torch.bfloat16)
    compiled = torch.compile(step, backend=backend, fullgraph=True)
    with frugal_inductor(), pytest.raises(ValueError, match=r"^v is absent"):
        compiled(pool[0], pool[1, ..., :32], draw_step("cpu", with_v=False))
    assert not pool.any()


def test_a_compiled_step_judges_one_length_for_all(device):
    pool = torch.zeros(2, 5, PAGE, HEADS, DIM, dtype=torch.bfloat16, device=device)
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    given = draw_step(device)
    expect_same_bits(*([run(*pool.clone(), given | {"k_lengths": 9})] for run in (compiled, step)))
    for run in (compiled, step):
        with pytest.raises(ValueError, match=r"^k_lengths\[0\] is 17"):
            run(*pool, given | {"k_lengths": 17})
    assert not pool.any()


@pytest.mark.parametrize("form", [list, torch.tensor], ids=["list", "on the host"])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("k_lengths", [11, 17]),
        ("k_starts", [0, -1]),
        ("q_lengths", [1, 2]),
        ("page_table", [[4, 5], [0, 3]]),
        ("slots", [[3], [40]]),
        ("positions", [[0], [20]]),
    ],
)
def test_indices_that_the_host_knows_are_judged_there(device, name, values, form):
    pool = torch.zeros(2, 5, PAGE, HEADS, DIM, dtype=torch.bfloat16, device=device)
    given = draw_step(device) | {"rotary": cattn.Rotary(*torch.ones(2, 20, 4, device=device))}
    given |= {"k_lengths": [11, 5], "page_table": [[4, 1], [0, 3]], name: form(values)}
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        step(*pool, given)
    q, lengths = given.pop("q"), given.pop("q_lengths", None)
    with pytest.raises(ValueError, match=rf"^{name.removeprefix('q_')}\b"):
        cattn.append(*pool, lengths=lengths, **given)
    assert not pool.any()
    if name in ("k_lengths", "k_starts", "q_lengths"):
        keys, options = pool[0, :2].repeat(1, 2, 1, 1), {name: form(values)}
        out, lse = cattn.attention(q, keys, keys, return_lse=True)
        with pytest.raises(ValueError, match=rf"^{name}\["):
            cattn.attention(q.requires_grad_(), keys, keys, **options)
        with pytest.raises(ValueError, match=rf"^{name}\["):
            cattn.attention_backward(out, q.detach(), keys, keys, out, lse, **options)


def test_offsets_that_the_host_knows_are_judged_there(device):
    x = torch.ones(8, HEADS, DIM, dtype=torch.bfloat16, device=device)
    for run in (cattn.packed_attention, torch.compile(cattn.packed_attention, backend="aot_eager")):
        with pytest.raises(ValueError, match=r"^q_offsets\[2\] is 9"):
            run(x, x, x, [0, 3, 9])


def test_int64_indices_are_read_in_place(device, monkeypatch):
    pool, given = torch.randn(2, 5, PAGE, HEADS, DIM, device=device).bfloat16(), draw_step(device)
    given |= {"slots": torch.tensor([[10], [4]], dtype=torch.int32, device=device)}
    wanted, calls = step(*pool.clone(), given), watch(monkeypatch, "forward_if_plain")
    wide = {name: given[name].long() for name in ("k_lengths", "page_table", "slots")}
    expect_same_bits([step(*pool, given | wide)], [wanted])
    assert all(calls[0][name] is x for name, x in wide.items())


def each_forward_call(device):
    """Functions of q and the options."""
    k, v = torch.randn(2, 2, PAGE, HEADS, DIM, device=device).bfloat16()
    new = {"k": k[:, :3].clone(), "v": v[:, :3].clone()}
    return {
        "dense": lambda q, **x: cattn.attention(q, k, v, causal=True, **x),
        "packed": lambda q, out=None, **x: cattn.packed_attention(
            q[0], k[0], v[0], [0, 1, 3], [0, 5, 8], out=out if out is None else out[0], **x
        ),
        "fp8": lambda q, **x: cattn.attention(*cattn.quantize(q, k, v), **x),
        "cache": lambda q, **x: cattn.cache_attention(q, k, v, 7, **x),
        "step": lambda q, **x: cattn.cache_attention(q, k.clone(), v.clone(), 7, **new, **x),
    }


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("call", ["dense", "packed", "fp8", "cache", "step"])
def test_out(device, call, compiled):
    attend, q = (
        each_forward_call(device)[call],
        torch.randn(2, 3, HEADS, DIM, device=device).bfloat16(),
    )
    run = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    for dtype in (torch.bfloat16, torch.float32):
        both = torch.zeros(2, 3, 2, HEADS, DIM, dtype=dtype, device=device)
        out, lse = run(q, out=both[:, :, 1], return_lse=True)
        expect_same_bits([out, lse], attend(q, out_dtype=dtype, return_lse=True))
        assert out.data_ptr() == both[:, :, 1].data_ptr() and not both[:, :, 0].any()


def test_out_in_numpy():
    q, k, v, out = torch.randn(4, 2, 3, HEADS, DIM).numpy()
    assert cattn.attention(q, k, v, out=out) is out and (out == cattn.attention(q, k, v)).all()
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out must be writable"):
        cattn.attention(q, k, v, out=out)


@pytest.mark.parametrize("convert", [torch.from_numpy, np.asarray])
def test_a_huge_unsigned_slot_does_not_wrap_around_to_a_skip(convert):
    cache, k = convert(np.zeros((2, 4, 1, 8), np.float32)), convert(np.ones((1, 1, 8), np.float32))
    with pytest.raises(ValueError, match=r"slots\[0\] is"):
        cattn.append(cache, None, k, None, slots=convert(np.array([2**64 - 1], np.uint64)))


def test_a_page_table_of_one_axis_is_told_its_axes():
    x = torch.ones(2, 1, 1, 8)
    with pytest.raises(ValueError, match=r"it must be \[sequences, pages\]$"):
        cattn.cache_attention(x, x, x, 1, page_table=[0, 1])


def test_out_cannot_be_a_negated_view():
    x = torch.ones(1, 2, 1, 8)
    with pytest.raises(ValueError, match="out is a negated view"):
        cattn.attention(x, x, x, out=torch._neg_view(torch.empty_like(x)))


def test_a_gradient_may_go_to_a_negated_view():
    dout, q, k, v, dq = torch.randn(5, 1, 3, 1, 8)
    saved = q, k, v, *cattn.attention(q, k, v, return_lse=True)
    cattn.attention_backward(dout, *saved, dq=torch._neg_view(dq))
    assert torch.equal(-dq, cattn.attention_backward(dout, *saved)[0])


def test_what_out_cannot_be():
    q, k, v, out = (x.clone() for x in torch.randn(4, 2, 3, HEADS, DIM))
    for error, message, options in [
        (ValueError, "out overlaps q", {"out": q}),
        (ValueError, "out has shape", {"out": out[:1]}),
        (ValueError, "out is fp16", {"out": out.half()}),
        (TypeError, "out_dtype is", {"out": out, "out_dtype": torch.float16}),
        (
            NotImplementedError,
            "bias requires a gradient",
            {"out": out, "bias": torch.ones(3, requires_grad=True)},
        ),
    ]:
        with pytest.raises(error, match=message):
            cattn.attention(q, k, v, **options)
    loss = (out * torch.ones(1, requires_grad=True)).sum()
    cattn.attention(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_gradients_may_not_overlap(backend):
    def run(q, out, lse, packed):
        cattn.attention_backward(out, q, q, q, out, lse, dk=packed[:, :3], dv=packed[:, 2:])

    q = torch.randn(2, 3, HEADS, DIM)
    results, packed = cattn.attention(q, q, q, return_lse=True), torch.zeros(2, 5, HEADS, DIM)
    with frugal_inductor(), pytest.raises(ValueError, match=r"d[kv] overlaps d[kv]"):
        torch.compile(run, backend=backend, fullgraph=True)(q, *results, packed)
    assert not packed.any()


FITTED = {
    "as it is": lambda x: x,
    "sliced": lambda x: x._replace(data=x.data[:5], scale=x.scale[:5]),
    "a pytree": lambda x: tree_map_only(torch.Tensor, torch.clone, x),
}


@pytest.mark.parametrize("change", FITTED)
@pytest.mark.parametrize("block", [4, None])
def test_no_append_to_scales_that_have_no_room(block, change):
    pool, given = torch.full((2, 6, PAGE, HEADS, DIM), 0.01), draw_step("cpu")
    caches = [FITTED[change](cattn.quantize(x, block=block)) for x in pool]
    before = [x.data.clone() for x in caches]
    for call in [
        lambda: step(*caches, given),
        lambda: torch.compile(step, backend="eager")(*caches, given),
        lambda: cattn.append(*caches, given["k"], given["v"], slots=[[0], [1]]),
    ]:
        with pytest.raises(
            ValueError, match=f"^k_cache was quantized with block={block}, .* block=1"
        ):
            call()
    expect_same_bits([x.data for x in caches], before)
    chosen = [cattn.Quantized(x.data, x.scale, x.block) for x in caches]
    step(*chosen, given)
    assert chosen[0].data[1, 2].float().abs().max() == 448


@pytest.mark.parametrize("name", ["mask", "bias", "block_mask", "summary"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_cache_takes_masks_and_biases(device, name, compiled):
    q, k, v = torch.randn(3, 2, 70, HEADS, DIM, device=device).bfloat16()
    bias = torch.randn(2, 1, 5, 70, device=device)
    options = {
        "mask": {"mask": bias > 0},
        "bias": {"bias": bias},
        "block_mask": {"block_mask": cattn.BlockMask(bias[..., :9] > 0, (1, 8))},
        "summary": {"mask": cattn.summarize(bias > 0)},
    }[name]
    attend = cattn.cache_attention
    attend = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    wanted = cattn.attention(q[:, :5], k, v, k_lengths=[70, 41], causal=True, **options)
    got = attend(q[:, :5], k, v, [70, 41], **options)
    torch.testing.assert_close(got, wanted, atol=2e-2, rtol=2e-2)
