"""The operators, and all that traces them: torch.compile, torch.export and fake tensors."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint

import cattn
import cattn.ops
from every_modifier import by_autograd, make, summarized, with_remainders
from harness.accuracy import expect_same_bits
from harness.calls import watch
from harness.cases import KINDS, Case
from harness.passes import train
from harness.process import run_python
from harness.training import (
    Block,
    expect_close,
    frugal_inductor,
    keeping,
    leaves,
    step,
    through_autograd,
)

SMALL = Case("cpu", torch.float32, queries=5, keys=9, causal=True)


pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.patience(90)
@pytest.mark.parametrize(
    ("device", "kind"),
    [
        *(("cpu", kind) for kind in ("padded", "packed", "empty")),
        pytest.param("cpu", "window", marks=pytest.mark.sweep),
        pytest.param("cuda", "packed", marks=pytest.mark.gpu),
    ],
)
def test_opcheck(device, kind):
    case = Case(device, torch.bfloat16, with_dlse=True, **KINDS.get(kind, {"queries": 0}))
    case = case.but(out_dtype=torch.float32 if kind == "padded" else None)
    tensors = [x[0] if case.packed else x for x in case.tensors()]
    left, right = case.window or (None, None)
    options = case.sequences() | {"window_left": left, "window_right": right, "deterministic": True}
    torch.library.opcheck(cattn.ops.attention, (*leaves(tensors[:3]), case.out_dtype), options)
    torch.library.opcheck(cattn.ops.attention_backward, tuple(tensors), options)


@pytest.mark.patience(150)
def test_inductor_never_recompiles_as_packed_lengths_change(device):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    block = Block().to(device, dtype)
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    with (
        frugal_inductor(),
        torch._dynamo.config.patch(error_on_recompile=True),
    ):
        for tokens, offsets in [(90, [0, 20, 20, 85, 86]), (301, [0, 301]), (77, [*range(78)])]:
            x = torch.randn(tokens, Block.WIDTH).to(device, dtype)
            offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
            expect_close(step(block, compiled, x, offsets), step(block, block, x, offsets))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_every_option_compiles(kind):
    case = Case("cpu", torch.bfloat16, with_dlse=True, out_dtype=torch.float32, **KINDS[kind])
    case = case.but(scale=0.3, chunk=200, query_position=3) if kind == "window" else case
    attend = cattn.packed_attention if case.packed else cattn.attention
    options = case.options() | {"out_dtype": case.out_dtype, "return_lse": True}
    if kind == "padded":
        options |= {"q_lengths": case.q_lengths, "k_lengths": torch.tensor(case.k_lengths)}

    def run(q, k, v):
        if case.packed:
            return [x[None] for x in attend(q[0], k[0], v[0], **options)]
        return attend(q, k, v, **options)

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=kind == "window")
    expect_same_bits(through_autograd(case, case.inputs(), compiled), train(case))


def test_the_explicit_backward_compiles():
    def run(dout, qkv, out, lse):
        dqkv = torch.empty_like(qkv)
        dq, dk, dv = dqkv[0], dqkv[1], dqkv[2]
        cattn.attention_backward(dout, *qkv, out, lse, dq=dq, dk=dk, dv=dv, causal=True)
        return dqkv

    case = SMALL.but(keys=5, kv_heads=4)
    q, k, v, out, lse, dout, _ = tensors = case.tensors()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    expect_same_bits(compiled(dout, torch.stack([q, k, v]), out, lse), case.backward(*tensors))


@pytest.mark.parametrize(("kept", "forwards"), [([cattn.ops.attention_training], 1), ([], 2)])
def test_compiled_checkpointing_under_autocast(kept, forwards, monkeypatch):
    block, x = Block(), torch.randn(2, 30, Block.WIDTH)
    contexts = keeping(kept)

    def run(x):
        return checkpoint.checkpoint(block, x, use_reentrant=False, context_fn=contexts)

    with torch.autocast("cpu", torch.bfloat16):
        wanted = step(block, block, x)
        calls = watch(monkeypatch, "forward")
        expect_close(
            step(block, torch.compile(run, backend="aot_eager", fullgraph=True), x), wanted
        )
    assert [x["q"].dtype for x in calls] == [torch.bfloat16] * forwards


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    block = Block()
    shapes = [{0: torch.export.Dim(name, min=2, max=2**20)} for name in ("tokens", "offsets")]
    example = (torch.randn(30, Block.WIDTH), torch.tensor([0, 7, 30]))
    program = torch.export.export(block, example, dynamic_shapes=shapes, strict=strict)
    assert [node.target for node in program.graph.nodes].count(cattn.ops.attention) == 1
    inputs = (torch.randn(100, Block.WIDTH), torch.tensor([0, 1, 50, 50, 99]))
    module = program.module()
    expect_close(step(module, module, *inputs), step(block, block, *inputs))


def test_a_new_process_compiles_once_and_loads_an_export(tmp_path):
    """The first call imports the PyTorch layer, here while the compiler is tracing it."""
    block, x = Block(), torch.randn(2, 30, Block.WIDTH)
    torch.export.save(torch.export.export(block, (x,)), tmp_path / "block.pt2")
    torch.save((x, block(x)), tmp_path / "example.pt")
    run_python(f"""
        import torch, cattn
        attend = lambda x: cattn.attention(x, x, x)
        compiled = torch.compile(attend, backend="eager", fullgraph=True)
        x = torch.randn(1, 5, 2, 8)
        torch._dynamo.config.error_on_recompile = True
        assert torch.equal(compiled(x), attend(x)) and torch.equal(compiled(x), attend(x))
        x, out = torch.load("{tmp_path}/example.pt")
        assert torch.equal(torch.export.load("{tmp_path}/block.pt2").module()(x), out)
    """)


@pytest.mark.parametrize("mode", ["meta", "fake"])
@pytest.mark.parametrize("kind", ["window", "packed"])
def test_tensors_without_data_give_shapes(mode, kind):
    case = Case("cpu", torch.bfloat16, **KINDS[kind])
    convert = FakeTensorMode().from_tensor if mode == "fake" else lambda x: x.to("meta")
    inputs = list(map(convert, case.inputs()))
    sequences = {name: convert(x) for name, x in case.sequences().items()}
    results = case.run(*inputs, **sequences)
    gradients = torch.autograd.grad(
        case.run(*(inputs := leaves(inputs)), **sequences)[0].sum(), inputs
    )
    tensors = case.tensors()
    for got, real in zip((*gradients, *results), tensors[:5], strict=True):
        assert (got.shape, got.dtype, type(got)) == (real.shape, real.dtype, type(inputs[0]))
    with pytest.raises(ValueError, match="v has shape"):
        case.run(*inputs[:2], inputs[2][..., 0], **sequences)


def jit_trace(function, x):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    return torch.jit.trace(function, x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [jit_trace, lambda f, x: make_fx(f)(x), lambda f, x: make_fx(f, pre_dispatch=True)(x)],
    ids=["jit.trace", "make_fx", "pre_dispatch"],
)
def test_tracers_of_real_tensors_record_the_call(trace):
    def attend(x):
        return cattn.attention(x, k, v, causal=True)

    x, k, v = SMALL.inputs()
    expect_same_bits([trace(attend, x)(x + 1)], [attend(x + 1)])


@pytest.mark.parametrize(
    "flag",
    [{"window": (True, 0)}, {"window": (0, False)}, {"chunk": True}, {"query_position": True}],
)
def test_the_operator_takes_no_flag_for_an_integer(flag):
    with pytest.raises(TypeError, match="it must be an integer or None"):
        cattn.attention(*(x.to("meta") for x in SMALL.inputs()), **flag)


@pytest.mark.patience(90)
def test_opcheck_with_modifiers(device):
    inputs, options = make(device)
    mask, blocks = cattn.summarize(options["mask"]), options.pop("block_mask").blocks
    options |= {"mask": mask.snapshot, "mask_summary": mask.data, "block_mask": blocks}
    options |= {"block_queries": 32, "block_keys": 64, "seed_array": torch.arange(2, device=device)}
    out, lse = cattn.ops.attention(*inputs, **options)
    quick = ("test_schema", "test_faketensor", "test_autograd_registration")
    arguments = (*inputs, out, lse, out, None, True, False)
    torch.library.opcheck(cattn.ops.attention_backward_all, arguments, options, test_utils=quick)
    torch.library.opcheck(cattn.ops.summarize, (mask.tensor,), test_utils=quick)
    options["bias"].requires_grad_(), options["sinks"].requires_grad_()
    torch.library.opcheck(cattn.ops.attention, tuple(inputs), options)


@pytest.mark.filterwarnings("error::UserWarning")
def test_every_modifier_compiles_for_any_length():
    inputs, options = make()
    compiled = torch.compile(cattn.attention, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for queries, seed in ((70, 7), (66, 8)):
            mask, bias = (options[name][..., :queries, :].clone() for name in ("mask", "bias"))
            changed = options | {"mask": cattn.summarize(mask), "bias": bias, "seed": seed}
            shorter = [inputs[0][:, :queries].clone(), *inputs[1:]]
            expect_same_bits(
                by_autograd(shorter, changed, compiled), with_remainders(shorter, changed)
            )
        mask.zero_()
        with pytest.raises(ValueError, match="mask was changed in place"):
            by_autograd(shorter, changed, compiled)


@pytest.mark.filterwarnings("error::UserWarning")
def test_summarizing_without_fullgraph():
    inputs, options = make()

    def attend(mask):
        return cattn.attention(*inputs, mask=cattn.summarize(mask))

    mask = options["mask"]
    expect_same_bits([torch.compile(attend, backend="eager")(mask)], [attend(mask)])


@pytest.mark.patience(150)
def test_inductor_summarizes_and_recomputes_dropout(device):
    """The output is linear in v, so sum(v * dv) is sum(out * dout) if the passes drop alike."""
    (q, k, v), options = make(device, torch.float32 if device == "cpu" else torch.float16)
    options["seed"] = None

    def attend(v):
        return cattn.attention(q, k, v, **summarized(options)).square().sum(dtype=torch.float32)

    compiled = torch.compile(
        lambda v: checkpoint.checkpoint(attend, v, use_reentrant=False), fullgraph=True
    )
    losses = []
    with frugal_inductor():
        for seed in (1, None, 1):
            if seed:
                torch.manual_seed(seed)
            losses.append(compiled(v.requires_grad_()))
            (dv,) = torch.autograd.grad(losses[-1], v)
            torch.testing.assert_close((v.float() * dv).sum(), 2 * losses[-1], rtol=2e-3, atol=0)
    assert losses[0] == losses[2] != losses[1]


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_modifiers(strict):
    inputs, options = make()
    options["seed"] = None

    class Attend(torch.nn.Module):
        def forward(self, q, k, v, mask, bias, block_mask):
            given = {"mask": mask, "bias": cattn.summarize(bias), "block_mask": block_mask}
            return cattn.attention(q, k, v, **options | given)

    arguments = (*inputs, cattn.summarize(options["mask"]), options["bias"], options["block_mask"])
    exported = torch.export.export(Attend(), arguments, strict=strict).module()
    results = []
    for module in (exported, Attend()):
        torch.manual_seed(1)
        results.append([module(*arguments), module(*arguments)])
    expect_same_bits(*results)


def test_numpy_scalars_as_options():
    def attend(q):
        return cattn.attention(q, q, q, scale=1 / np.sqrt(9), window=(np.int64(3), 0))

    q = torch.randn(1, 8, 2, 16)
    assert torch.equal(torch.compile(attend, backend="aot_eager")(q), attend(q))
