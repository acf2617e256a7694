"""The stand-ins' attention without a cache, held to cattn's own rules of accuracy."""

import inspect
import itertools

import numpy
import pytest
import torch
from torch.nn import Parameter

from harness.accuracy import check, check_gradients
from harness.cases import Case, packing
from harness.modifiers import Pattern
from harness.reference import tile_of
from harness.stand_ins import cattns_lse, expect_near, fa2, fa3, int32

SMALL = {"queries": 70, "keys": 90}
PACKED = packing([1, 0, 50, 19], [40, 9, 30, 0])
SLOPES = torch.arange(4) / 8
RULES = {
    "plain": {},
    "causal": {"causal": True, "scale": 0.1},
    "left window": {"window": (20, None), "softcap": 3.0},
    "right window": {"window": (None, 4), "queries": 90, "keys": 30},
    "causal window": {"causal": True, "window": (9, 9), "deterministic": True},
}
SECOND = RULES | {"alibi": {"alibi": Pattern(fp32=True)}}
THIRD = RULES | {"chunk": {"chunk": 16, "value_dim": 32}}


def keywords(case):
    options = {
        "softmax_scale": case.scale,
        "causal": case.causal,
        "window_size": tuple(-1 if x is None else x for x in case.window or (None, None)),
        "softcap": case.softcap or 0.0,
        "deterministic": case.deterministic,
    }
    if case.alibi is not None:
        options["alibi_slopes"] = case.modifier_options()["alibi"]
    if case.chunk:
        options["attention_chunk"] = case.chunk
    if case.dropout:
        options["dropout_p"] = case.dropout
    return options


def varlen(case):
    """The arguments that follow the tensors."""
    offsets = [int32(x, case.device) for x in (case.q_offsets, case.k_offsets)]
    return (*offsets, *case.scores_shape[2:])


def check_call(case, version, call):
    """`call` takes q, k, v and options. Its results and their gradients must be the case's."""
    inputs = case.inputs()
    leaves = [x.clone().requires_grad_() for x in inputs]
    given = [x[0] for x in leaves] if case.packed else leaves
    out, lse, *rest = call(*given, **keywords(case), return_attn_probs=True)
    assert [x.numel() for x in rest] == ([0] if version is fa2 else [])
    assert torch.equal(call(*given, **keywords(case)), out)
    out, lse = (x[None] if case.packed else x for x in (out, lse))
    results = out.detach(), cattns_lse(lse.detach()) if version is fa2 else lse.detach()
    check(case, inputs, results)
    upstream = case.but(with_dlse=True).upstream()
    gradients = torch.autograd.grad((out, lse), leaves, upstream)
    check_gradients(case, [*inputs, *results, *upstream], gradients)


@pytest.mark.parametrize("batch", ["dense", "packed"])
@pytest.mark.parametrize(
    ("version", "rules"),
    [pytest.param(fa2, rules, id=f"2-{name}") for name, rules in SECOND.items()]
    + [pytest.param(fa3, rules, id=f"3-{name}") for name, rules in THIRD.items()],
)
def test_rules(one_target, version, rules, batch):
    if batch == "dense":
        check_call(Case(*one_target, **SMALL | rules), version, version.flash_attn_func)
    else:
        case = Case(*one_target, **rules | PACKED)
        call = version.flash_attn_varlen_func
        check_call(case, version, lambda *qkv, **options: call(*qkv, *varlen(case), **options))


def test_tensors_that_hold_several(target):
    def stacked(*tensors):
        return torch.stack(tensors, -3)

    case = Case(*target, queries=40, keys=40, causal=True, softcap=4.0)
    check_call(case, fa2, lambda q, *kv, **o: fa2.flash_attn_kvpacked_func(q, stacked(*kv), **o))
    call = fa3.flash_attn_qkvpacked_func
    check_call(case, fa3, lambda *qkv, **o: call(torch.cat(qkv, 2), num_heads_q=4, **o))
    case = case.but(kv_heads=4)
    check_call(case, fa3, lambda *qkv, **o: call(stacked(*qkv), **o))
    check_call(case, fa2, lambda *qkv, **o: fa2.flash_attn_qkvpacked_func(stacked(*qkv), **o))

    case, call = case.but(**PACKED), fa2.flash_attn_varlen_kvpacked_func
    check_call(case, fa2, lambda q, *kv, **o: call(q, stacked(*kv), *varlen(case), **o))
    case, call = case.but(**packing([30, 0, 7])), fa2.flash_attn_varlen_qkvpacked_func
    check_call(case, fa2, lambda *qkv, **o: call(stacked(*qkv), *varlen(case)[::2], **o))


def test_used_lengths(one_target):
    case = Case(
        *one_target, causal=True, q_lengths=[1, 0, 20, 5], k_lengths=[3, 0, 30, 0], **PACKED
    )
    used = [int32(x, case.device) for x in (case.q_lengths, case.k_lengths)]
    call = fa3.flash_attn_varlen_func
    check_call(case, fa3, lambda *qkv, **options: call(*qkv, *varlen(case), *used, **options))


def test_used_lengths_without_offsets(one_target):
    case = Case(*one_target, batch=2, causal=True, q_lengths=[70, 5], k_lengths=[3, 30], **SMALL)
    rest = [None, None, 70, 90, *(int32(x, case.device) for x in (case.q_lengths, case.k_lengths))]
    check_call(case, fa3, lambda *qkv, **o: fa3.flash_attn_varlen_func(*qkv, *rest, **o))


def test_offsets_for_one_side(one_target):
    """The other is dense. Only FlashAttention-3 takes that."""
    q, k, v = Case(*one_target, batch=2, queries=5, keys=9).inputs()
    out, lse = fa3.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    options = {"causal": True, "return_attn_probs": True}
    packed_q, packed_k, packed_v = (x.flatten(0, 1) for x in (q, k, v))
    of_q, of_k = int32([0, 5, 10], q.device), int32([0, 9, 18], q.device)
    got = fa3.flash_attn_varlen_func(q, packed_k, packed_v, None, of_k, 5, 9, **options)
    expect_near(got[0], out), expect_near(got[1], lse)
    got = fa3.flash_attn_varlen_func(packed_q, k, v, of_q, None, 5, 9, **options)
    expect_near(got[0], out.flatten(0, 1)), expect_near(got[1], torch.cat(tuple(lse), 1))
    with pytest.raises(ValueError, match="k has shape"):
        fa3.flash_attn_varlen_func(packed_q, packed_k, packed_v, of_q, None, 5, 9)
    with pytest.raises(TypeError, match="needs both"):
        fa2.flash_attn_varlen_func(packed_q, k, v, of_q, None, 5, 9)


@pytest.mark.parametrize("call", [fa2.flash_attn_func, fa3.flash_attn_with_kvcache])
@pytest.mark.parametrize("kind", [torch.tensor, numpy.array, lambda x: [*torch.tensor(x)]])
def test_a_window_may_be_any_pair_of_integers(call, kind):
    inputs = Case("cpu", torch.float32, **SMALL).inputs()
    for window in ((3, 1), (-1, 2)):
        assert torch.equal(*(call(*inputs, window_size=x) for x in (window, kind(window))))


@pytest.mark.parametrize("version", [fa2, fa3], ids=["2", "3"])
def test_the_longest_lengths_are_never_read(one_target, version):
    case = Case(*one_target, **PACKED)
    arguments = *(x[0] for x in case.inputs()), *varlen(case)
    unreadable = torch.empty((), dtype=torch.int32, device="meta")
    out = version.flash_attn_varlen_func(*arguments[:5], unreadable, unreadable)
    assert torch.equal(out, version.flash_attn_varlen_func(*arguments))


@pytest.mark.parametrize("call", [fa2.flash_attn_func, fa3.flash_attn_with_kvcache])
def test_a_scale_may_be_a_tensor(one_target, call):
    inputs = Case(*one_target, **SMALL).inputs()
    assert torch.equal(*(call(*inputs, softmax_scale=x) for x in (0.75, torch.tensor(0.75))))


@pytest.mark.parametrize(
    ("call", "given", "meant"),
    [
        (fa2.flash_attn_func, {"softcap": -1.0, "dropout_p": -0.1}, {}),
        (fa2.flash_attn_func, {"window_size": (2**31 - 1, 2**31 - 1)}, {}),
        (fa3.flash_attn_func, {"attention_chunk": -1, "window_size": (-2, 10**6)}, {}),
        (fa3.flash_attn_func, {"attention_chunk": 2**31 - 1}, {}),
        (fa3.flash_attn_func, {"attention_chunk": torch.tensor(16)}, {"attention_chunk": 16}),
        (fa3.flash_attn_with_kvcache, {"softcap": torch.tensor(2.0)}, {"softcap": 2.0}),
        (fa2.flash_attn_func, {"softcap": numpy.float32(2), "causal": 0}, {"softcap": 2.0}),
        (fa2.flash_attn_func, {"dropout_p": torch.tensor(0.5)}, {"dropout_p": 0.5}),
        (fa2.flash_attn_func, {"softmax_scale": Parameter(torch.ones(()))}, {"softmax_scale": 1}),
        (fa2.flash_attn_func, {"alibi_slopes": Parameter(SLOPES)}, {"alibi_slopes": SLOPES}),
        (
            fa2.flash_attn_with_kvcache,
            {"alibi_slopes": Parameter(SLOPES)},
            {"alibi_slopes": SLOPES},
        ),
    ],
)
def test_other_ways_to_give_an_option(call, given, meant):
    inputs, results = Case("cpu", torch.float32, **SMALL).inputs(), []
    for options in (given, meant):
        torch.manual_seed(0)
        results.append(call(*inputs, **options))
    expect_near(*results)
    assert not results[0].requires_grad


@pytest.mark.parametrize("value_dim", [32, 512])
def test_qv(one_target, value_dim):
    q, k, v = Case(*one_target, **SMALL, value_dim=value_dim).inputs()
    qv = q.flip(1).repeat(1, 1, 1, 8)[..., :value_dim].contiguous()
    leaves = [x.requires_grad_() for x in (q, k, v, qv)]
    out = fa3.flash_attn_func(q, k, v, qv=qv)

    wide = [x.detach().double().requires_grad_() for x in leaves]
    q, k, v, qv = (x.transpose(1, 2).repeat_interleave(4 // x.shape[2], 1) for x in wide)
    exact = (((q @ k.mT + qv @ v.mT) / (64 + value_dim) ** 0.5).softmax(-1) @ v).transpose(1, 2)
    expect_near(out, exact)
    dout = out.detach()
    wanted = torch.autograd.grad(exact, wide, dout.double())
    for got, gradient in zip(torch.autograd.grad(out, leaves, dout), wanted, strict=True):
        expect_near(got, gradient)


@pytest.mark.parametrize("batch", [{"queries": 140, "keys": 130}, PACKED], ids=["dense", "packed"])
def test_dropout_and_its_mask(one_target, batch):
    case = Case(*one_target, causal=True, dropout=0.3, alibi=Pattern(fp32=True), **batch)
    inputs = case.inputs()
    call, given = fa2.flash_attn_func, inputs
    if case.packed:
        call, given = fa2.flash_attn_varlen_func, (*(x[0] for x in inputs), *varlen(case))
    torch.manual_seed(5)
    seed = torch.randint(2**62, (2,), device=case.device).tolist()
    case = case.but(dropout_seed=tuple(seed))
    torch.manual_seed(5)
    out, lse, signed = call(*given, **keywords(case), return_attn_probs=True)
    torch.manual_seed(5)
    assert torch.equal(call(*given, **keywords(case)), out)
    assert not torch.equal(call(*given, **keywords(case)), out)
    check(case, inputs, [x[None] if case.packed else x for x in (out, cattns_lse(lse))])

    sequences, heads, queries, keys = case.scores_shape
    rounded = 128 if case.packed else 256
    assert (signed.shape, signed.dtype) == ((sequences, heads, rounded, rounded), case.dtype)
    assert fa2._get_block_size_n(case.device, 64, True, True) >= rounded
    reference = tile_of(case, *inputs)
    scores, _ = reference.scores(reference.q, reference.k)
    exact = (scores - scores.amax(-1, keepdim=True)).exp().nan_to_num()
    expect_near(
        signed.abs(), torch.nn.functional.pad(exact, (0, rounded - keys, 0, rounded - queries))
    )
    is_dropped = signed[..., :queries, :keys].signbit()
    assert ((is_dropped != reference.kept) | reference.hidden).all()


def call_as_ring_attention_does(operator, **values):
    """By keyword, with None for each argument that has neither a value nor a default."""
    spec = inspect.getfullargspec(operator._init_fn)
    defaults = dict(zip(spec.args[::-1], (spec.defaults or ())[::-1], strict=False))
    return operator(**dict.fromkeys(spec.args) | defaults | values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_ring_attention(device, dtype):
    """The last block of queries meets two earlier blocks of keys, and its own causally."""
    case = Case(device, dtype, queries=48, keys=144, causal=True)
    q, k, v = inputs = case.inputs()
    blocks = [
        {"q": q, "k": k_block, "v": v_block, "causal": index == 2, "softmax_scale": 0.125}
        for index, (k_block, v_block) in enumerate(zip(k.chunk(3, 1), v.chunk(3, 1), strict=True))
    ]
    parts = [call_as_ring_attention_does(fa2._flash_attn_forward, **block) for block in blocks]
    outs, lses, weights, states = map(torch.stack, zip(*parts, strict=True))
    assert (weights.numel(), states.shape, states.dtype) == (0, (3, 2), torch.int64)
    lse = lses.logsumexp(0)
    out = ((lses - lse).exp().mT[..., None] * outs).sum(0).to(case.dtype)
    for got, wanted in zip((out, lse), case.run(*inputs), strict=True):
        expect_near(got, wanted)

    dout = case.upstream()[0]
    for block in blocks:
        into = {f"d{name}": torch.full_like(block[name], torch.nan) for name in "qkv"}
        softmax_d = call_as_ring_attention_does(
            fa2._flash_attn_backward, dout=dout, out=out, softmax_lse=lse, **block, **into
        )
        expect_near(softmax_d, (dout.double() * out.double()).sum(-1).mT)
        tensors = [q, block["k"], block["v"], out, lse, dout, None]
        part = case.but(keys=48, causal=block["causal"])
        check_gradients(part, tensors, list(into.values()), whole_rows=False)


@pytest.mark.parametrize("batch", [{"queries": 90, "keys": 70}, PACKED], ids=["dense", "packed"])
def test_private_passes_with_every_option(device, batch):
    """There are empty rows, whose LSE of +inf is handed back."""
    modifiers = {"softcap": 3.0, "alibi": Pattern(fp32=True), "dropout": 0.2}
    case = Case(device, torch.bfloat16, scale=0.1, window=(30, 2), **modifiers, **batch)
    forward, backward, sequences = fa2._flash_attn_forward, fa2._flash_attn_backward, ()
    if case.packed:
        forward, backward = fa2._flash_attn_varlen_forward, fa2._flash_attn_varlen_backward
        sequences = varlen(case)
    inputs, dout = case.inputs(), case.upstream()[0]
    gradients = [torch.full_like(x, torch.nan) for x in inputs]
    given = [x[0] if case.packed else x for x in (dout, *inputs, *gradients)]
    rules = (*sequences, 0.2, 0.1, False, 30, 2, 3.0, keywords(case)["alibi_slopes"])
    out, lse, weights, rng_state = forward(*given[1:4], *rules, False)
    assert weights.numel() == 0 and (lse == torch.inf).any()
    case = case.but(dropout_seed=tuple(rng_state.tolist()))
    results = check(case, inputs, [x[None] if case.packed else x for x in (out, cattns_lse(lse))])
    arguments = (*given[:4], out, lse, *given[4:], *rules, True)
    backward(*arguments, rng_state)
    check_gradients(case, [*inputs, *results, dout, None], gradients)
    with pytest.raises(ValueError, match="rng_state is None"):
        backward(*arguments)
    with pytest.raises(NotImplementedError, match="q is float32"):
        backward(*(x.float() for x in arguments[:9]), *arguments[9:], rng_state)

    # What a compiler is told about the results, and about what is written.
    checks = ("test_schema", "test_faketensor")
    for return_softmax in (False, True):
        torch.library.opcheck(forward, (*given[1:4], *rules, return_softmax), test_utils=checks)
    torch.library.opcheck(backward, (*arguments, rng_state), test_utils=checks)


def test_left_padding_and_used_keys(one_target):
    case = Case(*one_target, causal=True, **packing([5, 9], [40, 50]))
    q, k, v = case.inputs()
    starts, used = int32([3, 20], case.device), int32([30, 50], case.device)
    out, lse, _, _ = fa2._flash_attn_varlen_forward(
        q[0], k[0], v[0], *varlen(case), 0.0, None, True, leftpad_k=starts, seqused_k=used
    )
    case = case.but(k_offsets=[3, 60, 90], k_lengths=[27, 30])
    check(case, [q, k, v], (out[None], cattns_lse(lse)[None]))


def test_packed_queries_on_pages(one_target):
    lengths = [48, 17, 0]
    case = Case(*one_target, causal=True, k_lengths=lengths, **packing([20, 1, 3], [48] * 3))
    q, k, v = case.inputs()
    order = torch.randperm(9, generator=torch.Generator().manual_seed(0)).to(case.device)
    pages = [x.view(9, 16, 2, 64)[order] for x in (k, v)]
    offsets = [int32(x, case.device) for x in (case.q_offsets, [0, *itertools.accumulate(lengths)])]
    options = {"causal": True, "block_table": order.argsort().view(3, 3).int()}
    arguments = (q[0], *pages, *offsets, 20, 48)
    out, lse, _ = fa2.flash_attn_varlen_func(*arguments, **options, return_attn_probs=True)
    check(case, [q, k, v], (out[None], cattns_lse(lse)[None]))
    tracked = fa2.flash_attn_varlen_func(q[0].clone().requires_grad_(), *arguments[1:], **options)
    assert torch.equal(tracked, out)
    with pytest.raises(NotImplementedError, match="no backward pass with block_table"):
        tracked.sum().backward()

    torch.manual_seed(5)
    case = case.but(
        dropout=0.3, dropout_seed=(*torch.randint(2**62, (2,), device=q.device).tolist(),)
    )
    options["block_table"][1, 2:] = options["block_table"][2] = -7  # pages that are not in use
    torch.manual_seed(5)
    out, lse, signed = fa2.flash_attn_varlen_func(
        *arguments, 0.3, **options, return_attn_probs=True
    )
    check(case, [q, k, v], (out[None], cattns_lse(lse)[None]))
    torch.manual_seed(5)
    assert torch.equal(fa2.flash_attn_varlen_func(*arguments, 0.3, **options), out)
    assert signed.shape == (3, 4, 128, 128)


def test_combine(one_target):
    case = Case(*one_target, **SMALL)
    q, k, v = inputs = case.inputs()
    parts = [case.but(out_dtype=torch.float32).run(q, k[:, i::3], v[:, i::3]) for i in range(3)]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    lses = lses.mT.contiguous()
    out, lse = fa3.flash_attn_combine(outs, lses, out_dtype=case.dtype)
    check(case, inputs, (out, lse.mT))
    assert fa3.flash_attn_combine(outs, lses)[0].dtype == torch.float32
    into = torch.empty_like(out)
    assert fa3.flash_attn_combine(outs, lses, into)[0] is into and torch.equal(into, out)
    with pytest.raises(ValueError, match="out is"):
        fa3.flash_attn_combine(outs, lses, into[:1])


def test_combine_takes_as_many_splits_as_the_original():
    generator = torch.Generator().manual_seed(0)
    outs, lses = (torch.randn(256, 2, 3, 2, *dim, generator=generator) for dim in ([59], []))
    out, lse = fa3.flash_attn_combine(outs, lses)
    (
        expect_near(out, (lses.softmax(0)[..., None] * outs).sum(0)),
        expect_near(lse, lses.logsumexp(0)),
    )


def test_autocast_does_not_change_the_dtype(device):
    q, k, v = Case(device, torch.float16, **SMALL).inputs()
    for call in (fa2.flash_attn_func, fa3.flash_attn_func, fa2.flash_attn_with_kvcache):
        with torch.autocast(device, torch.bfloat16):
            out = call(q, k, v)
        torch.testing.assert_close(out, call(q, k, v), rtol=0, atol=0)


@pytest.mark.sweep
def test_compiled_in_one_graph(one_target, fresh_compiler):
    case = Case(*one_target, **PACKED)
    q, k, v = case.inputs()
    sequences, lengths = varlen(case), int32([9], case.device)

    def calls(q, k, v, k_cache, v_cache):
        out, lse, _ = fa2.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
        packed = [x.flash_attn_varlen_func(q[0], k[0], v[0], *sequences) for x in (fa2, fa3)]
        new = {"k": k[:, :2], "v": v[:, :2], "cache_seqlens": lengths}
        return out, lse, *packed, fa2.flash_attn_with_kvcache(q[:, :2], k_cache, v_cache, **new)

    results = []
    for function in (calls, torch.compile(calls, fullgraph=True, backend="aot_eager")):
        leaf, caches = q.clone().requires_grad_(), (k.clone(), v.clone())
        outs = function(leaf, k, v, *caches)
        results.append([*outs, *caches, *torch.autograd.grad(outs[0].sum(), leaf)])
    for got, wanted in zip(*results, strict=True):
        expect_near(got, wanted)


def test_refusals_name_the_argument():
    q, one = torch.ones(1, 4, 2, 16), torch.ones(1, 2)
    offsets = int32([0, 4], "cpu")
    calls = [
        lambda q, **options: fa3.flash_attn_func(q, q, q, **options),
        lambda q, **options: fa3.flash_attn_varlen_func(
            *[q[0]] * 3, offsets, offsets, 4, 4, **options
        ),
        lambda q, **options: fa3.flash_attn_qkvpacked_func(
            q[:, :, None].expand(1, 4, 3, 2, 16), **options
        ),
        lambda q, **options: fa3.flash_attn_with_kvcache(q, q, q, **options),
    ]
    for call in calls:
        descales = dict.fromkeys(("q_descale", "k_descale", "v_descale"), 2 * one)
        assert torch.equal(call(q, **descales), call(q))  # they count only in FP8
        with pytest.raises(TypeError, match="window_size is 3"):
            call(q, window_size=3)
    wide = torch.ones(1, 4, 2, 512)
    with pytest.raises(ValueError, match="qv is"):
        fa3.flash_attn_func(q, q, q, qv=wide)
    with pytest.raises(ValueError, match="num_heads_q is None"):
        fa3.flash_attn_qkvpacked_func(q)
    with pytest.raises(ValueError, match=r"kv has shape \[1, 4, 2, 16\]"):
        fa2.flash_attn_kvpacked_func(q, q)
