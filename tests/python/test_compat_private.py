"""The originals' extensions and FlashAttention-3's private passes, beside the public functions."""

import pytest
import torch

from harness.cases import Case
from harness.stand_ins import expect_near, fa2, fa3, flash_attn_2_cuda, int32, rotary_tables

OPERATORS = torch.ops.flash_attn_3
RULES = {"softmax_scale": 0.1, "window_size": (6, 1), "softcap": 3.0}


def inputs(device):
    """q, k and v of 2 sequences of 5 queries and 9 keys, and dout."""
    case = Case(device, torch.bfloat16, batch=2, queries=5, keys=9)
    return [*case.inputs(), case.upstream()[0]]


def public_results(call, q, k, v, dout, *arguments, **options):
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out, lse, *_ = call(*leaves, *arguments, **options, deterministic=True, return_attn_probs=True)
    return [out.detach(), lse.detach(), *torch.autograd.grad(out, leaves, dout)]


def expect_all_near(got, wanted):
    for x, y in zip(got, wanted, strict=True):
        expect_near(x, y)


@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
def test_the_extension_of_flash_attn_2(device, is_packed):
    tensors, slopes = inputs(device), torch.arange(4, device=device) / 8
    call, sequences = fa2.flash_attn_func, ()
    if is_packed:
        tensors, call = [x.flatten(0, 1) for x in tensors], fa2.flash_attn_varlen_func
        sequences = (int32([0, 3, 10], device), int32([0, 11, 18], device), 7, 11)
    q, k, v, dout = tensors
    torch.manual_seed(3)
    wanted = public_results(call, *tensors, *sequences, 0.2, alibi_slopes=slopes, **RULES)

    forward, backward, first, second = flash_attn_2_cuda.fwd, flash_attn_2_cuda.bwd, (), ()
    rules = (slopes, 0.2, 0.1, False, 6, 1, 3.0)
    if is_packed:
        forward, backward = flash_attn_2_cuda.varlen_fwd, flash_attn_2_cuda.varlen_bwd
        first, second = (*sequences[:2], None, None, None), sequences[:2]
        rules = (slopes, 7, 11, 0.2, 0.1, False, False, 6, 1, 3.0)
    into, dk = torch.empty_like(q), torch.empty_like(k)
    generator = torch.Generator(device).manual_seed(3)
    out, lse, _, rng_state = forward(q, k, v, into, *first, *rules, False, generator)
    *gradients, delta = backward(
        dout, q, k, v, out, lse, None, dk, None, *second, *rules, True, None, rng_state
    )
    assert out is into and gradients[1] is dk
    expect_all_near([out, lse, *gradients], wanted)
    expect_near(delta, (dout.double() * out.double()).sum(-1).mT)


def test_steps_by_position(device):
    q, k, v, _ = inputs(device)
    new, angles = (k[:, :5], v[:, :5]), rotary_tables(18, 16, device, q.dtype)
    lengths, rows, padding = (int32(x, device) for x in ([4, 11], [1, 0], [2, 1]))
    places = (lengths, rows, padding, None)
    calls = [
        lambda *caches: fa2.flash_attn_with_kvcache(
            q, *caches, *new, *angles, *places, **RULES, return_softmax_lse=True
        ),
        lambda *caches: flash_attn_2_cuda.fwd_kvcache(
            *(q, *caches, *new, lengths, *angles, *places[1:], None, None),
            *(0.1, False, 6, 1, 3.0, True, 0),
        ),
        lambda *caches: OPERATORS.fwd(
            *(q, *caches, *new, *[None] * 6, lengths, None, None, None, rows, padding, *angles),
            *(None, None, None, None, 0.1, False, 6, 1, 0, 3.0),
        )[:2],
    ]
    results = []
    for call in calls:
        caches = [x.repeat(1, 2, 1, 1) for x in (k, v)]
        results.append([*call(*caches), *caches])
    expect_all_near(results[1], results[0]), expect_all_near(results[2], results[0])


@pytest.mark.parametrize("packed", ["", "q", "k", "qk"])
def test_the_passes_of_flash_attention_3(device, packed):
    q, k, v, dout = inputs(device)
    offsets = [None, None]
    if "q" in packed:
        q, dout, offsets[0] = q.flatten(0, 1), dout.flatten(0, 1), int32([0, 4, 10], device)
    if "k" in packed:
        k, v, offsets[1] = k.flatten(0, 1), v.flatten(0, 1), int32([0, 8, 18], device)
    used = int32([4, 3], device), int32([7, 9], device)
    call = fa3.flash_attn_varlen_func
    wanted = public_results(call, q, k, v, dout, *offsets, 6, 10, *used, **RULES)

    into, gradients = torch.empty_like(q), [torch.empty_like(x) for x in (q, k, v)]
    arguments = (q, k, v, None, None, None, into, *offsets, None, *used, 6, 10, *[None] * 9)
    out, lse, *_ = OPERATORS.fwd(*arguments, 0.1, False, 6, 1, 0, 3.0)
    delta, *_ = OPERATORS.bwd(
        dout, q, k, v, out, lse, *gradients, *offsets, *used, 6, 10, 0.1, False, 6, 1, 3.0, True
    )
    expect_all_near([into, lse, *gradients], wanted)
    expect_near(delta, (dout.double() * out.double()).sum(-1).mT)


def test_an_append_to_packed_keys_under_unused_queries(device):
    q, k, v, _ = inputs(device)
    cos, sin = rotary_tables(18, 16, device, q.dtype)
    options = {"rotary_cos": cos, "rotary_sin": sin, "causal": True}
    new, lengths = (k[:, 4:], v[:, 4:]), int32([2, 4], device)
    caches, packed = [k.clone(), v.clone()], [x.flatten(0, 1).clone() for x in (k, v)]
    wanted = fa3.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=lengths, **options)
    options |= {"cu_seqlens_k": int32([0, 9, 18], device), "seqused_q": int32([5, 0], device)}
    out, *_ = fa3._flash_attn_forward(q, *packed, *new, seqused_k=lengths, **options)
    expect_near(out[0], wanted[0])
    assert not out[1].any()
    expect_all_near(packed, [x.flatten(0, 1) for x in caches])


def test_the_operators_compile(fresh_compiler):
    def passes(q, k, v, dout):
        out, lse, *_ = OPERATORS.fwd(q, k, v)
        gradients = [torch.empty_like(x) for x in (q, k, v)]
        OPERATORS.bwd(dout, q, k, v, out, lse, *gradients)
        return out, lse, *gradients, *OPERATORS.fwd_combine(out[None].float(), lse.mT[None])

    tensors = inputs("cpu")
    results = torch.compile(passes, fullgraph=True, backend="aot_eager")(*tensors)
    wanted = public_results(fa3.flash_attn_func, *tensors)
    expect_all_near(results, [*wanted, wanted[0], wanted[1].mT])
