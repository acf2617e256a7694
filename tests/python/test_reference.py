"""The judge is judged: it agrees with the definition, and it fails what is slightly wrong."""

import math

import pytest
import torch

from harness.accuracy import check, check_gradients
from harness.cases import Case, packing
from harness.layouts import poisoned, take
from harness.reference import GradientReference, Reference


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


def test_a_write_beside_a_tensor_is_caught():
    view = poisoned((1, 2, 3, 4), torch.float16, "cpu")
    view.as_strided((25,), (1,)).zero_()
    with pytest.raises(AssertionError, match="writes to the memory of out"):
        take("out", view)
