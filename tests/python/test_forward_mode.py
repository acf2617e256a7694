"""torch.func.jvp, jacfwd and forward_ad, and cattn.attention_jvp, as their users call them."""

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import cattn
from harness.calls import watch
from harness.cases import KINDS, Case
from harness.modifiers import TOGETHER
from harness.passes import check_true_gradients
from harness.tangents import check_tangents, draw_tangents, push

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # in PyTorch's forward mode


def normal(device, *shapes, seed=0):
    return tuple(x.to(device) for x in Case(device, torch.float32).normal(shapes, seed))


def small(device, seed=0, batch=2):
    """q, k, v, a bias and sinks."""
    shapes = (batch, 5, 4, 8), (batch, 7, 2, 8), (batch, 7, 2, 6), (4, 5, 7), (4,)
    return normal(device, *shapes, seed=seed)


def attend(q, k, v, bias, sinks):
    return cattn.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True)


def plain(q, k, v, bias, sinks):
    k, v = (x.repeat_interleave(2, 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / 8**0.5 + bias
    scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return torch.einsum("bhij,bjhd->bihd", scores.softmax(-1)[..., :-1], v), scores.logsumexp(-1)


def expect_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=2e-5)


def by_forward_ad(function, primals, tangents):
    with forward_ad.dual_level():
        results = function(*map(forward_ad.make_dual, primals, tangents))
        return tuple(zip(*map(forward_ad.unpack_dual, results), strict=True))


WAYS = {"func": func.jvp, "forward_ad": by_forward_ad}


def as_function(case):
    """Of q, k, v, the bias and the sinks, which follow it."""
    options = case.options()
    call = cattn.packed_attention if case.packed else cattn.attention

    def function(q, k, v, bias, sinks):
        inputs = (x[0] if case.packed else x for x in (q, k, v))
        results = call(*inputs, **options | {"bias": bias, "sinks": sinks}, return_lse=True)
        return tuple(x[None] if case.packed else x for x in results)

    return function, (*case.inputs(), options["bias"].clone(), options["sinks"].clone())


@pytest.mark.quick
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["causal", "packed"])
def test_one_pass_gives_the_output_and_its_tangent(one_target, kind, way, monkeypatch):
    case = Case(*one_target, **KINDS[kind], **TOGETHER)
    function, primals = as_function(case)
    tangents = draw_tangents(case, primals[:3])
    calls = watch(monkeypatch, "forward", "forward_if_plain")
    results, moved = WAYS[way](function, primals, tuple(tangents.values()))
    assert [call["return_tangents"] for call in calls] == [True]
    check_tangents(case, tangents=tangents, results=[*results, *moved])


@pytest.mark.parametrize("way", [*WAYS, "direct"])
def test_the_output_has_its_true_gradients(target, way):
    case = Case(*target, batch=1, with_dlse=True, **TOGETHER)
    function, primals = as_function(case)
    tangents = draw_tangents(case, primals[:3])
    learned = tuple(x.requires_grad_() for x in primals)
    if way == "direct":
        options = case.options() | {"bias": learned[3], "sinks": learned[4]} | tangents
        results = cattn.attention_jvp(*learned[:3], return_lse=True, **options)[:2]
    else:
        results, _ = WAYS[way](function, learned, tuple(tangents.values()))
    check_true_gradients(case, torch.autograd.grad(results, learned, case.upstream()))


def test_dropout_keeps_what_the_forward_pass_keeps(device):
    q, k, v = small(device)[:3]
    torch.manual_seed(1)
    out, tout = func.jvp(lambda v: cattn.attention(q, k, v, dropout=0.5), (v,), (2 * v,))
    torch.manual_seed(1)
    wanted = cattn.attention(q, k, v, dropout=0.5)
    expect_close((out, tout), (wanted, 2 * wanted))


@pytest.mark.parametrize("argument", range(5))
@pytest.mark.parametrize("batch", [1, 2])
def test_jacfwd(device, argument, batch, monkeypatch):
    primals, calls = small(device, batch=batch), watch(monkeypatch, "forward")
    expect_close(func.jacfwd(attend, argument)(*primals), func.jacfwd(plain, argument)(*primals))
    assert len(calls) == 1 or argument >= 3  # for these, folding would copy the bias


def test_mapped_tangents_share_one_output(device):
    primals = small(device)
    tangents = tuple(map(torch.stack, zip(small(device, 1), small(device, 2), strict=True)))

    def mapped(function):
        return func.vmap(lambda *x: func.jvp(function, primals, x), out_dims=(None, 0))(*tangents)

    expect_close(mapped(attend), mapped(plain))


@pytest.mark.parametrize("axes", [(0, 0, 0, 0, 0), (0, None, None, None, None), (None,) * 4 + (0,)])
@pytest.mark.parametrize("order", ["vmap of jvp", "jvp of vmap"])
def test_with_vmap(device, axes, order):
    def stacked(seed):
        pairs = zip(small(device, seed), small(device, seed + 1), axes, strict=True)
        return tuple(x if axis is None else torch.stack([x, y]) for x, y, axis in pairs)

    def run(function):
        if order == "jvp of vmap":
            return func.jvp(func.vmap(function, axes), stacked(0), stacked(2))
        return func.vmap(lambda *x: func.jvp(function, *x), (axes, axes))(stacked(0), stacked(2))

    expect_close(run(attend), run(plain))


def test_jacfwd_of_a_packed_batch(device):
    x, offsets = normal(device, (9, 2, 4))[0], torch.tensor([0, 2, 8], device=device)

    def function(x):
        return cattn.packed_attention(x, x.cos(), x.sin(), offsets, causal=True)

    expect_close(func.jacfwd(function)(x), func.jacrev(function)(x))


def test_older_batched_tangents(device):
    q, *rest = small(device)
    found = (
        torch.autograd.functional.jacobian(
            lambda q, f=f: f(q, *rest), q, vectorize=True, strategy="forward-mode"
        )
        for f in (attend, plain)
    )
    expect_close(*found)


def mean_flow_loss(function, weight, primals, tangents):
    """Two layers, so that the second's tangents come from the first's."""

    def model(q, k, v, bias, sinks):
        out, _ = function(q * weight, k, v, bias, sinks)
        return function(q + out.sum(-1, keepdim=True) * weight, k, v, bias, sinks)[0]

    out, tout = func.jvp(model, primals, tangents)
    return (out - tout.detach()).square().sum()


def test_a_detached_tangent_leaves_the_output_to_train(device):
    (weight,), arguments = normal(device, (8,)), (small(device), small(device, 1))
    wanted = func.grad(mean_flow_loss, 1)(plain, weight, *arguments)
    found = func.grad(mean_flow_loss, 1)(attend, weight, *arguments)
    mean_flow_loss(attend, weight.requires_grad_(), *arguments).backward()
    torch.testing.assert_close((found, weight.grad), (wanted, wanted), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("shape", [(5, 8), (2, 3, 5, 8), (2, 2, 3, 5, 8)], ids=len)
@pytest.mark.parametrize("routed", [False, True])
def test_the_stand_in_and_routing(device, shape, routed, monkeypatch):
    primals, tangents = (normal(device, *[shape] * 3, (5, 5), seed=seed) for seed in (0, 1))
    with sdpa_kernel(SDPBackend.MATH):
        wanted = func.jvp(functional.scaled_dot_product_attention, primals, tangents)
    calls = watch(monkeypatch, "forward")
    if routed:
        with cattn.route_sdpa():
            found = func.jvp(functional.scaled_dot_product_attention, primals, tangents)
    else:
        found = func.jvp(cattn.scaled_dot_product_attention, primals, tangents)
    expect_close(found, wanted)
    assert len(calls) == 1


def test_autocast_casts_the_tangents(device):
    primals, (tq, *_) = small(device)[:3], small(device, 1)
    wanted = cattn.attention_jvp(*(x.bfloat16() for x in primals), tq=tq.bfloat16())
    with torch.autocast(device, torch.bfloat16):
        direct = cattn.attention_jvp(*primals, tq=tq)
        dual = func.jvp(lambda q: cattn.attention(q, *primals[1:]), primals[:1], (tq,))
    torch.testing.assert_close((direct, dual), (wanted, wanted), rtol=0, atol=0)


@pytest.mark.parametrize("way", [*WAYS, "direct"])
def test_compiled(device, way, fresh_compiler):
    def run(primals, tangents):
        if way != "direct":
            return WAYS[way](attend, primals, tangents)
        q, k, v, bias, sinks = primals
        named = dict(zip(("tq", "tk", "tv", "tbias", "tsinks"), tangents, strict=True))
        found = cattn.attention_jvp(q, k, v, bias=bias, sinks=sinks, return_lse=True, **named)
        return found[:2], found[2:]

    arguments = small(device), small(device, 1)
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    expect_close(compiled(*arguments), func.jvp(plain, *arguments))


def test_a_compiled_training_step(device, fresh_compiler):
    (weight,), arguments = normal(device, (8,)), (small(device), small(device, 1))
    wanted = func.grad(mean_flow_loss, 1)(plain, weight, *arguments)
    compiled = torch.compile(mean_flow_loss, fullgraph=True, backend="aot_eager")
    compiled(attend, weight.requires_grad_(), *arguments).backward()
    torch.testing.assert_close(weight.grad, wanted, rtol=1e-4, atol=1e-3)


def test_the_operator(device):
    q, k, v, bias, _ = small(device)
    arguments = q.bfloat16(), k.bfloat16(), v.bfloat16()
    named = {"tq": arguments[0] * 2, "bias": bias, "tbias": bias * 3, "return_remainders": True}
    checks = ("test_schema", "test_faketensor")
    results = torch.library.opcheck(cattn.ops.attention_jvp, arguments, named, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


def test_numpy():
    case = Case("cpu", torch.float32, causal=True)
    inputs = case.inputs()
    tangents = draw_tangents(case, inputs)
    arrays = {name: x.numpy() for name, x in tangents.items()}
    out, tout = cattn.attention_jvp(*(x.numpy() for x in inputs), causal=True, **arrays)
    wanted = push(case, inputs, tangents)
    assert np.array_equal(out, wanted[0]) and np.array_equal(tout, wanted[2])


X = torch.arange(48.0).cos().view(1, 3, 2, 8)


def itself(x):
    return cattn.attention(x, x, x)


def tangent_of(x, tangent=X):
    return func.jvp(itself, (x,), (tangent,))[1]


def on_a_dual(function, x=X):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x.detach()))


def learned():
    return X.clone().requires_grad_()


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: tangent_of(learned()).sum().backward(), "a tangent cannot be differentiated"),
        (lambda: tangent_of(X, learned()).sum().backward(), "a tangent cannot be"),
        (lambda: func.grad(lambda x: tangent_of(x).sum())(X), "a tangent cannot be"),
        (lambda: func.grad(lambda x: tangent_of(X, x).sum())(X), "a tangent cannot be"),
        (lambda: cattn.attention_jvp(learned(), X, X, tq=X)[1].sum().backward(), "a tangent can"),
        (lambda: func.jvp(tangent_of, (X,), (X,)), "q has a tangent, and cattn has no second"),
        (
            lambda: on_a_dual(lambda x: itself(x).backward(X), learned()),
            "after leaving forward_ad.dual_level",
        ),
        (lambda: on_a_dual(lambda x: cattn.attention(X, X, X, alibi=x[0, 0, :, 0])), "alibi has"),
        (lambda: on_a_dual(lambda x: cattn.cache_attention(x, X, X, 3)), "no forward mode"),
        (lambda: on_a_dual(lambda x: cattn.attention(x, X, X, out=X + 1)), "no forward mode"),
        (lambda: on_a_dual(cattn.quantize), "no forward mode"),
        (lambda: on_a_dual(lambda x: cattn.attention(x, X, X, invariant=True)), "invariant"),
        (lambda: cattn.attention_jvp(*[cattn.quantize(X)] * 3), "FP8, which has no derivatives"),
    ],
)
def test_what_has_no_derivative_is_refused(run, message):
    with pytest.raises(NotImplementedError, match=message):
        run()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tq": X[:, :2]}, ValueError, "^tq has shape"),
        ({"tk": X.half()}, ValueError, "^tk is fp16"),
        ({"tv": X[0]}, ValueError, "^tv has shape"),
        ({"tv": X.numpy()}, TypeError, "^tv is a numpy.ndarray"),
        ({"tbias": torch.ones(3, 3)}, ValueError, "^tbias is given; it needs bias"),
        ({"tsinks": torch.ones(2)}, ValueError, "^tsinks is given; it needs sinks"),
        ({"bias": torch.ones(3, 3), "tbias": torch.ones(2, 3, 3)}, ValueError, "^tbias has shape"),
        ({"return_row_max": True}, TypeError, "unexpected keyword argument 'return_row_max'"),
    ],
)
def test_bad_tangents_are_named(options, error, message):
    with pytest.raises(error, match=message):
        cattn.attention_jvp(X, X, X, **options)
