"""The transforms of torch.func, and batched gradients, give what autograd does one at a time."""

import functools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import cattn
from harness.calls import watch
from harness.stand_ins import fa2
from harness.training import expect_close, leaves

SIZE = 3
LEARNED = ("q", "k", "v", "bias", "sinks")


def dense(batch, **more):
    return {"q": (batch, 20, 4, 8), "k": (batch, 33, 2, 8), "v": (batch, 33, 2, 16)} | more


def packed(**more):
    offsets = {"q_offsets": [[0, 7, 40], [3, 3, 29]], "k_offsets": [[2, 20, 30], [0, 9, 33]]}
    return {"q": (40, 4, 8), "k": (33, 2, 8), "v": (33, 2, 8)} | offsets | more


def draw(shapes, seed, device="cpu", dtype=torch.float32):
    """A shape stands for random numbers, and a list for those values in turn."""
    generator = torch.Generator().manual_seed(seed)

    def one(name, x):
        if isinstance(x, list):
            return torch.tensor(x[seed % len(x)])
        x = torch.randn(x, generator=generator)
        return x > -0.5 if name == "mask" else x.to(dtype) if name in "qkv" else x.abs() / 2

    return {name: one(name, x).to(device) for name, x in shapes.items()}


def split(tensors):
    learned = {name: x for name, x in tensors.items() if name in LEARNED}
    return learned, {name: x for name, x in tensors.items() if name not in learned}


def loss(learned, rest, **options):
    attend = cattn.packed_attention if "q_offsets" in rest else cattn.attention
    out, lse = attend(**learned, **rest, **options, return_lse=True)
    lse = lse.nan_to_num(neginf=0)
    return out.float().square().sum() + lse.sum(), [out, lse]


def by_autograd(tensors, **options):
    """out, the LSE and the gradients."""
    learned, rest = split(tensors)
    learned = dict(zip(learned, leaves(learned.values()), strict=True))
    value, results = loss(learned, rest, **options)
    return [x.detach() for x in (*results, *torch.autograd.grad(value, [*learned.values()]))]


def by_grad(tensors, **options):
    gradients, results = func.grad(loss, has_aux=True)(*split(tensors), **options)
    return [*results, *gradients.values()]


def examples_of(shapes, shared, device="cpu", dtype=torch.float32):
    """Each one, all of them, and their mapped axes: the last, so none passes for the batch."""
    fixed = {x: y for x, y in draw(shapes, 0, device, dtype).items() if x in shared.split()}
    examples = [draw(shapes, seed, device, dtype) | fixed for seed in range(SIZE)]
    stacked = {name: torch.stack([each[name] for each in examples], -1) for name in shapes} | fixed
    return examples, stacked, {name: None if name in fixed else -1 for name in shapes}


def stack(results):
    return [torch.stack(each) for each in zip(*results, strict=True)]


@pytest.fixture
def calls(monkeypatch):
    """Of each pass, its q and the elements that its mask stores."""

    def note(problem):
        mask = problem.get("mask")
        return problem["q"], 0 if mask is None else mask.untyped_storage().nbytes()

    return watch(monkeypatch, "forward", "backward", note=note)


def ways_of(calls, q):
    """Into which axis each pass has folded the examples of that q."""
    names = {q.shape: "alone", (SIZE * len(q), *q.shape[1:]): "batch"}
    return " ".join(names.get(x.shape, "heads") for x, _ in calls)


ALONE = "alone " * SIZE
CASES = {
    "plain": (dense(2), "", "batch batch"),
    "shared keys": (dense(1, mask=(20, 33), bias=(4, 20, 33)), "k v bias", "batch batch"),
    "lengths": (
        dense(2, mask=(4, 20, 33), k_lengths=[[9, 33], [1, 0]], alibi=(4,)),
        "mask",
        "batch batch",
    ),
    "padding": (dense(2, mask=(2, 1, 1, 33), bias=(2, 1, 20, 33)), "q mask", "batch batch"),
    "long shared keys": (dense(2, alibi=(2, 4)), "k v", "heads batch"),
    "shared sinks": (dense(2, bias=(4, 20, 33), sinks=(4,)), "bias sinks", "batch heads"),
    "sinks": (dense(2, sinks=(4,), mask=(33,), k_lengths=[[9, 33]]), "q k_lengths", "heads heads"),
    "the sink of one head": (
        {"q": (2, 3, 1, 8), "k": (2, 9, 1, 8), "v": (2, 9, 1, 8), "sinks": (1,)},
        "k v sinks",
        "heads heads",
    ),
    "a mask for each sequence": (dense(2, mask=(2, 1, 20, 33)), "mask v", "heads heads"),
    "a mask for each example": (dense(2, mask=(20, 33)), "k", ALONE * 2),
    "a shared bias": (dense(2, bias=(20, 33)), "bias", "batch " + ALONE),
    "packed": (packed(mask=(33, 24)), "mask", "batch batch"),
    "packed lengths": (
        packed(q_lengths=[[5, 20]], bias=(2, 1, 33, 24)),
        "q_offsets v",
        "batch batch",
    ),
    "packed masks": (
        packed(mask=(2, 1, 33, 24), sinks=(4,)),
        "q_offsets k_offsets mask",
        "heads heads",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_per_example_gradients(device, name, calls):
    shapes, shared, ways = CASES[name]
    examples, stacked, axes = examples_of(shapes, shared, device)
    found = func.vmap(by_grad, (axes,))(stacked)
    assert ways_of(calls, examples[0]["q"]) == ways.strip()
    if shapes.get("mask", ())[-2:-1] > (1,):  # one of the keys alone may be copied
        assert max(stored for _, stored in calls) == stacked["mask"].numel()
    expect_close(found, stack(map(by_autograd, examples)))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("outside", ["grad", "autograd"])
def test_gradients_through_vmap(name, outside):
    examples, stacked, axes = examples_of(*CASES[name][:2])
    learned, rest = split(stacked)

    def total(learned):
        return func.vmap(loss, split(axes))(learned, rest)[0].sum()

    if outside == "grad":
        found = func.grad(total)(learned).values()
    else:
        learned = dict(zip(learned, leaves(learned.values()), strict=True))
        found = torch.autograd.grad(total(learned), [*learned.values()])
    wanted = zip(learned, stack(map(by_autograd, examples))[2:], strict=True)
    expect_close(found, [x.sum(0) if axes[of] is None else x.movedim(0, -1) for of, x in wanted])


@pytest.mark.parametrize("name", ["shared keys", "sinks", "packed"])
def test_16_bits_and_other_options(device, name):
    examples, stacked, axes = examples_of(*CASES[name][:2], device, torch.bfloat16)
    options = {"causal": True, "query_position": 3, "softcap": 3.0, "scale": 0.2}
    found = func.vmap(by_grad, (axes,))(stacked, **options)
    wanted = stack(by_autograd(x, **options) for x in examples)
    expect_close([x.bfloat16() for x in found], [x.bfloat16() for x in wanted])


def test_the_remainders_reach_the_backward_pass():
    """Without them, an LSE of -1e9 would make each weight 1."""
    q, k, v = torch.randn(3, SIZE, 1, 24, 1, 8)
    attend = functools.partial(cattn.attention, bias=torch.full((24, 24), -1e9))
    dv = func.vmap(func.grad(lambda *x: attend(*x).sum(), 2))(q, k, v)
    torch.testing.assert_close(dv, torch.ones_like(v))


@pytest.mark.parametrize("more", [{}, {"sinks": (2, 4)}, {"mask": (2, 20, 33)}])
def test_vmap_of_vmap(more, calls):
    shapes = {name: (2, *shape) for name, shape in dense(1).items()} | more | {"k": (1, 33, 2, 8)}
    inner = func.vmap(by_grad, ({name: None if name == "k" else 0 for name in shapes},))
    examples, stacked, axes = examples_of(shapes, "q")
    found = func.vmap(inner, (axes,))(stacked)
    assert len(calls) == 2
    expect_close(found, stack(map(inner, examples)))


@pytest.mark.parametrize("size", [0, 1])
def test_few_examples(size):
    examples, stacked, axes = examples_of(packed(sinks=(4,)), "")
    found = func.vmap(by_grad, (axes,))({name: x[..., :size] for name, x in stacked.items()})
    torch.testing.assert_close(found, [x[None][:size] for x in by_autograd(examples[0])])


def test_an_inner_vmap_that_maps_nothing_of_the_call():
    def run(x):
        return func.vmap(lambda factor: factor * total(x))(torch.ones(2))

    examples = torch.randn(SIZE, 1, 3, 2, 8)
    expect_close(func.vmap(run)(examples), [total(x).expand(2) for x in examples])


def test_an_expanded_mask_stays_so(calls):
    tensors = draw(dense(2), 0)
    masks = torch.rand(20, 33, SIZE) < 0.7

    def run(mask):
        return cattn.attention(**tensors, mask=mask.expand(2, 4, 20, 33))

    found = func.vmap(run, -1)(masks)
    assert {stored for _, stored in calls} == {masks.numel()}
    expect_close(found, map(run, masks.unbind(-1)))


def test_each_entry_of_an_expanded_bias_has_its_own_gradient():
    q, k, v = torch.randn(3, SIZE, 2, 5, 4, 8)
    bias = torch.randn(SIZE, 1, 1, 5, 5).expand(SIZE, 2, 4, 5, 5)

    def total(bias, attend):
        return attend(q, k, v, bias).square().sum()

    def attend(q, k, v, bias):
        return cattn.attention(q, k, v, bias=bias)

    def in_turn(*tensors):
        return torch.stack([*map(attend, *tensors)])

    expect_close(*[[func.grad(total)(bias, each)] for each in (func.vmap(attend), in_turn)])


def test_a_packed_mask_as_large_as_all_the_examples_tokens():
    x, mask = torch.randn(2, 6, 2, 8), torch.rand(12, 12) < 0.7

    def run(x):
        return cattn.packed_attention(x, x, x, [0, 6], mask=mask)

    expect_close(func.vmap(run)(x), map(run, x))


def test_summaries_and_block_masks():
    _, stacked, _ = examples_of(dense(1, mask=(20, 33)), "k v")
    q, k, v, masks = stacked.values()
    summary = cattn.summarize(masks[..., 0])

    def run(q, mask):
        blocks = cattn.BlockMask(mask[:3, :5], 8)
        return sum(
            cattn.attention(q, k, v, mask=x, block_mask=blocks)
            for x in (summary, cattn.summarize(mask))
        )

    expect_close(func.vmap(run, -1)(q, masks), map(run, q.unbind(-1), masks.unbind(-1)))
    masks.logical_not_()
    with pytest.raises(ValueError, match="mask was changed in place"):
        func.vmap(run, -1)(q, masks)


def test_dropout_follows_vmaps_randomness(device):
    tensors = draw(dense(1), 0, device)
    seeds = torch.arange(2 * SIZE, device=device).view(SIZE, 2)
    found = func.vmap(lambda seed: by_grad(tensors | {"seed": seed}, dropout=0.3))(seeds)
    expect_close(found, stack(by_autograd(tensors, dropout=0.3, seed=x) for x in seeds))

    def run(randomness):
        same = {name: x.expand(2, *x.shape) for name, x in tensors.items()}
        return func.vmap(by_grad, randomness=randomness)(same, dropout=0.3)[0]

    assert torch.equal(*run("same")) and not torch.equal(*run("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        run("error")


@pytest.mark.parametrize("name", ["plain", "shared sinks", "packed"])
@pytest.mark.parametrize("way", ["is_grads_batched", "vmap of autograd", "vmap of vjp"])
def test_batched_gradients(device, name, way, calls):
    learned, rest = split(draw(CASES[name][0], 0, device))

    def run(*tensors):
        return loss(dict(zip(learned, tensors, strict=True)), rest)[1]

    inputs = leaves(learned.values())
    results = run(*inputs)
    upstream = [*draw({"q": (SIZE, *results[0].shape), "k": (SIZE, *results[1].shape)}, 1).values()]
    upstream = [x.to(device) for x in upstream]
    differentiate = functools.partial(torch.autograd.grad, results, inputs, retain_graph=True)
    wanted = stack(map(differentiate, zip(*upstream, strict=True)))
    if way == "vmap of vjp":
        differentiate = func.vjp(run, *learned.values())[1]
    calls.clear()
    if way == "is_grads_batched":
        found = differentiate(upstream, is_grads_batched=True)
    else:
        found = func.vmap(differentiate)(upstream)
    assert len(calls) == 1
    expect_close(found, wanted)


def test_batched_gradients_of_the_lse_alone():
    def lse(x):
        return cattn.attention(x, x, x, return_lse=True)[1]

    jacobian = functools.partial(torch.autograd.functional.jacobian, lse, torch.randn(1, 3, 2, 8))
    expect_close([jacobian(vectorize=True)], [jacobian()])


def test_a_vjp_outlives_its_transform(device):
    tensors = draw(dense(2), 0, device)
    value, backward = func.vjp(lambda x: loss(x, {})[0], tensors)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            (found,) = backward(torch.ones_like(value))
        expect_close(found.values(), by_autograd(tensors)[2:])


def plain_sdpa(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(*arguments, **options)


def routed_sdpa(*arguments, **options):
    with cattn.route_sdpa():
        return functional.scaled_dot_product_attention(*arguments, **options)


@pytest.mark.parametrize("attend", [cattn.scaled_dot_product_attention, routed_sdpa])
@pytest.mark.parametrize("batch", [(), (2, 2), (2, 1, 2)])
def test_jacobians_of_pytorchs_attention(device, attend, batch, calls):
    shapes = {"q": (*batch, 3, 8), "k": (*batch, 5, 8), "v": (*batch, 5, 8), "bias": (*batch, 3, 5)}
    examples, stacked, _ = examples_of(shapes, "", device)

    def jacobians(attend):
        inputs = tuple(examples[0].values())
        return [
            *func.vmap(func.jacrev(attend, (0, 1, 2, 3)), -1)(*stacked.values()),
            *torch.autograd.functional.jacobian(attend, inputs, vectorize=True),
        ]

    expect_close(jacobians(attend), jacobians(plain_sdpa))
    assert len(calls) == 4


def test_flash_attns_stand_in_and_the_explicit_backward_pass():
    q, k, v, dout = torch.randn(4, SIZE, 2, 9, 2, 8)

    def explicit(q, k, v, dout):
        return cattn.attention_backward(dout, q, k, v, *cattn.attention(q, k, v, return_lse=True))

    def implicit(q, k, v, dout):
        return func.vjp(fa2.flash_attn_func, q, k, v)[1](dout)

    for each in (explicit, implicit):
        expect_close(func.vmap(each)(q, k, v, dout), stack(map(explicit, q, k, v, dout)))


@pytest.mark.parametrize("name", ["sinks", pytest.param("packed", marks=pytest.mark.sweep)])
def test_the_transforms_compile(name, calls, fresh_compiler):
    _, stacked, axes = examples_of(*CASES[name][:2])
    run = func.vmap(by_grad, (axes,))
    found = torch.compile(run, fullgraph=True, backend="aot_eager")(stacked)
    assert len(calls) == 2
    expect_close(found, run(stacked))


def test_functionalize_and_an_exported_program():
    class Attend(torch.nn.Module):
        def forward(self, x):
            return cattn.attention(x, x, x, causal=True).square().sum()

    x = torch.randn(SIZE, 1, 9, 2, 8)
    wanted = func.vmap(func.grad(Attend()))(x)
    for each in (func.functionalize(Attend()), torch.export.export(Attend(), (x[0],)).module()):
        expect_close(func.vmap(func.grad(each))(x), wanted)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v": (1, 33, 2, 8)}, r"v has shape \[1, 33, 2, 8\]"),
        ({"k": (2, 33, 3, 8), "v": (2, 33, 3, 8)}, "divide"),
        ({"mask": (2 * SIZE, 1, 1, 33)}, "mask has shape"),
        ({"mask": (4 * SIZE, 20, 33), "sinks": (4,)}, "mask has shape"),
        ({"sinks": (4 * SIZE,)}, "sinks has shape"),
        ({"k_lengths": [[9]]}, "k_lengths has 1 entries"),
        ({"q": (20, 4, 8)}, r"q has shape \[20, 4, 8\]"),
    ],
)
def test_folding_hides_no_wrong_shape(changes, message):
    _, stacked, axes = examples_of(dense(2) | changes, " ".join(changes))
    with pytest.raises(ValueError, match=message):
        func.vmap(lambda x: cattn.attention(**x), (axes,))(stacked)


def test_offsets_out_of_range_reach_no_other_example():
    x = torch.randn(2, 33, 2, 8)
    with pytest.raises(ValueError, match="is -1"):
        func.vmap(cattn.packed_attention)(x, x, x, torch.tensor([[0, 9, 35], [4, 9, 33]]))


X = torch.arange(48.0).cos().view(1, 3, 2, 8)


def total(x):
    return cattn.attention(x, x, x).square().sum()


def with_a_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


def tangent_of_a_gradient():
    x = X.clone().requires_grad_()
    out = cattn.attention(x, x, x)
    return with_a_tangent(lambda dout: torch.autograd.grad(out, x, dout), X)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: func.hessian(total)(X), "no second derivative"),
        (tangent_of_a_gradient, "dout has a tangent"),
        (lambda: func.jacrev(func.grad(total))(X), "no second derivative"),
        (lambda: func.grad(total)(X.clone().requires_grad_()).sum().backward(), "no second"),
        (
            lambda: func.grad(lambda x: cattn.attention(X, X, X, alibi=x).sum())(X[0, 0, :, 0]),
            "alibi",
        ),
        (lambda: func.vmap(lambda x: cattn.cache_attention(x, X, X, 3))(X[None]), "under vmap"),
        (lambda: func.vmap(lambda x: cattn.attention(x, x, x, out=x + 1))(X[None]), "under vmap"),
    ],
)
def test_what_has_no_rule_is_refused(run, message):
    with pytest.raises(NotImplementedError, match=message):
        run()
