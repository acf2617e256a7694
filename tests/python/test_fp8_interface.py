"""FP8 from Python: NumPy, compilers, and refusals."""

import ml_dtypes
import numpy as np
import pytest
import torch

import cattn
import cattn.ops
from harness.accuracy import relative_l2
from harness.caches import FP8
from harness.cases import Case
from harness.reference import Reference

CASE = Case("cpu", torch.bfloat16, queries=40, keys=40, dim=32)


def as_numpy(x):
    return x.float().numpy().astype(getattr(ml_dtypes, str(x.dtype)[6:], np.float32))


def all_three(q, k, v, cache, offsets):
    """Dense, packed and from a cache."""
    dense = cattn.attention(*cattn.quantize(q, k, v, rotate=True, block=16), causal=True, softcap=9)
    packed, lse = cattn.packed_attention(
        *cattn.quantize(q[0], k[0], v[0]), offsets, return_lse=True
    )
    in_blocks = cattn.quantize(q, k, v, rotate=True, block=16)
    return (
        dense,
        cattn.cache_attention(*in_blocks, 33),
        cattn.attention(*cattn.quantize(q, k, v, block=None)),
        packed,
        lse,
        cattn.cache_attention(cattn.quantize(q), cache, cache, 33, k_scale=0.5),
    )


def arguments(device="cpu"):
    q, k, v = CASE.but(device=device).inputs()
    return q, k, v, k.to(FP8), torch.tensor([0, 7, 40], dtype=torch.int32, device=device)


def test_numpy_gives_the_same_bits():
    *arrays, offsets = arguments()
    got = all_three(*map(as_numpy, arrays), offsets.numpy())
    for array, tensor in zip(got, all_three(*arguments()), strict=True):
        assert array.dtype == as_numpy(tensor).dtype and (array == as_numpy(tensor)).all()


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled(device):
    compiled = torch.compile(all_three, fullgraph=True, dynamic=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(*arguments(device)), all_three(*arguments(device))))


def test_the_operators(device):
    q, k, v, cache, _ = arguments(device)
    flat = [part for x in cattn.quantize(q, k, v, block=8) for part in x[:3]]
    rest = [None] * 14 + [True, None, None, None, None, False]
    for operator, given in [
        (cattn.ops.quantize, (q, 8, True)),
        (cattn.ops.attention_fp8, (*flat, torch.float16)),
        (cattn.ops.cache_attention_fp8, (*flat[:3], torch.bfloat16, cache, cache, *rest)),
    ]:  # test_schema compares inputs in a way that FP8 lacks
        torch.library.opcheck(operator, given, test_utils=["test_faketensor"])


def test_the_output_has_the_dtype_that_q_stands_for():
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        quantized = cattn.quantize(*CASE.but(dtype=dtype).inputs())
        assert cattn.attention(*quantized).dtype == dtype
    bare = [cattn.Quantized(x.to(FP8)) for x in CASE.inputs()]
    assert cattn.attention(*bare).dtype == torch.bfloat16
    assert cattn.attention(*bare, out_dtype=torch.float32).dtype == torch.float32


def test_the_plan_counts_the_widened_inputs():
    inputs = CASE.inputs()
    more = (
        cattn.plan(*cattn.quantize(*inputs)).workspace_bytes - cattn.plan(*inputs).workspace_bytes
    )
    assert more == sum(x.nbytes for x in inputs)


def test_refusals_of_attention():
    q, k, v = cattn.quantize(*CASE.inputs())
    turned = cattn.quantize(*CASE.inputs(), rotate=True)
    blocked = cattn.quantize(*CASE.inputs(), block=8)
    learned = q.scale.clone().requires_grad_()
    for kind, message, given, options in [
        (TypeError, "goes in a cattn.Quantized", (q.data, k.data, v.data), {}),
        (TypeError, "k is a torch.Tensor", (q, k.data, v), {}),
        (TypeError, "k is a cattn.Quantized", (CASE.inputs()[0], k, v), {}),
        (TypeError, "v.data has dtype", (q, k, v._replace(data=v.data.half())), {}),
        (TypeError, "q.scale has dtype", (q._replace(scale=q.scale.half()), k, v), {}),
        (TypeError, "q.dtype is", (q._replace(dtype=FP8), k, v), {}),
        (TypeError, "v.dtype is", (q, k, v._replace(dtype=torch.float16)), {}),
        (TypeError, "out_dtype", (q, k, v), {"out_dtype": torch.float16}),
        (ValueError, "rotated alike", (turned[0], k, v), {}),
        (ValueError, "rotated alike", (*turned[:2], turned[1]), {}),
        (ValueError, "must have the same", (blocked[0], k, v), {}),
        (
            ValueError,
            r"k.scale has shape .* \[2, 2, 40\]",
            (q, blocked[1]._replace(block=1), v),
            {},
        ),
        (ValueError, "without a block", (q._replace(block=None), k, v), {}),
        (ValueError, "q_scale has shape", (cattn.Quantized(q.data, torch.ones(3)), k, v), {}),
        (ValueError, r"v_scale\[0, 0, 0\] is -", (q, k, v._replace(scale=-v.scale)), {}),
        (ValueError, "k.scale is 0", (q, cattn.Quantized(k.data, 0.0), v), {}),
        (NotImplementedError, "invariant", (q, k, v), {"invariant": True}),
        (NotImplementedError, "requires a gradient", (q._replace(scale=learned), k, v), {}),
    ]:
        with pytest.raises(kind, match=message):
            cattn.attention(*given, **options)
    with pytest.raises(NotImplementedError, match="backward"):
        cattn.attention_backward(q, q, k, v, q, q)
    with pytest.raises(NotImplementedError, match="backward"):
        cattn.plan(q, k, v, backward=True)


def test_refusals_with_a_cache():
    q, k, _, cache, _ = arguments()
    with pytest.raises(ValueError, match="q is rotated"):
        cattn.cache_attention(cattn.quantize(q, rotate=True), cache, cache, None)
    with pytest.raises(ValueError, match="k_cache is bf16; it must be fp8_e4m3"):
        cattn.cache_attention(cattn.quantize(q), k, k, None)
    with pytest.raises(NotImplementedError, match=r"cattn\.append first"):
        cattn.cache_attention(cattn.quantize(q), cache, cache, 40, k=k, v=k)


@pytest.mark.parametrize("block", [1, 8, None])
def test_quantised_pages_serve_as_a_cache(device, block):
    """The pages are in another order than the tokens, and keep their own scales."""
    q, k, v = CASE.but(device=device, batch=1, queries=40, keys=96).inputs()
    order = torch.tensor([2, 0, 1], device=device)
    k_cache, v_cache = (x.reshape(3, 32, *x.shape[2:])[order] for x in (k, v))
    paged = [cattn.quantize(q, rotate=True), cattn.quantize(k_cache, rotate=True, block=block)]
    paged.append(cattn.quantize(v_cache, block=block))
    got = cattn.cache_attention(*paged, 96, page_table=order.argsort()[None])
    dense = paged[0], *cattn.quantize(q, k, v, rotate=True, block=block or 32)[1:]
    exact = [x.data.double() * x.scale.repeat_interleave(x.block, -1).mT[..., None] for x in dense]
    wanted = Reference(CASE.but(device=device, batch=1, queries=40, keys=96, causal=True), *exact)
    assert relative_l2(got, wanted.out) < 2**-7


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("block", [1, 4])
def test_a_quantized_cache_is_appended_to_under_the_compiler(device, block):
    def step(q, k_cache, v_cache, k, v):
        return cattn.cache_attention(q, k_cache, v_cache, 40, k=k, v=v)

    def contents(caches):
        return [part for x in caches for part in (x.data.view(torch.uint8), x.scale)]

    inputs, results = arguments(device)[:3], []
    q, k, v = (x[:, :3] for x in inputs)
    for run in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        caches = [cattn.Quantized(*x[:3]) for x in cattn.quantize(*inputs, block=block)[1:]]
        results.append([*contents(caches), run(q, *caches, k, v)])
    assert all(map(torch.equal, *results))
    before = contents(cattn.quantize(*inputs, block=block)[1:])
    assert [*map(torch.equal, before, results[1])] == [False, block > 1] * 2


@pytest.mark.usefixtures("fresh_compiler")
def test_a_float_scale_may_change_under_the_compiler():
    def run(q, cache, scale):
        quantized = cattn.Quantized(cache, scale)
        return (
            cattn.cache_attention(q, cache, cache, 40, k_scale=scale),
            cattn.cache_attention(q, quantized, quantized, 40),
            cattn.attention(quantized, quantized, quantized),
        )

    q, _, _, cache, _ = arguments()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    for scale in (0.5, 0.25, 0.3):
        assert all(map(torch.equal, compiled(q, cache, scale), run(q, cache, scale)))


def test_numpy_finds_the_scales_of_new_tokens():
    k = as_numpy(arguments()[1])
    cache, wanted = cattn.quantize(np.zeros_like(k)), cattn.quantize(k)
    cattn.append(cache, None, k, None, 40)
    assert (cache.scale == wanted.scale).all() and (cache.data == wanted.data).mean() > 0.99
    cache.scale.flags.writeable = False
    with pytest.raises(ValueError, match=r"k_cache\.scale must be writable"):
        cattn.append(cache, None, k, None, 40)


def test_refusals_of_a_quantized_cache():
    q, new = (x[:, :1] for x in arguments()[:2])
    _, k, v = (x._replace(fitted=False) for x in cattn.quantize(*arguments()[:3], block=4))
    rotated, negative = k._replace(rotated=True), v._replace(scale=-v.scale)
    for kind, message, caches, options in [
        (TypeError, "v_cache is a torch.Tensor; both", (k, v.data), {}),
        (TypeError, "k_cache.data is a list", (k._replace(data=[]), v), {}),
        (TypeError, "k_cache.data has dtype", (k._replace(data=q), v), {}),
        (TypeError, "v_cache.scale has dtype", (k, v._replace(scale=v.scale.double())), {}),
        (ValueError, "v_cache is rotated", (k, v._replace(rotated=True)), {}),
        (TypeError, "has its own scales", (k, v), {"v_scale": 2.0}),
        (ValueError, r"k_cache.scale has shape .* \[2, 2, 5\]", (k._replace(block=8), v), {}),
        (ValueError, "must agree", (k, cattn.quantize(arguments()[2])), {}),
        (ValueError, r"\[pages, kv_heads\]", (k, cattn.Quantized(v.data, torch.ones(3, 2))), {}),
        (ValueError, "rotated alike", (rotated, v), {}),
        (ValueError, r"v_scale\[0, 0, 0\] is -", (k, negative), {}),
        (ValueError, r"v_scale\[0, 0, 9\] is -", (k, negative), {"k": new, "v": new}),
        (NotImplementedError, "k_cache is rotated", (rotated, v), {"k": new, "v": new}),
    ]:
        with pytest.raises(kind, match=message):
            cattn.cache_attention(q, *caches, 40, **options)


def test_refusals_of_quantize():
    x = torch.ones(1, 4, 2, 8)
    for kind, message, given, options in [
        (TypeError, "q is a list", ([1.0],), {}),
        (TypeError, "k is a numpy.ndarray", (x, x.numpy(), x), {}),
        (TypeError, "only one of k and v", (x, x), {}),
        (TypeError, "v has dtype", (x, x, x.double()), {}),
        (TypeError, "block is 2.0", (x,), {"block": 2.0}),
        (TypeError, "rotate is 'no'", (x,), {"rotate": "no"}),
        (ValueError, "power of two", (x,), {"block": 3}),
        (ValueError, "power of two", (x,), {"block": 0}),
        (ValueError, "q has shape", (x[0, 0],), {}),
        (ValueError, "an even dim", (x[..., :7],), {"rotate": True}),
        (NotImplementedError, "requires a gradient", (x.clone().requires_grad_(),), {}),
    ]:
        with pytest.raises(kind, match=message):
            cattn.quantize(*given, **options)
