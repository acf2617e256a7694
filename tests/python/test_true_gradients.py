"""Gradients under autograd, beside those of attention in fp64 and not of its rounded results."""

import pytest
import torch

import cattn
import cattn.ops
from harness.accuracy import bits, expect_none, expect_same_bits, naming
from harness.c_call import Call, Refused, view_of
from harness.cases import KINDS, Case, packing
from harness.kernels import USABLE, force, name_of
from harness.layouts import LAYOUTS
from harness.modifiers import Pattern
from harness.passes import check_true_gradients, train
from harness.training import leaves, through_autograd
from oracle.rule import relative_l2

HALVES = [torch.bfloat16, torch.float16]
each_half = pytest.mark.parametrize("dtype", HALVES, ids=str)


def expect_near(gradients, wanted, dtype):
    """Within four roundings, or the bound for fp32."""
    for name, got, exact in zip("qkvbs", gradients, wanted, strict=False):
        error = relative_l2(got, exact)
        assert error <= max(2 * torch.finfo(dtype).eps, 1e-5), f"d{name} is off by {error:.3g}"


def in_fp64(case, inputs, dout, bias=None, sinks=None):
    """By PyTorch's autograd. With its bias a score is rounded to fp32, as in any attention."""
    learned = leaves([x.double() for x in (*inputs, bias, sinks) if x is not None])
    q, k, v = (
        x.repeat_interleave(case.heads // x.shape[2], 2).transpose(1, 2) for x in learned[:3]
    )
    scores = q @ k.mT * (case.scale or case.dim**-0.5)
    if bias is not None:
        scores = scores + learned[3]
        scores = scores.detach().float().double() + (scores - scores.detach())
    if sinks is not None:
        scores = torch.cat([scores, learned[4].expand(*scores.shape[:3], 1)], -1)
    out = scores.softmax(-1)[..., : case.keys] @ v
    return torch.autograd.grad(out.transpose(1, 2), learned, dout.double())


@pytest.mark.parametrize("kind", KINDS)
def test_ordinary_inputs(target, kind):
    case = Case(*target, with_dlse=kind == "causal", **KINDS[kind])
    check_true_gradients(case, through_autograd(case, case.inputs()))


# ---- Large LSEs ----

SHAPES = {"tiles": {"queries": 70, "keys": 24}, "split keys": {"queries": 3, "keys": 1500}}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("number", [torch.finfo().min, -1e9, 1e20])
def test_rows_whose_every_key_has_one_large_bias(target, number, shape):
    """Every third row, and all the sinks of one head."""
    case = Case(*target, **SHAPES[shape])
    bias = torch.zeros(1, 1, case.queries, case.keys, device=case.device)
    bias[:, :, ::3] = number
    sinks = torch.tensor([number, 0.5, -1, 2], device=case.device).view(1, 4, 1, 1)
    inputs, (dout, _) = case.inputs(), case.upstream()
    for addends in ([bias], [bias, sinks]):
        learned = leaves([*inputs, *addends])
        options = {"sinks": learned[4].flatten()} if addends[1:] else {}
        out = cattn.attention(*learned[:3], bias=learned[3], **options)
        wanted = in_fp64(case, inputs, dout, *addends)
        expect_near(torch.autograd.grad(out, learned, dout), wanted, case.dtype)


def with_huge_ties(case):
    """In every third query all scores are the same 2^26 * scale, which leaves no bit for ln(keys).
    No other query meets that column of the keys."""
    q, k, v = case.inputs()
    q[..., 0], q[:, ::3], k[..., 0] = 0, 0, 2**15
    q[:, ::3, :, 0] = 2**11
    return [q, k, v]


def check_huge_ties(case, gradients, inputs):
    """dq's first column is 2^15 times a sum that cancels, and so only its rounding."""
    wanted = in_fp64(case, inputs, case.upstream()[0])
    expect_near(
        [gradients[0][..., 1:], *gradients[1:]], [wanted[0][..., 1:], *wanted[1:]], case.dtype
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("scale", [None, -0.3])
def test_huge_products_that_tie(target, scale, shape):
    case = Case(*target, dim=96, scale=scale, **SHAPES[shape])
    inputs = with_huge_ties(case)
    check_huge_ties(case, through_autograd(case, inputs), inputs)


def test_the_reference_takes_the_remainders():
    case = Case("cpu", torch.bfloat16, queries=5, keys=24, on_reference=True)
    case = case.but(bias=torch.full((1, 1, 5, 24), torch.finfo().min))
    wanted = in_fp64(case, case.inputs(), case.upstream()[0], case.bias)
    expect_near(train(case), wanted, case.dtype)
    check_no_steady_error("cpu", torch.bfloat16, on_reference=True)


def test_a_scale_of_zero_beside_a_large_sink(target):
    sinks = torch.tensor([1e30, 300, -300, 0], device=target[0]).view(1, 4, 1, 1)
    case = Case(*target, queries=20, keys=30, scale=0.0, sinks=sinks, with_dbias=False)
    check_true_gradients(case, train(case))


def test_an_exported_program_trains_as_well():
    class Attend(torch.nn.Module):
        def forward(self, q, k, v, bias):
            return cattn.attention(q, k, v, bias=bias)

    q, k, v = torch.randn(3, 1, 24, 1, 8)
    bias = torch.full((24, 24), -1e9)
    with torch.no_grad():
        program = torch.export.export(Attend(), (q, k, v, bias)).module()
    program(q, k, v.requires_grad_(), bias).sum().backward()
    torch.testing.assert_close(v.grad, torch.ones_like(v))


# ---- The output's rounding ----


def check_no_steady_error(device, dtype, queries=1, **fields):
    """Two keys that share a large part split each query's weight, so the output is often a tie. It
    rounds to even, which from a value and its even neighbour is always towards that."""
    case = Case(device, dtype, 64, queries, 2, 1, 1, **fields)
    q, k, v = case.inputs()
    k[:, 1], q[..., 0] = k[:, 0], 0
    k[..., 0] = 64
    v[:, 0] = -2 - 2 * torch.rand(v[:, 0].shape, generator=torch.Generator().manual_seed(0))
    bits(v)[:, 0] &= ~1
    bits(v)[:, 1] = bits(v)[:, 0] + 1
    dout = -case.upstream()[0].abs()
    dq, _, _ = train(case, [q, k, v], (dout, None))
    rounded, _, _ = case.backward(q, k, v, *case.run(q, k, v), dout, None)
    assert dq[..., 0].double().mean().abs() < rounded[..., 0].double().mean().abs() / 100


@each_half
@pytest.mark.parametrize("queries", [1, 40])
def test_dq_has_no_steady_error(device, dtype, queries):
    check_no_steady_error(device, dtype, queries)


def check_remainders(case, layout=LAYOUTS["dense"]):
    """They are a byte of the bits that an output in fp32 gets, and change neither result."""
    inputs = case.inputs()
    with naming(case):
        *results, remainders = Call(case, inputs, layout, for_training=True).results()
        expect_same_bits(results, Call(case, inputs).results())
        wide, _ = Call(case.but(out_dtype=torch.float32), inputs).results()
        after = 6 if case.dtype == torch.float16 else 9
        wanted = ((bits(wide) + 2 ** (after - 1)) >> after).to(torch.uint8)
        got = remainders["out_remainder"]
        expect_none(got != wanted, "wrong remainders", got, wanted)
        expect_none(remainders["lse_remainder"] != 0, "a small LSE has one", results[1][..., None])


CASES = [
    *KINDS.values(),
    *SHAPES.values(),
    {"queries": 2, "keys": 600, "batch": 40, "dim": 40},
    {"queries": 1, "keys": 512, "batch": 300, "dim": 8},  # most rows are not split
    {"dim": 7, "dropout": 0.2, "sinks": Pattern(axes="h")},
    {"dim": 72, "value_dim": 328, "queries": 20},
    packing([3, 0, 90], [700, 9, 800], lead=2, tail=9),
]


@each_half
def test_every_remainder_is_written(device, dtype):
    for fields in CASES:
        check_remainders(Case(device, dtype, **fields))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_remainders_in_any_layout(device, layout):
    for fields in ({"dim": 12}, KINDS["packed"]):
        case = Case(device, torch.bfloat16, deterministic=True, **fields)
        check_remainders(case, LAYOUTS[layout])
        expect_same_bits(train(case, layout=LAYOUTS[layout]), train(case))


def test_wrong_remainders_are_refused():
    case = Case("cpu", torch.bfloat16, queries=4, keys=4)
    short, numbers = torch.empty(2, 3, 4, 64, dtype=torch.uint8), torch.empty(case.out_shape)
    for name, tensor, message in [
        ("lse", None, "out_remainder is given; it needs lse"),
        ("out", numbers, "an out in fp32 has none"),
        ("out_remainder", short, "out_remainder has shape"),
        ("out_remainder", numbers, "out_remainder is fp32; it must be u8"),
        ("lse_remainder", numbers, "lse_remainder has shape"),
    ]:
        call = Call(case, case.inputs(), for_training=True)
        setattr(call.problem, name, view_of(tensor))
        with pytest.raises(Refused, match=message):
            call.run()
        call.expect_nothing_written()
    call = Call(case, case.inputs(), for_training=True)
    call.problem.out_remainder.data = call.problem.out.data
    with pytest.raises(Refused, match="overlaps"):
        call.run()


# ---- fp16's range ----


def loud(case, values=20, upstream=1000):
    """Small queries and keys, so that the true gradients stay within fp16."""
    (q, k, v), (dout, _) = case.inputs(), case.upstream()
    size = min(1, 5000 / (values * upstream * case.heads)) / 4
    return [q * size, k * size, v * values], (dout * upstream, None)


@pytest.mark.parametrize(("values", "upstream"), [(20, 1000), (5000, 1000)])
@pytest.mark.parametrize("deterministic", [False, True])
def test_large_dscores_in_fp16(device, values, upstream, deterministic):
    case = Case(device, torch.float16, queries=5, keys=3, deterministic=deterministic)
    inputs, (dout, _) = loud(case, values, upstream)
    learned = leaves(inputs)
    gradients = torch.autograd.grad(case.run(*learned)[0], learned, dout)
    expect_near(gradients, in_fp64(case, inputs, dout), case.dtype)


@pytest.mark.parametrize("sequences", [3, 700])
def test_a_loud_sequence_leaves_the_others_as_they_were(device, sequences):
    fields = packing([4, 70] + [2] * (sequences - 2), tail=3)
    case = Case(device, torch.float16, dim=16, deterministic=True, **fields)
    (q, k, v), (dout, _) = case.inputs(), case.upstream()
    quiet = train(case, [q, k, v], (dout / 1000, None))
    dout /= 1000
    q[:, :4], k[:, :4], v[:, :4], dout[:, :4] = 0, 0, v[:, :4] * 1e4, dout[:, :4] * 1e7
    v[:, -3:], dout[:, -3:] = 6e4, 6e4
    gradients = train(case, [q, k, v], (dout, None))
    expect_same_bits([x[:, 4:] for x in gradients], [x[:, 4:] for x in quiet])
    assert not gradients[0][:, :4].any() and not gradients[1][:, :4].any()


# ---- Each of a GPU's kernels ----


def check_kernel(kernel, device):
    case = kernel.case.but(device=device, batch=2, heads=2, kv_heads=1, queries=210, keys=35)
    case = case.but(deterministic=kernel.part != "backward_dqkv")
    if case.dtype != torch.float32 and not kernel.is_backward:
        check_remainders(case)
    inputs = with_huge_ties(case)
    check_huge_ties(case, train(case, inputs), inputs)
    if case.dtype == torch.float16 and kernel.is_backward:
        inputs, upstream = loud(case, values=2000, upstream=100)
        expect_near(train(case, inputs, upstream), in_fp64(case, inputs, upstream[0]), case.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", USABLE, ids=name_of)
def test_every_gpu_kernel(kernel, monkeypatch):
    force(kernel, monkeypatch)
    check_kernel(kernel, "cuda")
