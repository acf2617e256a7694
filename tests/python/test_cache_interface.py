"""How Python takes the calls for serving: forms of arguments, errors, NumPy and compilers."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

import cattn
import cattn.ops
from harness.accuracy import bits, expect_same_bits
from harness.caches import FP8, LATENT, Served, Step
from harness.calls import watch
from harness.training import frugal_inductor

NUMPY_TYPES = {torch.bfloat16: ml_dtypes.bfloat16, FP8: ml_dtypes.float8_e4m3fn}

KINDS = {
    "decode": {"queries": (1, 1, 1)},
    "packed": {"window": (9, 0), "softcap": 4.0, "alibi": "sequence", "sinks": True, "tree": 4},
    "rows": {"form": "left padded", "page": None, "cache_rows": True, "k_starts": (0, 3, 1)},
    "fp8": {"cache_dtype": FP8, "scales": "head", "invariant": True, "out_dtype": torch.float32},
    "latent": LATENT | {"cache_dtype": FP8, "scales": "number"},
}


pytestmark = pytest.mark.usefixtures("fresh_compiler")


def whole_step(device, kind="decode", **fields):
    """The arguments of a call that turns, appends and attends."""
    step = Step(device, torch.bfloat16, (1, 11, 4), (20, 33, 4), dim=32)
    served = Served(step.but(**KINDS[kind] | fields))
    given, angles = served.arguments, served.uniform(100, 8)
    for name in "k" if served.step.latent else "kv":
        given[name] = served.uniform(*served.q_shape, *given[f"{name}_cache"].shape[2:]).bfloat16()
    rotary = cattn.Rotary(angles.cos(), angles.sin())
    return given | {"rotary": rotary, "return_lse": True, "_literal": True}


def expect_like_eager(run, device, kind, **fields):
    """`run` takes the arguments of a step, and must give its results and change its cache."""
    ours, eager = whole_step(device, kind, **fields), whole_step(device, kind, **fields)
    expect_same_bits(run(ours), cattn.cache_attention(**eager))
    for name in ("q", "k_cache", "v_cache"):
        expect_same_bits([ours[name]], [eager[name]])


def to_numpy(x):
    return bits(x).numpy().view(NUMPY_TYPES[x.dtype]) if x.dtype in NUMPY_TYPES else x.numpy()


def from_numpy(x):
    is_bf16 = x.dtype == ml_dtypes.bfloat16
    return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16) if is_bf16 else torch.tensor(x)


@pytest.mark.parametrize("kind", KINDS)
def test_numpy_gives_the_same_bits(kind):
    def run(given):
        given = tree_map_only(torch.Tensor, to_numpy, given)
        given["out_dtype"] = given["out_dtype"] and np.float32
        return [from_numpy(x) for x in cattn.cache_attention(**given)]

    expect_like_eager(run, "cpu", kind)


def test_numpy_appends_and_merges():
    cache, k = np.zeros((3, 2, 1, 4), np.float16), np.ones((3, 1, 4), np.float32)
    cattn.append(cache, None, k.cumsum(0), None, slots=[5, -1, 0])
    assert cache[..., 0, 0].tolist() == [[3, 0], [0, 0], [0, 1]]
    lses = np.log([[[1] * 3], [[3] * 3]], dtype=np.float32)
    out, lse = cattn.merge([k, 5 * k], lses, out_dtype=np.float16)
    assert out.dtype == np.float16 and (out == 4).all() and np.allclose(lse, np.log(4))


def test_numpy_never_copies_a_cache():
    x = np.ones((1, 1, 1, 4), np.float32)
    with pytest.raises(ValueError, match="k_cache is read-only"):
        cattn.append(np.broadcast_to(x, x.shape), None, x, None)
    with pytest.raises(ValueError, match="v_cache must be aligned and in native byte order"):
        cattn.cache_attention(x, x, x.astype(x.dtype.newbyteorder()), None)


INTEGERS = {
    "lists": torch.Tensor.tolist,
    "int64": torch.Tensor.long,
    "on the host": torch.Tensor.cpu,
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "sliced": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
}


@pytest.mark.parametrize("form", INTEGERS)
@pytest.mark.parametrize("kind", ["packed", "rows"])
def test_forms_of_integers(device, kind, form, lending):
    def run(given):
        names = [name for name, x in given.items() if getattr(x, "dtype", None) == torch.int32]
        return cattn.cache_attention(**given | {x: INTEGERS[form](given[x]) for x in names})

    expect_like_eager(run, device, kind, poison=True)


LENGTHS = {
    "int": lambda _: 32,
    "np.int64": lambda _: np.int64(32),
    "0-d on the host": lambda _: torch.tensor(32),
    "0-d int32": lambda device: torch.tensor(32, dtype=torch.int32, device=device),
    "0-d int64": lambda device: torch.tensor(32, device=device),
}
FULL = {"keys": (32,) * 3, "page": None, "room": 32}


@pytest.mark.parametrize("form", LENGTHS)
def test_one_length_for_all(device, form):
    def run(given):
        return cattn.cache_attention(**given | {"k_lengths": LENGTHS[form](device)})

    expect_like_eager(run, device, "decode", **FULL)


def test_numpy_takes_a_length_without_axes():
    cache, k = np.zeros((2, 3, 1, 1), np.float32), np.ones((2, 1, 1, 1), np.float32)
    cattn.append(cache, None, k, None, np.array(2))
    assert cache[..., 0, 0].tolist() == [[0, 1, 0]] * 2


def test_no_lengths_mean_a_full_cache(device):
    given = whole_step(device, **FULL) | dict.fromkeys(("k", "v", "rotary"))
    unsaid = cattn.cache_attention(**given | {"k_lengths": None})
    expect_same_bits(unsaid, cattn.cache_attention(**given))


@pytest.fixture(params=["torch", "numpy"])
def in_library(request):
    """Brings a call's arguments to each array library in turn."""
    convert = to_numpy if request.param == "numpy" else lambda x: x
    return lambda given: tree_map_only(torch.Tensor, convert, given)


@pytest.mark.parametrize("number", [2**32, -(2**32)])
@pytest.mark.parametrize("name", ["page_table", "cache_rows", "slots", "positions"])
def test_a_wide_integer_neither_wraps_around_nor_is_misquoted(in_library, name, number):
    given = whole_step("cpu", "rows" if name == "cache_rows" else "decode")
    shape = given[name].shape if name in ("page_table", "cache_rows") else (3, 1)
    with pytest.raises(ValueError, match=f"^{name}.* {number};"):
        cattn.cache_attention(**in_library(given | {name: torch.full(shape, number)}))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.int32], ids=str)
@pytest.mark.parametrize(
    ("name", "wanted"), [("k_scale", "float32"), ("v_scale", "float32"), ("tree_mask", "bool")]
)
def test_only_the_dtype_that_is_taken_is_offered(in_library, name, wanted, dtype):
    given = whole_step("cpu", cache_dtype=FP8) | {name: torch.ones(1, 1, dtype=dtype)}
    with pytest.raises(TypeError, match=f"^{name} has dtype .*; it must be {wanted}$"):
        cattn.cache_attention(**in_library(given))


def test_append_refuses_to_guess(in_library):
    cache, k, angles = torch.zeros(2, 4, 1, 8), torch.ones(2, 1, 1, 8), torch.ones(9, 4)
    given = {"k_cache": cache, "v_cache": cache.clone(), "k": k, "v": k, "slots": [[0], [1]]}
    for message, changes in [
        ("k_lengths and slots are both absent", {"slots": None}),
        ("k_lengths and positions are both absent", {"rotary": cattn.Rotary(angles, angles)}),
        ("v is absent; it must be given, unless v_cache is", {"v": None}),
        ("v_cache is a view of k_cache's .* no v$", {"v_cache": cache[..., :4], "v": k[..., :4]}),
    ]:
        with pytest.raises(ValueError, match=f"^{message}"):
            cattn.append(**in_library(given | changes))
    assert not cache.any()
    cattn.append(**in_library(given | {"k": k[:0], "v": k[:0], "slots": torch.ones(0, 1).int()}))


@pytest.mark.parametrize("value_dim", [4, 8])
def test_compiled_code_leaves_out_v_only_for_a_view_of_the_keys(value_dim):
    cache, k = torch.zeros(2, 4, 1, 8), torch.ones(2, 1, 1, 8)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def append(v_cache):
        cattn.append(cache, cache[..., :value_dim] if v_cache is None else v_cache, k, None, 1)

    with pytest.raises(ValueError, match=r"^v is absent"):
        append(torch.zeros(2, 4, 1, value_dim))
    assert not cache.any()
    append(None)
    assert torch.equal(cache[:, :1], k)


WRONG = [
    (TypeError, "k_cache is a list", {"k_cache": [1.0]}),
    (TypeError, "v_cache is a NoneType", {"v_cache": None}),
    (TypeError, "k_cache has dtype torch.float64", {"k_cache": torch.Tensor.double}),
    (ValueError, "k_cache is fp32", {"k_cache": torch.Tensor.float}),
    (ValueError, "v_cache is fp16", {"v_cache": torch.Tensor.half}),
    (ValueError, "k_cache has shape", {"k_cache": lambda x: x[0]}),
    (ValueError, "v_cache has shape", {"v_cache": lambda x: x[:, :5]}),
    (ValueError, "v_cache has strides", {"v_cache": lambda x: x.mT.contiguous().mT}),
    (ValueError, "k_cache is a negated view", {"k_cache": torch._neg_view}),
    (ValueError, "k_lengths has 2 entries", {"k_lengths": [5, 5]}),
    (ValueError, "k_lengths is -1", {"k_lengths": -1}),
    (TypeError, "k_lengths", {"k_lengths": 2.5}),
    (TypeError, "k_lengths", {"k_lengths": True}),
    (ValueError, "page_table has shape", {"page_table": lambda x: x[:2]}),
    (ValueError, "page_table has shape", {"page_table": lambda x: x[:, 0]}),
    (ValueError, "page_table has shape", {"page_table": lambda x: x[:, :0]}),
    (TypeError, "page_table has dtype", {"page_table": torch.Tensor.float}),
    (TypeError, "page_table must be", {"page_table": [[0], [1, 2], [3]]}),
    (ValueError, "k_cache has a batch of", {"page_table": None}),
    (ValueError, "page_table and cache_rows are both given", {"cache_rows": [0, 1, 2]}),
    (ValueError, "k_scale is given, and k_cache is bf16", {"k_scale": 2.0}),
    (ValueError, "v_scale is 0", {"v_scale": 0}),
    (TypeError, "k_scale is a str", {"k_scale": "1"}),
    (TypeError, "tree_mask has dtype", {"tree_mask": torch.ones(2, 2)}),
    (ValueError, "tree_mask has shape", {"tree_mask": torch.ones(2, 3).bool()}),
    (ValueError, "tree_mask has shape [1];", {"tree_mask": torch.ones(1).bool()}),
    (ValueError, "tree_mask has shape [1, 3, 2, 2]", {"tree_mask": torch.ones(1, 3, 2, 2).bool()}),
    (ValueError, "tree_mask is for 65 queries", {"tree_mask": torch.ones(65, 65).bool()}),
    (ValueError, "sinks has shape", {"sinks": torch.ones(3)}),
    (ValueError, "sinks has shape", {"sinks": torch.ones(1, 4)}),
    (ValueError, "alibi has shape [2, 4]", {"alibi": torch.ones(2, 4)}),
    (ValueError, "window[0] is -1", {"window": (-1, 0)}),
    (TypeError, "out_dtype is", {"out_dtype": torch.float16}),
    (TypeError, "k is None", {"k": None}),
    (ValueError, "v is absent", {"v": None}),
    (ValueError, "k_lengths and slots are both absent", {"k_lengths": None}),
    (ValueError, "k has a batch of 2", dict.fromkeys("kv", lambda x: x[:2])),
    (ValueError, "has shape", dict.fromkeys("kv", lambda x: x.repeat(1, 2, 1, 1))),
    (ValueError, "k has shape", {"k": lambda x: x[:, :, :1]}),
    (ValueError, "v is fp16", {"v": torch.Tensor.half}),
    (ValueError, "slots has shape", {"slots": [1, 2, 3]}),
    (TypeError, "it needs rotary", {"rotary": None, "positions": [[1]] * 3}),
    (TypeError, "it must be a cattn.Rotary", {"rotary": tuple}),
    (ValueError, "rotary.column is 17", {"rotary": lambda x: x._replace(column=17)}),
    (ValueError, "rotary.sin has shape", {"rotary": lambda x: x._replace(sin=x.sin[0])}),
    (ValueError, "sin has shape", {"rotary": lambda x: x._replace(sin=x.sin[:5])}),
    (NotImplementedError, "q requires a gradient", {"q": torch.Tensor.requires_grad_}),
]


@pytest.mark.parametrize(
    ("error", "message", "changes"), WRONG, ids=lambda x: x if isinstance(x, str) else ""
)
def test_a_wrong_argument_is_named_and_nothing_is_written(device, error, message, changes):
    given = whole_step(device)
    before = given["k_cache"].clone()
    changes = tree_map_only(torch.Tensor, lambda x: x.to(device), changes)
    changes = {name: x(given[name]) if callable(x) else x for name, x in changes.items()}
    with pytest.raises(error, match=re.escape(message)):
        cattn.cache_attention(**given | changes)
    expect_same_bits([given["k_cache"]], [before])


def test_append_knows_its_arguments_by_their_own_names():
    cache, k = torch.zeros(2, 4, 1, 8), torch.ones(3, 1, 8)
    with pytest.raises(ValueError, match=r"^offsets\[2\] is 4; .* k has 3 tokens"):
        cattn.append(cache, None, k, None, [2, 2], offsets=[0, 1, 4])
    with pytest.raises(TypeError, match="v is given; it needs v_cache"):
        cattn.append(cache, None, k, k, slots=[0, 1, 2])
    with pytest.raises(TypeError, match=r"k_cache is a numpy\.ndarray"):
        cattn.append(cache.numpy(), None, k, None, slots=[0, 1, 2])


@pytest.mark.gpu
def test_what_a_gpu_cannot_read_in_place_is_refused():
    q, cache = torch.ones(2, 1, 1, 1, 64, dtype=torch.bfloat16, device="cuda")
    for wrong in (
        [q.float(), cache],
        [q[..., :12], cache[..., :12]],
        [q[..., :8], cache[..., 1:9]],
    ):
        with pytest.raises(NotImplementedError, match="k_cache is"):
            cattn.cache_attention(*wrong, wrong[1], None)
    with pytest.raises(ValueError, match="v_cache is on cpu"):
        cattn.cache_attention(q, cache, cache.cpu(), None)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["k_lengths", "page_table"])
def test_integers_on_the_host_are_refused_in_a_graph(name):
    given = whole_step("cuda")
    given[name] = given[name].tolist()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        given["q"] = 2 * given["q"]
        with pytest.raises(ValueError, match=f"{name} is on the host"):
            cattn.cache_attention(**given)


def test_autograd_notices_an_append():
    cache, weight = torch.zeros(1, 1, 1, 8), torch.ones(8, requires_grad=True)
    loss = (cache * weight).sum()
    cattn.append(cache, None, cache + 1, None, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_parameters_are_taken(mode):
    with mode():
        given = whole_step("cpu", "packed")
        given["sinks"] = torch.nn.Parameter(given["sinks"])
        results = cattn.cache_attention(**given)
    expect_same_bits(results, cattn.cache_attention(**whole_step("cpu", "packed")))


def test_negated_views_count_as_their_values():
    def run(given):
        return cattn.cache_attention(**given | {x: torch._neg_view(-given[x]) for x in "qkv"})

    expect_like_eager(run, "cpu", "decode")


def test_autocast_brings_the_tokens_to_the_dtype_of_the_cache(device):
    def run(given):
        with torch.autocast(device, torch.bfloat16):
            return cattn.cache_attention(**given | {x: given[x].float() for x in "qkv"})

    expect_like_eager(run, device, "decode")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast_serves_a_cache_of_another_dtype_than_its_own(device, dtype):
    q, k, v = torch.randn(3, 2, 5, 2, 16, dtype=torch.bfloat16, device=device)
    caches = torch.randn(2, 2, 9, 2, 16, dtype=dtype, device=device)
    expected = cattn.cache_attention(q.to(dtype), *caches.clone(), 9, k=k.to(dtype), v=v.to(dtype))
    with torch.autocast(device, torch.bfloat16):
        out = cattn.cache_attention(q, *caches, 9, k=k, v=v)
    assert out.dtype == dtype and torch.equal(out, expected)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_every_option_compiles(kind):
    compiled = torch.compile(cattn.cache_attention, backend="aot_eager", fullgraph=True)
    expect_like_eager(lambda given: compiled(**given), "cpu", kind)


@pytest.mark.patience(150)
def test_inductor_writes_in_place_and_never_recompiles(device, monkeypatch):
    """The caches are views of one tensor, as those of a model's layers often are."""
    steps = watch(monkeypatch, "forward")

    @torch.compile(fullgraph=True, dynamic=True)
    def compiled(both, given):
        return cattn.cache_attention(**given | {"k_cache": both[0], "v_cache": both[1]})

    def run(given):
        both = torch.stack([given["k_cache"], given["v_cache"]])
        results = compiled(both, given | {"k_cache": None, "v_cache": None})
        assert steps.pop()["k_cache"].data_ptr() == both.data_ptr()
        given["k_cache"], given["v_cache"] = both
        return results

    fields = {"heads": 14, "tree": None, "room": 200}
    with frugal_inductor(), torch._dynamo.config.patch(error_on_recompile=True):
        for queries, keys in [((1, 11, 5), (20, 70, 9)), ((30, 0, 1), (31, 5, 95))]:
            expect_like_eager(run, device, "packed", queries=queries, keys=keys, **fields)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    class Decode(torch.nn.Module):
        def forward(self, q, k_cache, v_cache, k_lengths, page_table, k, v, cos, sin):
            options = {"page_table": page_table, "rotary": cattn.Rotary(cos, sin)}
            out, lse = cattn.cache_attention(
                q, k_cache, v_cache, k_lengths, k=k, v=v, return_lse=True, **options
            )
            return cattn.merge([out], [lse])

    def flatten(given):
        names = ("q", "k_cache", "v_cache", "k_lengths", "page_table", "k", "v")
        return (*map(given.get, names), *given["rotary"][:2])

    program = torch.export.export(Decode(), flatten(whole_step("cpu")), strict=strict)
    expect_like_eager(lambda given: program.module()(*flatten(given)), "cpu", "decode", seed=1)


def test_opcheck():
    given = whole_step("cpu", "packed")
    cache = (given["k_cache"].clone(), given["v_cache"].clone())
    placing = (given["q_offsets"], None, given["k_lengths"], None, None, given["page_table"])
    placing += (None,) * 3
    new = (given["k"], given["v"], *given["rotary"][:2], None, None, True, 4)
    options = (
        given["tree_mask"],
        given["sinks"],
        given["alibi"],
        4.0,
        True,
        None,
        9,
        0,
        None,
        False,
    )
    parts = [torch.randn(2, *shape, requires_grad=True) for shape in [(5, 3, 8), (3, 5)]]
    quick = ("test_schema", "test_faketensor", "test_autograd_registration")
    for operator, arguments in [
        (cattn.ops.append, (*cache, given["q"], *placing, *new)),
        (cattn.ops.cache_attention, (given["q"], *cache, None, *placing, *options)),
        (cattn.ops.merge, (*map(list, parts), torch.bfloat16)),
    ]:
        torch.library.opcheck(operator, arguments, test_utils=quick)


@pytest.mark.parametrize("mode", ["meta", "fake"])
@pytest.mark.parametrize("kind", ["packed", "fp8"])
def test_tensors_without_data_give_shapes(mode, kind):
    convert = FakeTensorMode().from_tensor if mode == "fake" else lambda x: x.to("meta")
    given = whole_step("cpu", kind)
    out, lse = cattn.cache_attention(**tree_map_only(torch.Tensor, convert, given))
    for got, real in zip(cattn.merge([out], [lse]), cattn.cache_attention(**given), strict=True):
        assert (got.shape, got.dtype, type(got)) == (real.shape, real.dtype, type(out))


def test_merge_compiles_with_its_gradients():
    def merged(outs, lses):
        out, lse = cattn.merge(outs, lses)
        return out.square().sum() + lse.square().sum()

    parts = [torch.randn(3, *shape, requires_grad=True) for shape in [(5, 3, 8), (3, 5)]]
    compiled = torch.compile(merged, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(*parts), parts) for f in (compiled, merged)))


OUT, LSE = torch.ones(2, 5, 3, 8), torch.ones(2, 3, 5)


@pytest.mark.parametrize(
    ("error", "message", "outs", "lses"),
    [
        (ValueError, "at least one", [], []),
        (ValueError, "outs has 2 parts and lses has 1", [OUT, OUT], [LSE]),
        (TypeError, "outs[1] is a numpy.ndarray", [OUT, OUT.numpy()], [LSE, LSE]),
        (TypeError, "torch.float64", [OUT.double()], [LSE]),
        (ValueError, "outs[1] has shape", [OUT, OUT[:1]], [LSE, LSE]),
        (ValueError, "outs[0] has shape", [OUT[0, 0]], [LSE[0, 0]]),
        (ValueError, "lses[1] has shape [2, 5, 3]", [OUT, OUT], [LSE, LSE.mT]),
        (ValueError, "lses[0] is fp16", [OUT], [LSE.half()]),
        (ValueError, "outs[40] has shape", [OUT] * 40 + [OUT[:1]], [LSE] * 41),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_wrong_parts(error, message, outs, lses):
    with pytest.raises(error, match=re.escape(message)):
        cattn.merge(outs, lses)


@pytest.mark.parametrize("compiled", [False, True])
def test_left_padding_in_training(device, compiled):
    """Against each sequence by itself, gradients included."""
    q_starts, k_starts = [3, 0], [70, 5]
    inputs = torch.randn(3, 2, 150, 2, 32, device=device).requires_grad_()
    starts = {"q_starts": torch.tensor(q_starts), "k_starts": torch.tensor(k_starts)}

    def padded(inputs):
        return cattn.attention(*inputs, causal=True, query_position=0, **starts)

    out = (torch.compile(padded, backend="aot_eager", fullgraph=True) if compiled else padded)(
        inputs
    )
    wanted = torch.zeros_like(out)
    for s, (first_query, first_key) in enumerate(zip(q_starts, k_starts, strict=True)):
        q, (k, v) = inputs[0, s, None, first_query:], inputs[1:, s, None, first_key:]
        wanted[s, first_query:] = cattn.attention(q, k, v, causal=True, query_position=0)[0]
    dout = torch.randn_like(out)
    got, wanted = ((x, *torch.autograd.grad(x, inputs, dout)) for x in (out, wanted))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)
