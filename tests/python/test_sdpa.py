"""The stand-in for PyTorch's attention, beside the original in fp64."""

import inspect
import itertools

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.flop_counter import FlopCounterMode

import cattn
from harness.calls import watch
from harness.training import expect_close, leaves

sdpa = cattn.scaled_dot_product_attention
QUERIES, KEYS = 5, 7

# The leading axes of query, key and value, and the mask's whole shape.
SHAPES = {
    "no batch": ((), (), (), (QUERIES, KEYS)),
    "one axis": ((3,), (3,), (3,), (3, 1, KEYS)),
    "usual": ((2, 3), (2, 3), (2, 3), (2, 1, QUERIES, KEYS)),
    "no mask": ((2, 3, 2), (2, 3, 2), (2, 3, 2), None),
    "shared keys": ((2, 3), (), (1, 1), (KEYS,)),
    "shared queries": ((1,), (2, 3), (2, 1), (3, QUERIES, KEYS)),
    "one batch of queries": ((1, 3), (4, 3), (4, 3), (4, 1, 1, KEYS)),
    "one batch of grouped queries": ((1, 4), (3, 2), (3, 2), None),
    "values alone have heads": ((2, 1), (2, 1), (3,), (QUERIES, 1)),
    "groups": ((2, 6), (2, 2), (2, 2), (6, QUERIES, KEYS)),
    "unlike groups": ((2, 6), (2, 2), (1, 3), (1, KEYS)),
    "by the first axis": ((2, 3, 4), (2, 3, 2), (2, 3, 2), (2, 1, 1, QUERIES, KEYS)),
    "by the second axis": ((2, 3, 4), (2, 1, 2), (2, 3, 2), (3, 1, QUERIES, KEYS)),
    "by the first and heads": ((2, 3, 4), (2, 3, 2), (2, 3, 2), (2, 1, 4, QUERIES, KEYS)),
    "by heads": ((2, 3, 4), (2, 3, 4), (2, 3, 4), (4, QUERIES, KEYS)),
    "by all": ((2, 3, 2), (2, 3, 2), (2, 3, 2), (2, 3, 2, QUERIES, KEYS)),
    "alternating": ((2, 3, 1, 2, 2), (3, 1, 2, 2), (2, 2), (2, 1, 1, 2, 1, QUERIES, KEYS)),
}


def make(device, name, kind, dim=8):
    """The inputs, of which a float mask is the fourth that has a gradient, and the options."""
    torch.manual_seed(0)
    dtype = torch.float32 if device == "cpu" else torch.float16
    *leading, mask_shape = SHAPES[name]
    tails = [(QUERIES, dim), (KEYS, dim), (KEYS, 2 * dim)]
    tensors = [torch.randn(*a, *b).to(device, dtype) for a, b in zip(leading, tails, strict=True)]
    options = (
        {"enable_gqa": True} if len({x.shape[-3:-2] for x in tensors} - {(1,), ()}) > 1 else {}
    )
    if mask_shape and kind == "float":
        tensors.append(torch.randn(mask_shape).to(device, dtype))
    elif mask_shape and kind == "bool":
        visible = torch.rand(mask_shape) < 0.6
        visible[..., 0] = True
        options["attn_mask"] = visible.to(device)
    return tensors, options


def with_gradients(function, tensors, options):
    tensors = leaves(tensors)
    out = function(*tensors, **options)
    dout = torch.arange(out.numel(), device=out.device).cos().half().view(out.shape)
    return [out.detach(), *torch.autograd.grad(out, tensors, dout.to(out.dtype))]


def original(tensors, options):
    if "enable_gqa" in options and torch.__version__ < "2.5":
        pytest.skip("this PyTorch has no enable_gqa")
    with sdpa_kernel(SDPBackend.MATH):
        wide = [x.double() for x in tensors]
        results = with_gradients(functional.scaled_dot_product_attention, wide, options)
    return [x.to(tensors[0].dtype) for x in results]


@pytest.fixture
def masks_seen(monkeypatch):
    """Each mask, bias and gradient of a bias that reaches the extension."""
    problems = watch(monkeypatch, "forward", "forward_if_plain", "backward")
    return lambda: [
        problem[name]
        for problem in problems
        for name in (("dbias",) if "dout" in problem else ("mask", "bias"))
        if name in problem
    ]


def test_the_signature_is_pytorchs():
    parameters = inspect.signature(sdpa).parameters.values()
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    for ours, theirs in zip(parameters, schema.arguments, strict=False):
        default = None if ours.default is ours.empty else ours.default
        assert (ours.name, default) == (theirs.name, theirs.default_value)
        assert (ours.kind == ours.KEYWORD_ONLY) == theirs.kwarg_only


@pytest.mark.parametrize("kind", ["bool", "float"])
@pytest.mark.parametrize("name", SHAPES)
def test_shapes_broadcast_and_masks_do_not_grow(device, name, kind, masks_seen):
    tensors, options = make(device, name, kind)
    results, wanted = with_gradients(sdpa, tensors, options), original(tensors, options)
    if name == "values alone have heads" and kind == "float":  # a whole row's shift has no effect
        results, wanted = results[:4], wanted[:4]
    expect_close(results, wanted)
    if SHAPES[name][3]:
        mask = options.get("attn_mask", tensors[-1])
        assert [x.numel() for x in masks_seen()] == [mask.numel()] * (1 + (kind == "float"))
        assert masks_seen()[0].data_ptr() == mask.data_ptr()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: torch.cat([x, x], 1)[:, :3],
    ],
    ids=["transposed", "sliced"],
)
def test_a_mask_whose_strides_do_not_merge_is_read_in_place(device, change, masks_seen):
    (*inputs, mask), _ = make(device, "by all", "float")
    tensors = [*map(change, inputs), change(mask)]
    expect_close(with_gradients(sdpa, tensors, {}), original(tensors, {}))
    assert masks_seen()[0].data_ptr() == tensors[3].data_ptr()
    assert max(x.numel() for x in masks_seen()) < mask.numel()


def test_an_expanded_mask_is_read_in_place(device, masks_seen):
    tensors, options = make(device, "by the first and heads", "bool")
    mask = options["attn_mask"]
    out = sdpa(*tensors, mask.expand(2, 3, 4, QUERIES, KEYS), enable_gqa=True)
    assert [(x.data_ptr(), x.numel()) for x in masks_seen()] == [(mask.data_ptr(), mask.numel())]
    assert torch.equal(out, sdpa(*tensors, **options))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize("gap", [1, 3], ids=["dense", "of one projection"])
def test_the_result_has_the_layout_of_the_query(device, order, gap):
    (q, k, _), _ = make(device, "usual", None)
    back = [*map(order.index, range(3)), 3]
    dense = q.permute(*order, 3).contiguous()
    q = dense.repeat(1, 1, 1, gap)[..., :8].permute(back)
    out = sdpa(q, k, k)
    assert out.stride() == dense.permute(back).stride()
    if device == "cpu" and torch.__version__ >= "2.11":
        assert out.stride() == functional.scaled_dot_product_attention(q, k, k).stride()
    expect_close(with_gradients(sdpa, [q, k, k], {}), original([q, k, k], {}))


@pytest.mark.parametrize("name", SHAPES)
def test_contiguous_inputs_give_a_contiguous_result(device, name):
    tensors, options = make(device, name, "bool")
    assert sdpa(*tensors, **options).is_contiguous()


@pytest.mark.parametrize("keys", [3, KEYS])
def test_is_causal_starts_at_the_top_left(device, keys):
    (q, k, v), _ = make(device, "usual", None)
    tensors, options = [q, k[:, :, :keys], v[:, :, :keys]], {"is_causal": True, "scale": 0.2}
    expect_close(with_gradients(sdpa, tensors, options), original(tensors, options))


@pytest.mark.parametrize("kind", ["bool", "float"])
@pytest.mark.parametrize("name", ["no batch", "usual", "by heads", "by the second axis"])
def test_a_summary_as_the_mask(device, name, kind):
    tensors, options = make(device, name, kind)
    mask = options.pop("attn_mask") if kind == "bool" else tensors.pop()
    summary = cattn.summarize(mask)
    assert torch.equal(sdpa(*tensors, summary, **options), sdpa(*tensors, mask, **options))


@pytest.mark.parametrize("kind", [None, "bool", "float"])
@pytest.mark.parametrize("tokens_outside", [False, True])
def test_four_axes_take_a_short_way(device, tokens_outside, kind, monkeypatch):
    def draw(heads, tokens, dim):
        x = torch.randn(2, heads, tokens, dim, device=device).bfloat16()
        return x.transpose(1, 2).contiguous().transpose(1, 2) if tokens_outside else x

    inputs, bias = (draw(4, 5, 64), draw(2, 9, 64), draw(2, 9, 32)), torch.randn(4, 5, 9).to(device)
    mask = {None: None, "bool": bias > 0, "float": bias}[kind]
    options = {"is_causal": True, "scale": 0.3, "enable_gqa": True}
    learned = [*inputs, bias] if kind == "float" else inputs

    def run(*tensors):
        return sdpa(*[*tensors, mask][:4], **options)

    with FlopCounterMode(display=False):  # any mode sees the operators
        wanted = with_gradients(run, learned, {})
    calls = watch(monkeypatch, "forward_if_plain", "forward", "backward")
    out = run(*inputs)
    assert torch.equal(out, wanted[0]) and out.stride() == wanted[0].stride()
    expect_close(with_gradients(run, learned, {}), wanted)
    assert [call["q"].shape for call in calls] == [inputs[0].shape] * 3

    learned = leaves(learned)
    out = run(*learned)
    dout = torch.arange(out.numel(), device=device).cos().half().view(out.shape).to(out.dtype)
    expect_close(torch.autograd.grad(out, learned, dout, create_graph=True), wanted[1:])
    with pytest.raises(ValueError, match="With enable_gqa"):
        sdpa(*inputs, mask)


def test_a_scale_may_be_a_tensor_that_needs_no_gradient(device):
    tensors, _ = make(device, "usual", None)
    assert torch.equal(sdpa(*tensors, scale=torch.tensor(0.75)), sdpa(*tensors, scale=0.75))
    with pytest.raises(TypeError, match="scale is"):
        sdpa(*tensors, scale=torch.tensor(0.75, requires_grad=True))


def test_dropout_is_that_of_attention(device):
    tensors, _ = make(device, "usual", None)
    torch.manual_seed(1)
    out = sdpa(*tensors, None, 0.5)
    torch.manual_seed(1)
    wanted = cattn.attention(*(x.transpose(1, 2) for x in tensors), dropout=0.5)
    assert torch.equal(out, wanted.transpose(1, 2)) and not torch.equal(out, sdpa(*tensors))


@pytest.mark.parametrize(
    "leading", [(0,), (0, 2), (2, 0), (0, 3, 2), (2, 0, 2), (2, 3, 0)], ids=str
)
def test_empty_batches(leading):
    q, k = torch.ones(*leading, QUERIES, 8), torch.ones(KEYS, 8)
    mask = torch.ones(leading[0], *[1] * len(leading), KEYS)
    out, _, dk, _, dmask = with_gradients(sdpa, [q, k, k, mask], {})
    assert out.shape == q.shape and not dk.any() and not dmask.any()


@pytest.mark.parametrize(
    ("make_bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, KEYS - QUERIES)]
)
def test_pytorchs_causal_biases(device, make_bias, diagonal):
    tensors, _ = make(device, "usual", None)
    mask = torch.ones(QUERIES, KEYS, dtype=torch.bool, device=device).tril(diagonal)
    out = sdpa(*tensors, make_bias(QUERIES, KEYS))
    assert type(out) is torch.Tensor
    expect_close([out], [sdpa(*tensors, mask)])


@pytest.mark.parametrize("mask_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, mask_dtype):
    (*inputs, mask), _ = make(device, "usual", "float")
    mask = mask.to(mask_dtype)
    with torch.autocast(device, torch.bfloat16):
        out = sdpa(*inputs, mask)
    expect_close([out], [sdpa(*(x.bfloat16() for x in inputs), mask.float())])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("name", "dynamic"), [("groups", True), ("by the first and heads", False)])
def test_it_compiles(name, dynamic):
    tensors, options = make("cpu", name, "float")
    torch.compiler.reset()
    compiled = torch.compile(sdpa, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    expect_close(with_gradients(compiled, tensors, options), with_gradients(sdpa, tensors, options))


def chosen(mask, axis):
    """Indices along an axis of the mask, whose number depends on its contents."""
    return mask.movedim(axis, 0).flatten(1)[:, 0].nonzero()[:, 0]


def in_five_axes(q, k, mask):
    return sdpa(q.unflatten(1, (2, 2)), k[:, :, None], k[:, :, None], mask[:, None])


def with_sizes_from_data(q, k, mask):
    batch, queries, keys = (chosen(mask, axis) for axis in (0, 2, 3))
    q, k, mask = (
        q[batch][:, :, queries],
        k[batch][:, :, keys],
        mask[batch][:, :, queries][..., keys],
    )
    return sdpa(q, k, k, mask, enable_gqa=True), sdpa(q.sum(0), k, k, enable_gqa=True)


def with_sizes_of_the_inputs(q, k, mask):
    across = q.transpose(1, 2).contiguous().transpose(1, 2)
    return (
        sdpa(q[:1], k, k, mask, enable_gqa=True),
        sdpa(across, k, k, mask.float(), is_causal=True, enable_gqa=True),
        sdpa(q[:, 0], k[:, 0], k[:, 0], mask[:, 0]),
    )


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("function", [with_sizes_of_the_inputs, with_sizes_from_data, in_five_axes])
def test_one_exported_program_serves_all_sizes(function, strict):
    class Module(torch.nn.Module):
        def forward(self, q, k, mask):
            return function(q, k, mask)

    def draw(batch, queries, keys):
        q, k = torch.randn(batch, 4, queries, 8), torch.randn(batch, 2, keys, 8)
        return q, k, torch.rand(batch, 1, queries, keys) < 0.6

    torch.manual_seed(0)
    batch, queries, keys = torch.export.dims("batch", "queries", "keys")
    if function is in_five_axes and torch.__version__ < "2.12":  # whose flatten adds a vain guard
        queries = torch.export.Dim.DYNAMIC
    axes = ({0: batch, 2: queries}, {0: batch, 2: keys}, {0: batch, 2: queries, 3: keys})
    program = torch.export.export(Module(), draw(3, 5, 7), dynamic_shapes=axes, strict=strict)
    assert torch.ops.cattn.attention in {
        getattr(node.target, "overloadpacket", None) for node in program.graph.nodes
    }
    for sizes in [(2, 9, 9), (1, 1, 4), (4, 3, 1), (5, 70, 130)]:
        inputs = draw(*sizes)
        torch.testing.assert_close(program.module()(*inputs), function(*inputs))


X = torch.ones(2, 3, 4, 5, 8)
SCORES = r"broadcast to \[2, 3, 4, 5, 5\]"
WRONG = [
    (TypeError, "key is a numpy.ndarray", {"key": X.numpy()}),
    (TypeError, "attn_mask is a list", {"attn_mask": [True]}),
    (ValueError, r"value has shape \[8\]", {"value": torch.ones(8)}),
    (ValueError, r"shapes \[2, 3, 4, 5, 8\], \[2, 3, 4, 5, 4\] and", {"key": X[..., :4]}),
    (ValueError, r"and \[2, 3, 4, 4, 8\]", {"value": X[..., :4, :]}),
    (ValueError, r"\[2, 2, 4, 5, 8\].*broadcast", {"key": X[:, :2]}),
    (ValueError, "With enable_gqa", {"key": X[:, :, :2], "value": X[:, :, :2]}),
    (ValueError, r"\[2, 3, 3, 5, 8\].*divide", {"key": X[:, :, :3], "enable_gqa": True}),
    (ValueError, rf"shape \[3, 2, 1, 5, 5\].*{SCORES}", {"attn_mask": torch.ones(3, 2, 1, 5, 5)}),
    (ValueError, rf"shape \[1, 1, 1, 1, 1, 5\].*{SCORES}", {"attn_mask": torch.ones(*[1] * 5, 5)}),
    (TypeError, rf"\[5\] and is int64.*bool or float32.*{SCORES}", {"attn_mask": torch.arange(5)}),
    (ValueError, rf"\[5\].*be on cpu.*{SCORES}", {"attn_mask": torch.ones(5, device="meta")}),
    (ValueError, r"CausalBias of shape \[5, 6\].*\[5, 5\]", {"attn_mask": causal_upper_left(5, 6)}),
    (ValueError, "is_causal must", {"attn_mask": causal_upper_left(5, 5), "is_causal": True}),
    (ValueError, "dropout is 1.5", {"dropout_p": 1.5}),
]


@pytest.mark.parametrize(("error", "message", "changes"), WRONG, ids=[row[1] for row in WRONG])
def test_wrong_arguments(error, message, changes):
    with pytest.raises(error, match=message):
        sdpa(**{"query": X, "key": X, "value": X} | changes)
