"""Eager training: autograd, autocast, checkpointing and CUDA graphs."""

import contextlib
import functools
import gc
import weakref

import pytest
import torch
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import cattn
import cattn.ops
from harness.accuracy import check, expect_same_bits
from harness.calls import watch
from harness.cases import KINDS, Case, packing
from harness.passes import check_true_gradients, train
from harness.reference import tile_of
from harness.training import Block, expect_close, keeping, leaves, step, through_autograd


class Watching(TorchDispatchMode):
    """Notes the operators of cattn that run."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "cattn":
            self.seen.append(function.name())
        return function(*args, **(kwargs or {}))


@pytest.fixture(params=["direct", "operator"])
def route(request):
    """Any dispatch mode sends the calls through the operators."""
    with Watching() if request.param == "operator" else contextlib.nullcontext():
        yield


@pytest.fixture
def small(device):
    return Case(device, torch.bfloat16, queries=40, keys=50, causal=True, deterministic=True)


@pytest.mark.parametrize("kind", KINDS)
def test_autograd_gives_the_explicit_gradients(device, kind, route):
    case = Case(device, torch.bfloat16, deterministic=True, **KINDS[kind])
    rules = {"scale": -0.2, "chunk": 90, "query_position": 7}
    for each in (case, case.but(with_dlse=True, **rules), case.but(out_dtype=torch.float32)):
        expect_same_bits(through_autograd(each, each.inputs()), train(each))


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_are_the_derivatives_of_the_definition(device, kind):
    """PyTorch differentiates the forward reference, so no formula is shared with cattn."""
    case = Case(device, torch.float32, with_dlse=True, **KINDS[kind])

    def definition(q, k, v):
        tile = tile_of(case, *(x.detach() for x in (q, k, v)))
        queries, keys = tile.queries, tile.keys
        q = queries.gather(q, tile.heads)
        k, v = (keys.gather(x, tile.kv_heads).repeat_interleave(2, 1) for x in (k, v))
        powers = (q @ k.mT * tile.scale).exp() * ~tile.hidden
        sums = powers.sum(-1, keepdim=True).clamp(min=1e-100)
        out = queries.scatter(powers / sums @ v, 0)
        return out, queries.scatter(sums.log()[..., 0], 0).mT

    wanted = through_autograd(case, [x.double() for x in case.inputs()], definition)
    expect_close(through_autograd(case, case.inputs()), [x.float() for x in wanted])


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, lse: out.sum(),
        lambda out, lse: lse.sum(),
        lambda out, lse: out.mean(1).square().sum() + lse.mT.contiguous().square().sum(),
        lambda out, lse: out.permute(3, 2, 1, 0).contiguous().square().sum(),
        lambda out, lse: torch._neg_view(out).square().sum() + torch._neg_view(lse).sum(),
        lambda out, lse: out.sgn().sum() + lse.sum(),
    ],
    ids=["expanded", "lse alone", "both", "transposed", "negated", "lazy zeros"],
)
def test_any_upstream_gradient(small, loss, route):
    inputs = leaves(small.inputs())
    results = small.run(*inputs)
    got = torch.autograd.grad(loss(*results), inputs)
    out, lse = results = leaves(results)
    upstream = torch.autograd.grad(loss(out, lse), results, materialize_grads=True)
    dout, dlse = (
        torch.zeros_like(x).add_(y.detach()) for x, y in zip(results, upstream, strict=True)
    )
    wanted = train(small, inputs, (dout, dlse))
    assert all(map(torch.equal, got, wanted)) and got[0].any()


@pytest.mark.parametrize("index", range(3))
def test_only_one_input_needs_a_gradient(small, index, route):
    inputs = small.inputs()
    inputs[index] = torch.nn.Parameter(inputs[index])
    out, _ = small.run(*inputs)
    out.backward(small.upstream()[0])
    expect_same_bits([inputs[index].grad], [train(small)[index]])
    with torch.no_grad():
        assert not small.run(*inputs)[0].requires_grad


def test_offsets_in_any_form_last_until_the_backward(device, route):
    case = Case(device, torch.bfloat16, deterministic=True, **KINDS["packed"])
    forms = {"q_offsets": case.q_offsets, "k_offsets": torch.tensor(case.k_offsets, device=device)}
    got = through_autograd(case, case.inputs(), functools.partial(case.run, **forms))
    expect_same_bits(got, train(case))


@pytest.mark.parametrize("changed", ["q", "out", "k_lengths", "into"])
def test_changing_a_saved_tensor_is_noticed(small, changed, route):
    q, k, v = (x * 1 for x in leaves(small.inputs()))
    lengths = torch.tensor([50, 9], dtype=torch.int32, device=small.device)
    out, _ = small.run(q, k, v, k_lengths=lengths)
    with torch.no_grad():
        if changed == "into":
            small.backward(*small.tensors(), into=(q, None, None))
        else:
            {"q": q, "out": out, "k_lengths": lengths}[changed].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_only_linear_memory_is_saved_and_none_is_kept(small, route):
    saved, inputs = [], leaves(small.inputs())
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape), lambda x: x):
        out, lse = small.run(*inputs)
    assert saved == [x.shape for x in (*inputs, out, lse, out, lse)]  # each with its remainder
    gc.disable()
    try:
        references = [weakref.ref(x) for x in (*inputs, *small.run(*inputs))]
        del inputs, out, lse
        assert [reference() for reference in references] == [None] * 5
    finally:
        gc.enable()


def test_a_second_derivative_is_refused(small, route):
    inputs = leaves(small.inputs())
    out, lse = small.run(*inputs)
    dout, _ = small.upstream()
    implicit = torch.autograd.grad(out, inputs, dout, create_graph=True)
    explicit = small.backward(*inputs, out, lse, dout, None)
    for gradients, wanted in (implicit, train(small)), (explicit, small.backward(*small.tensors())):
        expect_same_bits([x.detach() for x in gradients], wanted)
        with pytest.raises(NotImplementedError, match="cattn has no second derivative"):
            gradients[0].sum().backward()


@pytest.mark.parametrize(("asked", "globally"), [(False, False), (True, False), (False, True)])
def test_determinism_reaches_the_library(small, asked, globally, route, monkeypatch):
    calls = watch(monkeypatch, "backward")
    # The public setter also imports Inductor.
    torch._C._set_deterministic_algorithms(globally)
    try:
        through_autograd(small.but(deterministic=asked), small.inputs())
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert [x.get("deterministic", False) for x in calls] == [asked or globally]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(small, dtype, route):
    case = small.but(dtype=dtype)
    q, k, v = small.inputs()
    mixed = (q.float(), k, v.half())
    tensors = case.tensors([x.to(dtype) for x in mixed])
    with torch.autocast(case.device, dtype):
        assert case.run(q, k, v)[0].dtype == dtype
        expect_same_bits(case.run(*mixed), tensors[3:5])
        expect_same_bits(cattn.ops.attention(*mixed, causal=True), tensors[3:5])
        gradients = through_autograd(case, mixed)
        assert case.but(out_dtype=torch.float32).run(*mixed)[0].dtype == torch.float32
    wanted = [x.to(y.dtype) for x, y in zip(train(case, tensors[:3]), mixed, strict=True)]
    expect_same_bits(gradients, wanted)


def block_on(device):
    block = Block().to(device, torch.bfloat16)
    x = torch.randn(90, Block.WIDTH).to(device, torch.bfloat16).requires_grad_()
    return block, x, torch.tensor([0, 20, 20, 85], dtype=torch.int32, device=device)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    block, x, offsets = block_on(device)
    _, *wanted = step(block, block, x, offsets)
    checkpoint.checkpoint(
        block, x, offsets, use_reentrant=reentrant
    ).float().square().sum().backward()
    assert all(map(torch.equal, (p.grad for p in block.parameters()), wanted))


@pytest.mark.parametrize(("kept", "forwards"), [([torch.ops.cattn.attention.training], 1), ([], 2)])
def test_selective_checkpointing_by_the_operators_name(device, kept, forwards):
    block, x, offsets = block_on(device)
    contexts = keeping(kept)
    run = functools.partial(checkpoint.checkpoint, block, use_reentrant=False, context_fn=contexts)
    with Watching() as watching:
        results = step(block, run, x, offsets)
    assert watching.seen == ["cattn::attention.training"] * forwards + ["cattn::attention_backward"]
    assert all(map(torch.equal, results, step(block, block, x, offsets)))


@pytest.mark.gpu
def test_the_backward_follows_the_forwards_stream(lending):
    case = Case("cuda", torch.bfloat16, deterministic=True, **KINDS["packed"])
    tensors, sequences, stream = case.tensors(), case.sequences(), torch.cuda.Stream()
    wanted = train(case)
    for cycles in (1, 20_000_000):  # a stream's first allocations may wait for the device
        inputs, late = leaves(tensors[:3]), torch.full_like(tensors[5], torch.nan)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            out, _ = case.run(*inputs, **sequences)
            torch.cuda._sleep(cycles)
            gradients = torch.autograd.grad(out, inputs, late.copy_(tensors[5]))
        torch.cuda.synchronize()
        expect_same_bits(gradients, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_graph_replays_follow_the_inputs_and_offsets(deterministic):
    batches = [
        packing([1, 1, 1], tail=897),
        packing([300] * 3),
        packing([0, 899, 1], [5, 600, 295]),
    ]
    base = Case("cuda", torch.bfloat16, causal=True, deterministic=deterministic)
    cases = [base.but(seed=seed, **fields) for seed, fields in enumerate(batches)]
    held = [*cases[0].inputs(), cases[0].upstream()[0]]
    sequences = cases[0].sequences()

    def both_passes():
        inputs = leaves(held[:3])
        out, lse = cases[0].run(*inputs, **sequences)
        return out.detach(), lse.detach(), torch.autograd.grad(out, inputs, held[3])

    graph, (out, lse, gradients) = capture(both_passes)
    for case in cases * 2:
        fresh = (*case.inputs(), case.upstream()[0], *case.sequences().values())
        for x, values in zip((*held, *sequences.values()), fresh, strict=True):
            x.copy_(values)
        graph.replay()
        check(case, held[:3], (out, lse))
        check_true_gradients(case, gradients, held[:3], (held[3], None))


def capture(work):
    """Runs the work once on a side stream, as PyTorch asks, and then records it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        results = work()
    return graph, results


def trainer(x, offsets):
    block = Block().to(x.device)
    optimizer = torch.optim.SGD(block.parameters(), lr=1.0)

    def take_step():
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
            block(x, offsets).float().square().mean().backward()
        optimizer.step()

    return block, take_step


@pytest.mark.gpu
def test_a_whole_training_step_in_a_graph():
    x = torch.randn(600, Block.WIDTH, device="cuda")
    offsets = torch.tensor([0, 100, 600], dtype=torch.int32, device="cuda")
    (eager, train_eagerly), (graphed, take_step) = trainer(x, offsets), trainer(x, offsets)
    graph, _ = capture(take_step)
    train_eagerly()
    for middle in (0, 333, 599):
        offsets[1] = middle
        x.normal_()
        graph.replay()
        train_eagerly()
        expect_close([p.grad for p in graphed.parameters()], [p.grad for p in eager.parameters()])
    expect_close(graphed.parameters(), eager.parameters())


def test_given_gradients_are_written_though_the_inputs_need_one():
    q, k, v = (torch.randn(2, 8, 4, 16, requires_grad=True) for _ in range(3))
    out, lse = cattn.attention(q, k, v, return_lse=True)
    dout, packed = torch.randn_like(out), torch.empty(2, 8, 3, 4, 16)
    dq, dk, dv = packed.unbind(2)
    cattn.attention_backward(dout, q, k, v, out, lse, dq=dq, dk=dk, dv=dv)
    assert not packed.requires_grad
    assert torch.equal(packed, torch.stack(torch.autograd.grad(out, (q, k, v), dout), 2))


@pytest.mark.parametrize("watched", [False, True])
def test_a_given_gradient_may_not_be_an_input(watched):
    q, k, v = torch.randn(2, 8, 4, 16, requires_grad=True), *torch.randn(2, 2, 8, 4, 16)
    out, lse = cattn.attention(q, k, v, return_lse=True)
    before = v.clone()
    watching = Watching() if watched else contextlib.nullcontext()
    with watching, pytest.raises(ValueError, match="dq overlaps v"):
        cattn.attention_backward(torch.ones_like(out), q, k, v, out, lse, dq=v)
    assert torch.equal(v, before)


def test_the_explicit_backward_follows_autocast():
    inputs = torch.randn(3, 2, 8, 4, 16)
    with torch.autocast("cpu", torch.bfloat16):
        out, lse = cattn.attention(*inputs, return_lse=True)
        got = cattn.attention_backward(out, *inputs, out, lse)
    expect_same_bits(got, cattn.attention_backward(out, *inputs.bfloat16(), out, lse))


@pytest.mark.parametrize("name", ["dq", "dk", "dv"])
def test_a_given_gradient_must_follow_autocast_too(name, route):
    inputs, target = torch.randn(3, 2, 8, 4, 16), torch.empty(2, 8, 4, 16)
    with torch.autocast("cpu", torch.bfloat16):
        out, lse = cattn.attention(*inputs, return_lse=True)
        cattn.attention_backward(out, *inputs, out, lse, **{name: target.bfloat16()})
        with pytest.raises(ValueError, match=f"{name} is .*bfloat16, to which autocast casts"):
            cattn.attention_backward(out, *inputs, out, lse, **{name: target})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fp32_queries_of_576_columns_over_16_bit_keys(dtype, route):
    q, k, v = torch.randn(1, 9, 2, 576), torch.randn(1, 20, 1, 576), torch.randn(1, 20, 1, 64)
    narrow = leaves([q, k.to(dtype), v.to(dtype)])
    results = []
    for inputs in (narrow, leaves([x.float() for x in narrow])):
        out = cattn.attention(*inputs, causal=True)
        results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    wanted = [x.to(like.dtype) for x, like in zip(results[1], [q, *narrow], strict=True)]
    expect_close(results[0], wanted)
