"""FP8 tensors and their descales in the stand-in for FlashAttention-3."""

import pytest
import torch

from harness.caches import FP8
from harness.cases import Case, packing
from harness.fp8 import judge, narrowed, sequence_of_tokens
from harness.stand_ins import fa3, int32, turned

BF16 = torch.bfloat16
DENSE = {"batch": 2, "queries": 70, "keys": 90, "causal": True}
PACKED = packing([1, 0, 50, 19], [40, 9, 30, 0])


def narrow_inputs(case):
    """The tensors, their descales by name, and what they stand for. All three descales are
    [sequences, kv_heads], so the heads of a group share that of q."""
    q, k, v = case.inputs()
    grouped = q.unflatten(2, (case.kv_heads, -1)).flatten(3)
    offsets = (case.q_offsets, case.k_offsets, case.k_offsets)
    pairs = map(narrowed, (grouped, k, v), ["sequence"] * 3, offsets, range(3))
    quantized, (exact_q, *exact_kv) = zip(*pairs, strict=True)
    tensors = [x.data.view(like.shape) for x, like in zip(quantized, (q, k, v), strict=True)]
    descales = {f"{name}_descale": x.scale for name, x in zip("qkv", quantized, strict=True)}
    return tensors, descales, [exact_q.view(q.shape), *exact_kv]


def test_dense(device):
    case = Case(device, BF16, **DENSE)
    tensors, descales, exact = narrow_inputs(case)
    judge(
        case, exact, fa3.flash_attn_func(*tensors, causal=True, return_attn_probs=True, **descales)
    )


def test_a_missing_descale_is_one(device):
    case = Case(device, BF16, **DENSE)
    tensors = [x.to(FP8) for x in case.inputs()]
    results = fa3.flash_attn_func(*tensors, causal=True, return_attn_probs=True)
    judge(case, [x.double() for x in tensors], results)


def test_one_tensor_that_holds_all_three(device):
    case = Case(device, BF16, **DENSE | {"keys": 70})
    tensors, descales, exact = narrow_inputs(case)
    qkv = torch.cat([x.view(torch.uint8) for x in tensors], 2).view(FP8)
    options = {"causal": True, "num_heads_q": case.heads, "return_attn_probs": True}
    judge(case, exact, fa3.flash_attn_qkvpacked_func(qkv, **options, **descales))


def test_packed(device):
    case = Case(device, BF16, **PACKED)
    tensors, descales, exact = narrow_inputs(case)
    offsets = [int32(x, device) for x in (case.q_offsets, case.k_offsets)]
    results = fa3.flash_attn_varlen_func(
        *(x[0] for x in tensors), *offsets, 50, 40, return_attn_probs=True, **descales
    )
    judge(case, exact, [x[None] for x in results])


@pytest.mark.parametrize("new", [0, 70])
def test_a_cache_keeps_the_bytes_of_its_new_tokens(device, new):
    case = Case(device, BF16, **DENSE)
    (q, k, v), descales, exact = narrow_inputs(case)
    filled, caches = case.keys - new, [k.clone(), v.clone()]
    for cache in caches:
        cache[:, filled:] = 0
    tokens = {"k": k[:, filled:], "v": v[:, filled:]} if new else {}
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, *caches, cache_seqlens=filled, causal=True, return_softmax_lse=True, **tokens, **descales
    )
    judge(case, exact, (out, lse))
    assert all(torch.equal(x.float(), y.float()) for x, y in zip(caches, (k, v), strict=True))


def test_packed_new_tokens_get_the_descales_of_their_sequences(device):
    case = Case(device, BF16, causal=True, **packing([1, 0, 50, 19]))
    tensors, descales, exact = narrow_inputs(case)
    (q, k, v), offsets = (x[0] for x in tensors), int32(case.q_offsets, device)
    caches = torch.zeros(2, 4, 64, case.kv_heads, case.dim, device=device).to(FP8)
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets, "causal": True} | descales
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=0, return_softmax_lse=True, **options
    )
    judge(case, exact, (out[None], lse[None]))
    owners = sequence_of_tokens(tensors[0], case.q_offsets)[0].to(device)
    rows = torch.arange(len(q), device=device) - offsets[owners]
    assert torch.equal(caches.float()[0, owners, rows], k.float())


def test_a_rotary(device):
    """Turning by quarters is exact in FP8."""
    case = Case(device, BF16, **DENSE | {"keys": 70})
    (q, k, v), descales, exact = narrow_inputs(case)
    places = torch.arange(70, device=device)
    angles = torch.outer(places, places[:16]) % 4 * torch.pi / 2
    cos, sin = angles.cos().round(), angles.sin().round()
    caches = torch.zeros(2, *k.shape, device=device).to(FP8)
    rotary = {"rotary_cos": cos.to(FP8), "rotary_sin": sin.to(FP8), "cache_seqlens": 0}
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, causal=True, return_softmax_lse=True, **rotary, **descales
    )
    judge(case, [*(turned(x, cos, sin, places, True) for x in exact[:2]), exact[2]], (out, lse))
    assert torch.equal(caches[0].double(), turned(k, cos, sin, places, True))


def test_only_a_backward_pass_that_is_run_is_refused(device):
    tensors = [x.to(FP8) for x in Case(device, BF16, **DENSE).inputs()]
    wanted = fa3.flash_attn_func(*tensors)
    out = fa3.flash_attn_func(*(x.requires_grad_() for x in tensors))
    assert torch.equal(out, wanted)
    with pytest.raises(NotImplementedError, match="no backward pass in FP8"):
        out.sum().backward()


def test_a_descale_may_require_a_gradient(device):
    q, k, v = (x.to(FP8) for x in Case(device, BF16, **DENSE).inputs())
    descale = torch.ones(k.shape[0], k.shape[2], device=device, requires_grad=True)
    assert torch.equal(
        fa3.flash_attn_func(q, k, v, q_descale=descale), fa3.flash_attn_func(q, k, v)
    )


def test_qv_is_refused():
    x = torch.ones(1, 4, 2, 16).to(FP8)
    with pytest.raises(NotImplementedError, match="qv is not supported together with FP8"):
        fa3.flash_attn_func(x, x, x, qv=x)
