"""How masks, biases and the other modifiers reach the library, from NumPy and from PyTorch."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import cattn
import cattn.ops
from cattn.arrays import numpy as numpy_layer
from every_modifier import (
    HEADS,
    KEYS,
    QUERIES,
    by_autograd,
    explicitly,
    make,
    summarized,
    with_remainders,
)
from harness.accuracy import expect_same_bits
from harness.calls import watch
from harness.training import expect_close, keeping, leaves


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@pytest.fixture(params=["direct", "operators"])
def route(request):
    with Watching() if request.param == "operators" else contextlib.nullcontext():
        yield


def to_numpy(x):
    if isinstance(x, cattn.BlockMask):
        return cattn.BlockMask(to_numpy(x.blocks), x.size)
    if not isinstance(x, torch.Tensor):
        return x
    is_bf16 = x.dtype == torch.bfloat16
    return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bf16 else x.numpy()


# ---- Both passes ---------------------------------------------------------------------------------


def test_autograd_gives_the_explicit_gradients(device, route):
    inputs, options = make(device)
    expect_same_bits(by_autograd(inputs, options), with_remainders(inputs, options))


def test_summaries_change_nothing(device, route, lending):
    inputs, options = make(device)
    expect_same_bits(explicitly(inputs, summarized(options)), explicitly(inputs, options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_numpy_gives_the_same_bits(dtype):
    inputs, options = make(dtype=dtype)
    arrays = {name: to_numpy(x) for name, x in options.items()} | {"seed": np.array([7, 0])}
    results = explicitly(list(map(to_numpy, inputs)), summarized(arrays))
    expect_same_bits(list(map(torch.from_numpy, results)), explicitly(inputs, options))


def test_numpy_keeps_a_byte_swapped_bias_broadcast():
    inputs = list(map(to_numpy, make()[0]))
    row = np.linspace(-1, 1, KEYS, dtype=np.float32)
    bias = np.broadcast_to(row.astype(">f4"), (QUERIES, KEYS))
    assert numpy_layer._readable("bias", bias).strides == (0, 4)
    assert np.array_equal(cattn.attention(*inputs, bias=bias), cattn.attention(*inputs, bias=row))


@pytest.mark.parametrize("learned", ["q", "bias", "sinks"])
def test_only_the_gradients_that_are_needed_are_computed(device, learned, route, monkeypatch):
    (q, k, v), options = make(device)
    wanted = with_remainders((q, k, v), options)[{"q": 1, "bias": 4, "sinks": 5}[learned]]
    calls = watch(monkeypatch, "backward")
    leaf = options.get(learned, q).requires_grad_()
    out = cattn.attention(q, k, v, **summarized(options))
    expect_same_bits(torch.autograd.grad(out, leaf, out.detach()), [wanted])
    assert [x in calls[0] for x in ("dbias", "dsinks")] == [learned == "bias", learned == "sinks"]


def test_slopes_cannot_be_learned(route):
    inputs, options = make()
    alibi = options["alibi"].requires_grad_()
    with pytest.raises(NotImplementedError, match="alibi requires a gradient"):
        cattn.attention(*inputs, alibi=alibi)
    with pytest.raises(NotImplementedError, match="alibi requires a gradient"):
        cattn.ops.attention(*inputs, alibi=alibi)
    with torch.no_grad():
        out = cattn.attention(*inputs, alibi=alibi)
    expect_same_bits([out], [cattn.attention(*inputs, alibi=alibi.detach())])


def test_second_derivatives_of_a_bias_are_refused():
    inputs, options = make()
    bias = options["bias"]
    out = cattn.attention(*inputs, bias=bias.requires_grad_())
    (dbias,) = torch.autograd.grad(out.sum(), bias, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dbias.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_a_bias_of_any_float_dtype(device, dtype, route):
    inputs, options = make(device, torch.bfloat16)
    bias = options["bias"].to(dtype)
    *wanted, dbias, _ = explicitly(inputs, options | {"bias": bias.float()})
    for run in (explicitly, by_autograd):
        *results, got, _ = run(inputs, options | {"bias": bias})
        expect_close(results, wanted)
        torch.testing.assert_close(got, dbias.to(dtype), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("convert", [lambda x: x, to_numpy], ids=["torch", "numpy"])
def test_a_float64_bias_stays_broadcast_and_finite(convert, monkeypatch):
    inputs, calls = make(dtype=torch.float32)[0], watch(monkeypatch, "forward")
    lowest = torch.full((KEYS,), torch.finfo(torch.float64).min, dtype=torch.float64)
    out = cattn.attention(*map(convert, inputs), bias=convert(lowest.expand(QUERIES, KEYS)))
    assert np.isfinite(np.asarray(calls[0]["bias"])).all()
    assert np.asarray(calls[0]["bias"]).strides == (0, 4)
    expect_close([torch.as_tensor(out)], [cattn.attention(0 * inputs[0], *inputs[1:])])


def test_a_negated_view_as_the_bias(device):
    inputs, options = make(device)
    negated = options | {"bias": torch._neg_view(-options["bias"])}
    expect_same_bits(explicitly(inputs, summarized(negated)), explicitly(inputs, options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_autocast_never_rounds_a_bias(device, dtype, route):
    inputs, options = make(device, dtype)
    with torch.autocast(device, torch.bfloat16):
        results = by_autograd(inputs, options)
        from_summaries = cattn.attention(*inputs, **summarized(options))
    rounded = [x.bfloat16() for x in inputs]
    out, *gradients, dsinks = with_remainders(rounded, options)
    wanted = [out, out, *(x.to(dtype) for x in gradients), dsinks]
    expect_same_bits([from_summaries, *results], wanted)


def test_packed_sequences_count_from_their_own_start(device, route):
    (q, k, v), options = make(device)
    offsets = [0, QUERIES, 2 * QUERIES], [0, KEYS, 2 * KEYS]
    out = cattn.packed_attention(*(x.flatten(0, 1) for x in (q, k, v)), *offsets, **options)
    expect_close([out], [cattn.attention(q, k, v, **options).flatten(0, 1)])


def test_a_softcap_of_0_is_none(device, route):
    inputs, options = make(device)
    zero, none = (explicitly(inputs, options | {"softcap": cap}) for cap in (0, None))
    expect_same_bits(zero, none)
    expect_same_bits([cattn.attention(*inputs, softcap=0.0)], [cattn.attention(*inputs)])
    assert cattn.plan(*inputs, softcap=0) == cattn.plan(*inputs)


def test_plans(device):
    inputs, options = make(device)
    state = torch.get_rng_state()
    for more in ({}, {"backward": True}, {"backward": True, "with_dbias": True}):
        plan = cattn.plan(*inputs, **options | {"seed": None}, **more)
        assert plan.kernel in cattn.kernels(device)
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(ValueError, match="dbias is set; it needs bias"):
        cattn.plan(*inputs, backward=True, with_dbias=True)


def test_meta_tensors_give_shapes():
    inputs, options = make("meta")
    results = by_autograd(
        inputs, options | {"mask": cattn.summarize(options["mask"]), "seed": None}
    )
    wanted = [inputs[0], *inputs, options["bias"], options["sinks"]]
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in wanted]


# ---- Dropout -------------------------------------------------------------------------------------


def test_forms_of_the_seed(device, route):
    inputs, _ = make(device)

    def drop(seed):
        return cattn.attention(*inputs, dropout=0.5, seed=seed)

    def tensor(*values):
        return torch.tensor(values, device=device)

    for forms in (
        (5, np.int64(5), (5, 0), [5, 0], tensor(5, 0)),
        ((5, 9), tensor(5, 0, 9)[::2]),
        (2**64 - 1, -1, tensor(-1, 0)),
        ((2**63, 2**63 + 1), tensor(-(2**63), 1 - 2**63)),
    ):
        expect_same_bits(list(map(drop, forms[1:])), [drop(forms[0])] * len(forms[1:]))
        assert not torch.equal(drop(forms[0]), drop(0))
    assert not torch.equal(drop((5, 9)), drop(5))


@pytest.mark.parametrize(
    ("convert", "seed"),
    [(torch.clone, torch.manual_seed), (to_numpy, np.random.seed)],
    ids=["torch", "numpy"],
)
def test_dropout_follows_the_librarys_generator(device, convert, seed):
    inputs = list(map(convert, make("cpu" if convert is to_numpy else device)[0]))

    def drop(value=None):
        if value is not None:
            seed(value)
        cattn.attention(*inputs, dropout=0.0, softcap=1.0)
        return cattn.attention(*inputs, dropout=0.5)

    first, second = drop(1), drop()
    assert (first == drop(1)).all() and (second == drop()).all()
    assert (first != second).any() and (first != drop(2)).any()


def test_no_dropout_draws_nothing():
    inputs, options = make()
    state = torch.get_rng_state()
    cattn.attention(*inputs, **options | {"dropout": 0, "seed": None})
    cattn.attention(*inputs, **options)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_checkpointing_drops_the_same_weights_again(device, kind):
    inputs, options = make(device)
    settings = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        settings["context_fn"] = keeping([cattn.ops.attention])
    options = summarized(options) | {"seed": None}

    def attend(q, k, v, bias):
        return cattn.attention(q, k, v, **options | {"bias": bias}).square()

    def gradients(run):
        torch.manual_seed(3)
        learned = leaves([*inputs, options["bias"].tensor])
        run(*learned).sum().backward()
        return [x.grad for x in learned]

    again = gradients(lambda *tensors: checkpoint.checkpoint(attend, *tensors, **settings))
    expect_same_bits(again, gradients(attend))


@pytest.mark.gpu
def test_each_replay_drops_other_weights_and_follows_the_mask():
    inputs, options = make("cuda")
    options["seed"] = None

    def work():
        return by_autograd(inputs, options | {"mask": cattn.summarize(options["mask"])})

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        results = work()
    for seed in (1, 2):
        options["mask"].logical_not_()
        torch.manual_seed(seed)
        wanted = work(), work()
        assert not torch.equal(wanted[0][0], wanted[1][0])
        torch.manual_seed(seed)
        for eager in wanted:
            graph.replay()
            expect_same_bits(results, eager)


# ---- Errors --------------------------------------------------------------------------------------


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def true(*shape):
    return ones(*shape, dtype=torch.bool)


SCORES = r"broadcast to \[2, 4, 70, 130\], which is \[batch, heads, queries, keys\]"
WRONG = [
    (ValueError, rf"mask has shape \[2, 130\] .*{SCORES}", {"mask": true(2, KEYS)}),
    (ValueError, rf"mask has shape \[1, 1, 1, 1, 1\] .*{SCORES}", {"mask": true(1, 1, 1, 1, 1)}),
    (ValueError, rf"bias has shape \[2, 70, 130\] .*{SCORES}", {"bias": ones(2, QUERIES, KEYS)}),
    (TypeError, rf"mask has shape \[130\] and is float32.*bias=.*{SCORES}", {"mask": ones(KEYS)}),
    (TypeError, rf"mask .* is int64.*be bool and {SCORES}", {"mask": ones(KEYS).long()}),
    (TypeError, rf"bias has shape \[130\] and is bool.*mask=.*{SCORES}", {"bias": true(KEYS)}),
    (TypeError, "mask is a list", {"mask": [True]}),
    (TypeError, "bias is a float", {"bias": 1.0}),
    (TypeError, "block_mask is a .*; it must be a cattn.BlockMask", {"block_mask": true(1, 1)}),
    (ValueError, r"\[2, 2\] .* to \[2, 4, 2, 3\]", {"block_mask": cattn.BlockMask(true(2, 2), 64)}),
    (TypeError, "block_mask .* be bool", {"block_mask": cattn.BlockMask(ones(2, 3), 64)}),
    (ValueError, r"size is \(64, 0\)", {"block_mask": cattn.BlockMask(true(1), (64, 0))}),
    (TypeError, "size is 1.5", {"block_mask": cattn.BlockMask(true(1), 1.5)}),
    (ValueError, r"alibi has shape \[2\] .* to \[2, 4\]", {"alibi": ones(2)}),
    (ValueError, r"sinks has shape \[1\]; it must be \[4\]", {"sinks": ones(1)}),
    (TypeError, "sinks .* is int64", {"sinks": ones(HEADS).long()}),
    (TypeError, "softcap is True", {"softcap": True}),
    (TypeError, "softcap is False", {"softcap": np.False_}),
    (TypeError, "dropout is True", {"dropout": True}),
    (ValueError, "softcap is -1", {"softcap": -1.0}),
    (TypeError, "softcap is .*; it must be a number", {"softcap": ones()}),
    (ValueError, "dropout is -0.1", {"dropout": -0.1, "seed": 0}),
    (TypeError, "dropout is .*; it must be a number", {"dropout": ones(), "seed": 0}),
    (TypeError, "seed is 1.5", {"dropout": 0.1, "seed": 1.5}),
    (TypeError, "seed is 'x'", {"seed": "x"}),
    (TypeError, r"seed is \(1, 2, 3\)", {"dropout": 0.1, "seed": (1, 2, 3)}),
    (ValueError, "seed is .* 64 bits", {"dropout": 0.1, "seed": 2**64}),
    (TypeError, "seed has dtype .*int32", {"dropout": 0.1, "seed": ones(2).int()}),
    (ValueError, r"seed has shape .* be \[2\]", {"dropout": 0.1, "seed": ones(1).long()}),
]


@pytest.mark.parametrize(("error", "message", "options"), WRONG, ids=[row[1][:32] for row in WRONG])
def test_wrong_modifiers(error, message, options):
    inputs, _ = make()
    for watching in (contextlib.nullcontext(), Watching()):
        with watching, pytest.raises(error, match=message):
            cattn.attention(*inputs, **options)
    with pytest.raises(error, match=message):
        cattn.plan(*map(to_numpy, inputs), **{name: to_numpy(x) for name, x in options.items()})


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_a_mask_on_another_device(device, name):
    inputs, options = make(device)
    other = "meta" if device == "cpu" else "cpu"
    message = rf"{name} has shape \[.*70, 130\] and is .* on {other}; .* on {device}.*{SCORES}"
    with pytest.raises(ValueError, match=message):
        cattn.attention(*inputs, **{name: options[name].to(other)})


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_pytorchs_causal_bias_is_refused(name):
    x, causal = ones(1, 5, HEADS, 8), causal_lower_right(5, 5)
    for call in (cattn.attention, cattn.plan):
        with pytest.raises(TypeError, match=f"{name} is a CausalBias.*causal=True"):
            call(x, x, x, **{name: causal})
    with pytest.raises(TypeError, match="mask_or_bias is a CausalBias"):
        cattn.summarize(causal)


def test_errors_name_no_private_module():
    inputs, _ = make()
    with pytest.raises(TypeError, match=r"mask is a cattn\.BlockMask;"):
        cattn.attention(*inputs, mask=cattn.BlockMask(true(1), 64))
    with pytest.raises(TypeError, match=r"block_mask is a cattn\.Summary;"):
        cattn.attention(*inputs, block_mask=cattn.summarize(true(1)))
    with pytest.raises(TypeError, match="bias is a TorchDispatchMode;"):
        cattn.attention(*inputs, bias=TorchDispatchMode())


def test_wrong_masks_of_a_packed_batch():
    x = ones(9, HEADS, 8)
    with pytest.raises(ValueError, match=r"\[3, 1, 9, 9\] .* to \[2, 4, most queries, most keys\]"):
        cattn.packed_attention(x, x, x, [0, 4, 9], mask=true(3, 1, 9, 9))
    with pytest.raises(ValueError, match="a length of 5; it must be at most 4"):
        cattn.packed_attention(x, x, x, [0, 4, 9], mask=true(4, 4))


@pytest.mark.parametrize("shape", [(9, 11), (11,), (9, 1), (1, HEADS, 5, 11)], ids=str)
@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.parametrize("convert", [lambda x: x, to_numpy], ids=["torch", "numpy"])
def test_a_mask_over_all_the_packed_tokens_is_refused(convert, name, shape, route):
    q, k = convert(ones(9, HEADS, 8)), convert(ones(11, HEADS, 8))
    x, offsets = true(*shape) if name == "mask" else ones(*shape), ([0, 4, 9], [0, 6, 11])
    out, lse = cattn.packed_attention(q, k, k, *offsets, return_lse=True)
    message = rf"{name} has shape \[{str(list(shape))[1:-1]}\], .* tokens, \[9, 11\]; .* batch of 1"
    for given in (convert(x), cattn.summarize(convert(x))):
        for call, arrays in [
            (cattn.packed_attention, (q, k, k)),
            (cattn.plan, (q, k, k)),
            (cattn.attention_backward, (out, q, k, k, out, lse)),
        ]:
            with pytest.raises(ValueError, match=message):
                call(*arrays, *offsets, **{name: given})


def test_masks_that_only_resemble_one_over_all_the_packed_tokens():
    torch.manual_seed(0)
    x, mask = torch.randn(9, HEADS, 8), torch.rand(10, 10) < 0.7

    def attend(offsets, mask):
        return cattn.packed_attention(x, x, x, offsets, mask=mask)

    corners = [attend([0, 4, 9], m) for m in (mask[:8, :8], mask[:9, :9].expand(2, 1, 9, 9))]
    expect_same_bits(corners, [attend([0, 4, 9], mask[:5, :5])] * 2)
    expect_close([attend([0, 9], mask[:9, :9])], [attend([0, 9], mask)])
    one = cattn.packed_attention(x[:1], x, x, [0, 0, 1], [0, 4, 9], mask=mask[:1, :5])
    expect_close([one], [cattn.attention(x[None, :1], *[x[None, 4:]] * 2, mask=mask[:1, :5])[0]])


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (TypeError, "seed is None", {"seed": None}),
        (ValueError, "dbias is given; it needs bias", {"bias": None, "dbias": ones(1)}),
        (ValueError, r"dbias .*\[4, 70, 130\].* not \[70, 130\]", {"dbias": ones(QUERIES, KEYS)}),
        (ValueError, "dsinks .* dtype .*float16", {"dsinks": ones(HEADS).half()}),
    ],
    ids=["seed", "no bias", "dbias", "dsinks"],
)
@pytest.mark.parametrize("convert", [lambda x: x, to_numpy], ids=["torch", "numpy"])
def test_wrong_arguments_of_the_backward(error, message, changes, convert):
    inputs, options = make()
    out, lse = cattn.attention(*inputs, return_lse=True)
    options = {name: convert(x) for name, x in (options | changes).items()}
    with pytest.raises(error, match=message):
        cattn.attention_backward(*map(convert, (out, *inputs, out, lse)), **options)


@pytest.mark.parametrize("convert", [lambda x: x, to_numpy], ids=["torch", "numpy"])
def test_what_cannot_be_summarized(convert):
    for error, message, x in [
        (TypeError, "mask_or_bias is a list", [True]),
        (TypeError, "mask_or_bias has dtype .*int64", ones(3).long()),
        (ValueError, "mask_or_bias has shape .* at most 4 axes", true(1, 1, 1, 2, 2)),
    ]:
        with pytest.raises(error, match=message):
            cattn.summarize(convert(x))
