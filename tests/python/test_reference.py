"""The judge is judged: it agrees with the definition, and it fails what is slightly wrong."""

import math

import pytest
import torch

from harness.accuracy import check, check_gradients
from harness.cases import Case, packing
from harness.generated import for_generated_cases, modified_cases
from harness.layouts import poisoned, take
from harness.modifiers import SINGLES, TOGETHER, Pattern
from harness.passes import check_passes
from harness.reference import GradientReference, Reference, kept_weights
from harness.training import leaves
from oracle import Problem, SampledBackward, SampledForward


@pytest.mark.parametrize(
    ("rules", "seen"),
    [
        ({}, ["11111", "11111", "11111"]),
        ({"causal": True}, ["11100", "11110", "11111"]),
        ({"causal": True, "query_position": 0}, ["10000", "11000", "11100"]),
        ({"window": (1, 0)}, ["01100", "00110", "00011"]),
        ({"window": (0, None)}, ["00111", "00011", "00001"]),
        ({"chunk": 2, "query_position": -1}, ["00000", "11000", "11000"]),
        ({"causal": True, "q_lengths": [2], "k_lengths": [3]}, ["11000", "11100", "00000"]),
        ({"causal": True} | packing([2, 1], [1, 4]), ["00000", "10000", "01111"]),
    ],
)
def test_visible_keys_written_out(rules, seen):
    """With equal scores and V the identity, an output row shows which keys the query saw."""
    case = Case("cpu", torch.float32, batch=1, queries=3, keys=5, heads=1, kv_heads=1).but(**rules)
    inputs = torch.zeros(1, 3, 1, 5), torch.zeros(1, 5, 1, 5), torch.eye(5)[None, :, None]
    reference = Reference(case, *inputs)
    for out, lse in [(reference.out, reference.lse), case.run(*inputs)]:
        assert ["".join(str(int(x > 0)) for x in row) for row in out[0, :, 0]] == seen
        assert lse.exp().flatten().tolist() == pytest.approx([row.count("1") for row in seen])


def test_reference_matches_pytorch_in_fp64():
    case = Case("cpu", torch.float64, causal=True, query_position=0, value_dim=24)
    q, k, v = case.inputs()
    repeated = (x.transpose(1, 2).repeat_interleave(4 // x.shape[2], 1) for x in (q, k, v))
    theirs = torch.nn.functional.scaled_dot_product_attention(*repeated, is_causal=True)
    assert (Reference(case, q, k, v).out - theirs.transpose(1, 2)).abs().max() < 1e-13


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_small_faults_are_caught(dtype):
    case = Case("cpu", dtype)
    q, k, v = inputs = case.inputs()
    reference = Reference(case, *inputs)
    out, lse = reference.out.to(dtype), reference.lse.float()
    check(case, inputs, (out, lse))
    one_key_short = Reference(case, q, k[:, 1:], v[:, 1:]).out.to(dtype)
    for wrong in [(one_key_short, lse), (out, lse + 1e-4), (out * math.nan, lse)]:
        with pytest.raises(AssertionError, match=r"in Case\(device='cpu'"):
            check(case, inputs, wrong)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_small_faults_in_gradients_are_caught(dtype):
    case = Case("cpu", dtype, with_dlse=True)
    q, k, v, out, lse, dout, dlse = tensors = case.tensors()
    right = [x.to(dtype) for x in GradientReference(case, *tensors).gradients]
    check_gradients(case, tensors, right)
    one_query_short = dout.index_fill(1, torch.tensor(0), 0)
    faults = [
        ((0, 1, 2), (out, lse, one_query_short, dlse)),
        ((0, 1, 2), (out, lse + 8 * max(torch.finfo(dtype).eps, 1e-5), dout, dlse)),
        ((0, 1), (out * 0, lse, dout, dlse)),
        ((0, 1), (out, lse, dout, None)),
    ]
    for affected, given in faults:
        wrong = GradientReference(case, q, k, v, *given).gradients
        for i in affected:
            with pytest.raises(AssertionError, match=f"d{'qkv'[i]}'s"):
                check_gradients(case, tensors, [*right[:i], wrong[i].to(dtype), *right[i + 1 :]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_faults_in_the_smallest_rows_are_caught(dtype):
    """The last causal rows are so much smaller than the first that one bound for all lets them be
    anything. The whole judge and the sampled one must both see them zeroed, or a quarter off."""
    case = Case("cpu", dtype, 1, 1100, 1100, heads=2, kv_heads=2, causal=True)
    q, k, v, out, lse, dout, _ = tensors = case.tensors()
    gradients = case.backward(*tensors)
    problem = Problem(q, k, v, causal=True)
    forward, backward = SampledForward(problem), SampledBackward(problem, dout)
    assert max(forward.ratio(out, lse), backward.ratio(gradients)) <= 1
    for factor in (0, 0.75):
        wrong_out, *wrong = (x.clone() for x in (out, *gradients))
        for x in (wrong_out, *wrong):
            x[:, -64:] *= factor
        with pytest.raises(AssertionError, match="out's error"):
            check(case, (q, k, v), (wrong_out, lse))
        with pytest.raises(AssertionError, match=r"(?s)dq's error.*dk's error.*dv's error"):
            check_gradients(case, tensors, wrong)
        assert forward.ratio(wrong_out) > 1
        for i in range(3):
            assert backward.ratio([*gradients[:i], wrong[i], *gradients[i + 1 :]]) > 1


def test_the_two_references_agree():
    """One is this harness's, and the other the library's own, in C."""

    def check_on_reference(case):
        check_passes(case.but(dim=8, value_dim=16, on_reference=True))

    for_generated_cases(check_on_reference, "cpu", torch.float32, 4, 25, modified_cases)
    check_on_reference(Case("cpu", torch.bfloat16, with_dlse=True, **TOGETHER))


def test_modified_gradients_match_autograd():
    case = Case("cpu", torch.float64, queries=40, keys=50, with_dlse=True, **TOGETHER)
    case = case.but(sinks=Pattern(), block=(8, 8), dropout=0.5)
    given = case.modifiers
    q, k, v, bias, sinks = inputs = leaves([*case.inputs(), given["bias"], given["sinks"]])
    keys, values = (x.repeat_interleave(2, 2) for x in (k, v))
    scores = 5 * (torch.einsum("bihd,bjhd->bhij", q, keys) / 8 / 5).tanh() + bias
    scores = scores - given["alibi"] * (torch.arange(10, 50)[:, None] - torch.arange(50)).abs()
    blocks = given["block_mask"].repeat_interleave(8, 2).repeat_interleave(8, 3)[..., :50]
    scores = scores.masked_fill(~(given["mask"] & blocks), -torch.inf)
    lse = (scores.exp().sum(-1, keepdim=True) + sinks.exp()).log()
    weights = 2 * (scores - lse).exp() * kept_weights(0.5, case.dropout_seed, scores.shape, "cpu")
    results = torch.einsum("bhij,bjhd->bihd", weights, values), lse[..., 0]
    upstream = [x.double() for x in case.upstream()]
    theirs = [*results, *torch.autograd.grad(results, inputs, upstream)]

    forward = Reference(case, *case.inputs())
    backward = GradientReference(case, *case.inputs(), forward.out, forward.lse, *upstream)
    for ours, other in zip([forward.out, forward.lse, *backward.gradients], theirs, strict=True):
        assert (ours.flatten() - other.flatten()).abs().max() < 1e-12 < other.abs().max()


NEAR_MISSES = {
    "mask": {"seed": 1},
    "softcap": {"softcap": 2.7},
    "alibi": {"query_position": 184},
    "sinks": {"sinks": None},
    "dropout": {"dropout": 0.26},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("option", NEAR_MISSES)
def test_a_modifier_that_is_slightly_wrong_is_caught(option, dtype):
    case = Case("cpu", dtype, batch=1, **SINGLES[option])
    wrong = Reference(case.but(**NEAR_MISSES[option]), *case.inputs())
    with pytest.raises(AssertionError, match=r"out's|wrong LSE|out is not 0"):
        check(case, case.inputs(), (wrong.out.to(dtype), wrong.lse.float()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_small_faults_in_dbias_and_dsinks_are_caught(dtype):
    case = Case("cpu", dtype, with_dlse=True, bias=Pattern(axes="hk"), sinks=Pattern())
    *given, dout, dlse = tensors = case.tensors()
    right = [x.to(dtype) for x in GradientReference(case, *tensors).gradients]
    check_gradients(case, tensors, right)
    one_query_short = dlse.index_fill(2, torch.tensor(0), 0)
    wrong = GradientReference(case, *given, dout, one_query_short).gradients
    with pytest.raises(AssertionError, match=r"(?s)dbias's.*dsinks's"):
        check_gradients(case, tensors, [*right[:3], *(x.to(dtype) for x in wrong[3:])])


def test_a_write_beside_a_tensor_is_caught():
    view = poisoned((1, 2, 3, 4), torch.float16, "cpu")
    view.as_strided((25,), (1,)).zero_()
    with pytest.raises(AssertionError, match="writes to the memory of out"):
        take("out", view)
