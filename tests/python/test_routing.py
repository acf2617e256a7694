"""route_sdpa: which calls reach cattn, by count, and that they give what PyTorch gives."""

import functools
import gc
import itertools
import threading
import warnings
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import cattn
from cattn.torch import routing as torch_routing
from harness.calls import watch_forward_passes
from harness.training import expect_close, frugal_inductor, step

PYTORCHS = functional.scaled_dot_product_attention
pytestmark = pytest.mark.filterwarnings("error:cattn leaves")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Every warning is yet to be given, and the routing must have ended afterwards."""
    torch_routing._warned.clear()
    yield watch_forward_passes(monkeypatch)
    assert functional.scaled_dot_product_attention is PYTORCHS


def attend(x, *arguments, **named):
    return functional.scaled_dot_product_attention(x, x, x, *arguments, **named)


def tokens(device="cpu", shape=(2, 3, 5, 8)):
    torch.manual_seed(0)
    return torch.randn(shape).to(device)


def test_a_block_routes_only_its_own_calls(device, calls):
    x = tokens(device)
    wanted = attend(x, is_causal=True, scale=0.3)
    with cattn.route_sdpa():
        ours = attend(x, is_causal=True, scale=0.3)
        imported_meanwhile = functional.scaled_dot_product_attention
    expect_close([ours.view(6, 5, 8)], [wanted.reshape(6, 5, 8)])
    attend(x), imported_meanwhile(x, x, x)
    assert len(calls) == 1


def test_a_call_routes_every_thread_until_the_last_one_is_closed(calls):
    first, second = cattn.route_sdpa(), cattn.route_sdpa()
    first.close(), first.close()
    thread = threading.Thread(target=attend, args=[tokens()])
    thread.start(), thread.join()
    second.close()
    attend(tokens())
    assert len(calls) == 1
    with pytest.raises(RuntimeError, match="is closed"), first:
        pass


def test_an_exception_leaves_pytorch_as_it_was():
    module = torch.utils.checkpoint
    owners = (functional, module._CheckpointFrame, torch.autograd.function.BackwardCFunction)
    owners += (saved_tensors_hooks,)
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(ValueError, match="dropout is 2"), cattn.route_sdpa():
        attend(tokens(), dropout_p=2.0)
    assert before == [dict(vars(owner)) for owner in owners]
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("training", [True, False], ids=["training", "fast path"])
@pytest.mark.parametrize("padded", [False, True], ids=["even", "padded"])
def test_multihead_attention(device, training, padded, calls):
    x = tokens(device, (2, 5, 32))
    layer = nn.MultiheadAttention(32, 4, batch_first=True).to(device).train(training)
    padding = (torch.arange(5) >= torch.tensor([[5], [2]])).to(device) if padded else None

    def run(x):
        return layer(x, x, x, key_padding_mask=padding, need_weights=False)[0]

    def results():
        with torch.set_grad_enabled(training):
            return step(layer, run, x) if training else [run(x)]

    wanted = results()
    with cattn.route_sdpa():
        expect_close(results(), wanted)
    assert len(calls) == 1


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_transformer_in_inference(device, calls):
    x = tokens(device, (2, 5, 32))
    model = nn.Transformer(32, 4, 2, 1, 32, batch_first=True).to(device).eval()
    padding = (torch.arange(5) >= torch.tensor([[5], [2]])).to(device)
    masks = {
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
        "tgt_mask": model.generate_square_subsequent_mask(5, device),
    }
    with torch.no_grad():
        wanted = model(x, x, **masks)
        with cattn.route_sdpa():
            expect_close([model(x, x, **masks)], [wanted])
    assert len(calls) == 2 + 2


class OwnCheckpoint(torch.autograd.Function):
    """As libraries for large models write theirs."""

    @staticmethod
    def forward(ctx, run_function, x, depth):
        ctx.block, ctx.x, ctx.depth = run_function, x.detach(), depth
        torch.manual_seed(1)
        return run_function(x, depth)

    @staticmethod
    @torch.enable_grad()
    def backward(ctx, gradient):
        torch.manual_seed(1)
        ctx.block(ctx.x.requires_grad_(), ctx.depth).backward(gradient)
        return None, ctx.x.grad, None


def checkpoint_by_hooks(block, x, depth):
    """It saves each tensor's index, and runs the block again when the first is needed."""
    indices, again = itertools.count(), []

    def unpack(index):
        if not again:
            torch.manual_seed(1)
            with torch.enable_grad(), saved_tensors_hooks(lambda y: again.append(y.detach()), id):
                block(x.detach().requires_grad_(), 0)
        return again[index]

    with saved_tensors_hooks(lambda _: next(indices), unpack):
        out = block(x, 0)
    return out.sin() if depth else out


CHECKPOINTS = {
    "by hooks": checkpoint_by_hooks,
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "not reentrant": functools.partial(checkpoint, use_reentrant=False),
    "another library's": OwnCheckpoint.apply,
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize(
    ("forward", "backward"),
    [(cattn.route_sdpa, nullcontext), (nullcontext, cattn.route_sdpa), (cattn.route_sdpa,) * 2],
)
def test_a_checkpoint_is_recomputed_by_the_attention_that_made_it(
    device, forward, backward, kind, depth, calls
):
    x = tokens(device).requires_grad_()

    def block(x, depth):
        if depth == 0:
            return attend(x, dropout_p=0.5).sin()
        return CHECKPOINTS[kind](block, x, depth - 1).sin()

    def gradient(run):
        torch.manual_seed(1)
        with forward():
            out = run(x)
        x.grad = None
        with backward():
            out.sum().backward()
        return x.grad

    wanted = gradient(lambda x: block(x, 0).sin().sin() if depth == 2 else block(x, 0).sin())
    expect_close([gradient(lambda x: block(x, depth))], [wanted])
    assert len(calls) >= 3 if forward is cattn.route_sdpa else not calls


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant", "another library's"])
@pytest.mark.parametrize(
    ("forward", "backward"), [(cattn.route_sdpa, nullcontext), (nullcontext, cattn.route_sdpa)]
)
def test_so_is_a_compiled_block(forward, backward, kind, calls, fresh_compiler):
    block = torch.compile(lambda x, _: attend(x).sin(), fullgraph=True, backend="eager")
    with forward():
        out = CHECKPOINTS[kind](block, tokens().requires_grad_(), 0)
    with backward():
        out.sum().backward()
    assert len(calls) == (2 if forward is cattn.route_sdpa else 0)


def test_a_routed_graph_is_freed_without_the_collector(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    with cattn.route_sdpa():
        node = weakref.ref(OwnCheckpoint.apply(attend, tokens().requires_grad_(), None).grad_fn)
    assert node() is None


@pytest.mark.parametrize("error", [RuntimeError, NotImplementedError])
def test_a_device_that_the_library_cannot_use_stays_with_pytorch(error, calls, monkeypatch):
    def plan(*_):
        raise error("the NVIDIA driver is too old")

    monkeypatch.setattr(torch_routing, "plan", plan)
    monkeypatch.setattr(torch_routing, "_refusals", {})
    wanted = attend(tokens())
    with cattn.route_sdpa(), pytest.warns(UserWarning, match="driver is too old"):
        assert torch.equal(attend(tokens()), wanted) and not calls


def with_weights():
    x = tokens(shape=(5, 2, 8))
    return nn.MultiheadAttention(8, 2)(x, x, x)[1]


LEFT_TO_PYTORCH = {
    "the dtype is torch.float64": lambda: attend(tokens().double()),
    "the device is meta": lambda: torch.tensor(attend(tokens("meta")).shape),
    "a head dimension": lambda: attend(tokens(shape=(1, 1, 2, 513))),
    "nested": lambda: attend(torch.nested.nested_tensor(list(tokens()))).unbind()[0],
    "takes a second": lambda: torch.func.hessian(attend)(tokens(shape=(2, 3))),
    "derivative of it": lambda: torch.func.jacfwd(torch.func.jacfwd(attend))(tokens(shape=(2, 3))),
    "second derivative": lambda: torch.func.jacrev(torch.func.jacrev(attend))(tokens(shape=(2, 3))),
    "need_weights=False": with_weights,
}


@pytest.mark.parametrize("reason", LEFT_TO_PYTORCH)
def test_what_cattn_does_not_take_stays_with_one_warning(reason, calls):
    run = LEFT_TO_PYTORCH[reason]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wanted = run()
        with cattn.route_sdpa():
            assert torch.equal(run(), wanted) and torch.equal(run(), wanted)
    ours = [str(x.message) for x in caught if "cattn" in str(x.message)]
    assert len(ours) == 1 and reason in ours[0] and not calls


def test_a_causal_bias_keeps_its_meaning_on_every_path(calls):
    k = tokens()
    q, bias = k[:, :, :2], causal_lower_right(2, 5)
    wanted = PYTORCHS(q, k, k, bias)
    with cattn.route_sdpa():
        routed = functional.scaled_dot_product_attention(q, k, k, bias)
        assert len(calls) == 1
        imported_before = PYTORCHS(q, k, k, bias)
        with pytest.warns(UserWarning, match="float64"):
            wide = functional.scaled_dot_product_attention(q.double(), k.double(), k.double(), bias)
    expect_close([routed, imported_before, wide.float()], [wanted] * 3)


def test_compiled_code_follows_the_routing(device, calls, fresh_compiler):
    x = tokens(device)
    compiled = torch.compile(lambda x: attend(x, is_causal=True), fullgraph=True, backend="eager")
    wanted = compiled(x)
    with cattn.route_sdpa():
        expect_close([compiled(x)], [wanted])
        with pytest.warns(UserWarning, match="float64"):
            compiled(x.double())
    compiled(x)
    assert len(calls) == 1


def test_a_routing_counts_the_calls_of_its_time():
    with cattn.route_sdpa() as outer:
        attend(tokens())
        with cattn.route_sdpa() as inner, pytest.warns(UserWarning, match="float64"):
            attend(tokens()), attend(tokens().double())
        attend(tokens())
    with cattn.route_sdpa():
        attend(tokens())
    assert [(x.calls, x.left_to_pytorch) for x in (outer, inner)] == [(3, 1), (1, 1)]


def second_derivative(x):
    (gradient,) = torch.autograd.grad(attend(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)[0]


def test_the_math_back_end_stays_with_pytorch_and_has_a_second_derivative(device):
    x, both = tokens(device).requires_grad_(), [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
    with sdpa_kernel(SDPBackend.MATH):
        wanted = second_derivative(x)
    with cattn.route_sdpa() as routing:
        with sdpa_kernel(SDPBackend.MATH):
            expect_close([second_derivative(x)], [wanted])
        with sdpa_kernel(both, set_priority=True):
            attend(x)
        assert (routing.calls, routing.left_to_pytorch) == (0, 2)
        for choice in (sdpa_kernel(both), sdpa_kernel(SDPBackend.CUDNN_ATTENTION)):
            with choice, pytest.raises(NotImplementedError, match=r"SDPBackend\.MATH"):
                second_derivative(x)


@pytest.mark.parametrize("first", [True, False], ids=["math first", "math second"])
def test_compiled_code_follows_sdpa_kernel(first, calls, fresh_compiler):
    def twice(x):
        with sdpa_kernel(SDPBackend.MATH):
            x = attend(x)
        return attend(x)

    x, compiled = tokens(), torch.compile(twice, fullgraph=True, backend="aot_eager")
    wanted = twice(x)
    with cattn.route_sdpa() as routing:
        for is_math in (first, not first) * 2:
            calls.clear()
            with sdpa_kernel(SDPBackend.MATH) if is_math else nullcontext():
                expect_close([compiled(x)], [wanted])
            assert len(calls) == (0 if is_math else 1)
    assert (routing.calls, routing.left_to_pytorch) == (1, 3)  # in two traces


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_multihead_attention(backend, calls, fresh_compiler):
    """The compiler keeps the layer as one node, so its cache on disk might not see the change."""
    x, layer = tokens(shape=(5, 2, 32)), nn.MultiheadAttention(32, 4)

    def run(x):
        return layer(x, x, x, need_weights=False)[0]

    compiled = torch.compile(run, fullgraph=True, backend=backend)
    with frugal_inductor():
        wanted = step(layer, compiled, x)
        with cattn.route_sdpa():
            expect_close(step(layer, compiled, x), wanted)
            with sdpa_kernel(SDPBackend.MATH):
                expect_close(step(layer, compiled, x), wanted)
        step(layer, compiled, x)
    assert len(calls) == 1


@pytest.mark.sweep
def test_a_compiled_checkpoint(calls, fresh_compiler):
    x = tokens().requires_grad_()

    def run(x):
        return checkpoint(lambda x: attend(x).sin(), x, use_reentrant=False).sum()

    wanted = torch.autograd.grad(run(x), x)
    with cattn.route_sdpa():
        loss = torch.compile(run, fullgraph=True, backend="aot_eager")(x)
    expect_close(torch.autograd.grad(loss, x), wanted)
    assert len(calls) == 2
