"""The JVP kernels against the accuracy rule."""

import pytest
import torch

import cattn
from harness.accuracy import bits, naming
from harness.cases import CORNERS, HARD_VALUES, KINDS, Case, packing
from harness.layouts import LAYOUTS, lay_out
from harness.modifiers import OPTIONS, TOGETHER, Pattern
from harness.reference import Side, tile_of
from harness.tangents import TANGENTS, check_tangents, draw_tangents, push
from oracle.tangents import Tangents

DIMS = [(8, 8), (40, 24), (96, 96), (128, 128), (192, 128), (256, 256), (30, 250), (576, 512)]


def expect_same(results, wanted):
    for got, other in zip(results, wanted, strict=True):
        assert torch.equal(bits(got), bits(other))


@pytest.mark.quick
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(target, kind):
    check_tangents(Case(*target, **KINDS[kind]))


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(target, option):
    check_tangents(Case(*target, keys=328, **OPTIONS[option]))


@pytest.mark.parametrize("kind", ["causal", "window", "padded", "packed"])
def test_all_options_with_each_kind(one_target, kind):
    check_tangents(Case(*one_target, **KINDS[kind], **TOGETHER))


@pytest.mark.parametrize(("dim", "value_dim"), DIMS)
def test_head_dimensions(target, dim, value_dim):
    check_tangents(Case(*target, batch=1, dim=dim, value_dim=value_dim, causal=True))


@pytest.mark.parametrize(("heads", "kv_heads", "queries"), [(3, 3, 1), (14, 2, 5), (32, 1, 77)])
def test_head_groups(one_target, heads, kv_heads, queries):
    check_tangents(Case(*one_target, 1, queries, 200, heads, kv_heads, **TOGETHER))


@pytest.mark.parametrize("corner", CORNERS)
def test_corners(one_target, corner):
    check_tangents(Case(*one_target, heads=2, dim=32, sinks=Pattern(), **CORNERS[corner]))


@pytest.mark.parametrize("values", HARD_VALUES)
def test_hard_values(target, values):
    check_tangents(Case(*target, batch=1, values=values))


@pytest.mark.parametrize("names", [*TANGENTS, "tq tv", "tk tsinks", ""])
def test_absent_tangents_count_as_zero(target, names):
    case = Case(*target, batch=1, bias=Pattern(), sinks=Pattern(), causal=True)
    check_tangents(case, names=names.split())


@pytest.mark.parametrize("axes", ["k", "hq", "bk", "qk"])
def test_a_broadcast_bias(one_target, axes):
    check_tangents(Case(*one_target, bias=Pattern(axes=axes)), names=["tbias"])


@pytest.mark.parametrize("hidden", [0, 200])
def test_what_a_rows_score_tangents_share_costs_no_accuracy(device, hidden):
    """Nor do the tangents of its first keys, if a large bias hides those."""
    bias = torch.zeros(1, 1, 150, 333, device=device)
    bias[..., :hidden] = -1e9
    case = Case(device, torch.bfloat16, batch=1, bias=bias)
    inputs = case.inputs()
    shifted = draw_tangents(case, inputs, ["tbias"])["tbias"] + 100
    shifted[..., :hidden] = 30000
    out, lse, tout, tlse = push(case, inputs, {"tbias": shifted})
    check_tangents(
        case,
        inputs,
        {"tbias": (shifted - 100).masked_fill(bias < 0, 0)},
        [out, lse, tout, tlse - 100],
    )


@pytest.mark.parametrize(("slope", "keys"), [(0.25, 4096), (0.01, 4096), (0.001, 40000)])
def test_the_tangent_of_a_slope(target, slope, keys):
    """The weights rise gradually, and the first keys have by far the largest tangents."""
    distances = torch.arange(keys - 16, keys)[:, None] - torch.arange(keys)
    bias = (-slope * distances.abs()).to(target[0])[None, None]
    check_tangents(
        Case(*target, 1, 16, keys, 1, 1, bias=bias), tangents={"tbias": bias / slope / 16}
    )


def test_a_bias_of_zeros_still_has_its_tangent(one_target):
    check_tangents(Case(*one_target, bias=Pattern("everything")), names=["tbias"])


@pytest.mark.parametrize("scale", [0.0, -0.3, 3.0])
def test_scales(one_target, scale):
    check_tangents(Case(*one_target, batch=1, scale=scale, dim=16))


def test_an_output_in_fp32(device):
    check_tangents(Case(device, torch.bfloat16, batch=1, out_dtype=torch.float32))


def test_keys_in_16_bits_under_fp32_queries():
    check_tangents(Case("cpu", torch.float32, batch=1, kv_dtype=torch.float16))


def test_long_rows(target):
    check_tangents(Case(*target, 1, 3, 40000, 2, 1))


def test_rows_that_a_large_bias_hides(target):
    """Their queries are 0, so fp32 holds their scores exactly."""
    bias = torch.zeros(1, 1, 150, 333, device=target[0])
    bias[:, :, ::3], bias[..., 100:140] = -1e9, -1e9
    case = Case(*target, bias=bias)
    q, k, v = case.inputs()
    q[:, ::3] = 0
    check_tangents(case, [q, k, v])


@pytest.mark.parametrize("kind", ["padded", "packed"])
def test_nan_in_padding_has_no_effect(target, kind):
    case = Case(*target, **KINDS[kind])
    inputs = case.inputs()
    tensors = dict(zip("qkv", inputs, strict=True)) | draw_tangents(case, inputs)
    wanted = push(case, inputs, draw_tangents(case, inputs))
    for name, x in tensors.items():
        side = "q" if name[-1] == "q" else "k"
        tokens = Side(x, getattr(case, f"{side}_offsets"), getattr(case, f"{side}_lengths"))
        tensors[name] = tokens.poison(x, range(case.scores_shape[0]), torch.nan)
    expect_same(push(case, [tensors.pop(name) for name in "qkv"], tensors), wanted)


def test_the_tangent_of_a_hidden_pair_has_no_effect(one_target):
    case = Case(*one_target, batch=1, bias=Pattern("tiles"), causal=True)
    inputs = case.inputs()
    tangents = draw_tangents(case, inputs)
    wanted = push(case, inputs, tangents)
    tangents["tbias"].masked_fill_(tile_of(case, *inputs).hidden, torch.nan)
    expect_same(push(case, inputs, tangents), wanted)


@pytest.mark.parametrize("layout", ["heads_first", "unaligned", "every_other"])
def test_the_tangents_have_strides_of_their_own(one_target, layout):
    case = Case(*one_target, batch=1, bias=Pattern())
    inputs = case.inputs()
    tangents = draw_tangents(case, inputs)
    laid_out = {name: lay_out(x, LAYOUTS[layout]) for name, x in tangents.items()}
    expect_same(push(case, inputs, laid_out), push(case, inputs, tangents))


def test_threads_change_no_bit():
    case = Case("cpu", torch.bfloat16, **packing([700, 3, 300]), **TOGETHER)
    inputs, threads, found = case.inputs(), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(push(case, inputs, draw_tangents(case, inputs)))
    finally:
        torch.set_num_threads(threads)
    expect_same(*found)


def test_values_near_the_largest_float():
    q, k, _ = Case("cpu", torch.float32, batch=1).inputs()
    v = torch.full_like(k, 1e38)
    out, tout = cattn.attention_jvp(q, k, v, tv=v / 2)
    torch.testing.assert_close(out, torch.full_like(out, 1e38))
    torch.testing.assert_close(tout, out / 2)


def test_the_oracle_agrees_with_pytorchs_forward_mode():
    case = Case("cpu", torch.float32, 1, 9, 11, 2, 2, 8, bias=Pattern(), sinks=Pattern())
    case = case.but(softcap=2.0)
    inputs = case.inputs()
    tangents = draw_tangents(case, inputs)

    def plain(q, k, v, bias, sinks):
        scores = 2 * (torch.einsum("bihd,bjhd->bhij", q, k) / 8**0.5 / 2).tanh() + bias
        scores = torch.cat([scores, sinks[None, :, None, None].expand(1, 2, 9, 1)], -1)
        return scores.softmax(-1)[..., :-1] @ v.transpose(1, 2), scores.logsumexp(-1, True)

    primals = *inputs, case.modifiers["bias"].clone(), case.modifiers["sinks"].flatten()
    pairs = (tuple(x.double() for x in each) for each in (primals, tangents.values()))
    exact = Tangents(tile_of(case, *inputs), tangents).exact
    torch.testing.assert_close(tuple(exact.values()), torch.func.jvp(plain, *pairs)[1])


def test_the_rule_catches_a_lost_term(target):
    case = Case(*target, batch=1)
    inputs = case.inputs()
    tangents = draw_tangents(case, inputs)
    results = push(case, inputs, tangents | {"tk": tangents["tk"] * 0.9})
    with pytest.raises(AssertionError, match=r"(?s)tout's error.*tlse's error"), naming(case):
        check_tangents(case, inputs, tangents, results)
