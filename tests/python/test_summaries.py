"""A summary never gives a mixture of its tensor's old and new contents."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch

import cattn
from harness.accuracy import expect_same_bits

pytestmark = pytest.mark.usefixtures("fresh_compiler")

TOKENS = 192  # so that the mask has hidden, full and partial tiles


def make(device="cpu"):
    """q, k and v, a mask, and another whose tiles are of other kinds."""
    torch.manual_seed(0)
    inputs = torch.randn(3, 1, TOKENS, 2, 64, device=device).bfloat16()
    lower = torch.ones(TOKENS, TOKENS, dtype=torch.bool, device=device).tril()
    return inputs, lower, lower.T.clone()


def compiled_summary(x):
    return torch.compile(cattn.summarize, backend="aot_eager", fullgraph=True)(x)


def write_through_data(x, values):
    x.data.copy_(values)


def write_in_inference_mode(x, values):
    with torch.inference_mode():
        x.copy_(values)


def inference_tensor(x):
    with torch.inference_mode():
        return x.clone()


UNCOUNTED = {
    ".data": (torch.clone, cattn.summarize, write_through_data),
    "inference": (inference_tensor, cattn.summarize, write_in_inference_mode),
    "copied": (torch.clone, lambda x: copy.deepcopy(cattn.summarize(x)), torch.Tensor.copy_),
    "compiled": (torch.clone, compiled_summary, torch.Tensor.copy_),
}


@pytest.mark.parametrize("way", UNCOUNTED)
def test_after_a_change_that_is_not_counted(device, way):
    """A mask's summary keeps the whole old mask, and a bias's follows the new bias."""
    inputs, old, new = make(device)
    prepare, summarize, write = UNCOUNTED[way]
    summary = summarize(prepare(old))
    write(summary.tensor, new)
    expect_same_bits([cattn.attention(*inputs, mask=summary)], [cattn.attention(*inputs, mask=old)])
    old, new = (torch.where(x, 0.0, -torch.inf) for x in (old, new))
    summary = summarize(prepare(old))
    write(summary.tensor, new)
    expect_same_bits([cattn.attention(*inputs, bias=summary)], [cattn.attention(*inputs, bias=new)])


def test_after_a_change_in_numpy():
    inputs, old, new = make()
    inputs, mask, bias = inputs.float().numpy(), old.numpy().copy(), np.zeros(old.shape, np.float32)
    summaries = {"mask": cattn.summarize(mask), "bias": cattn.summarize(bias)}
    assert summaries["mask"].tensor is mask and summaries["bias"].tensor is bias
    mask[...] = bias[...] = new.numpy()
    wanted = cattn.attention(*inputs, mask=old.numpy(), bias=bias)
    assert np.array_equal(cattn.attention(*inputs, **summaries), wanted)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_counted_change_of_a_mask_is_refused(device, compiled):
    inputs, mask, new = make(device)
    summary, attend = cattn.summarize(mask), cattn.attention
    attend = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    attend(*inputs, mask=summary)
    mask.copy_(new)
    with pytest.raises(ValueError, match="mask was changed in place"):
        attend(*inputs, mask=summary)


@pytest.mark.parametrize("fused", [False, True])
def test_a_summarized_bias_learns_from_zero(device, fused):
    inputs, results = make(device)[0], []
    for prepare in (cattn.summarize, lambda x: x):
        bias = torch.zeros(TOKENS, TOKENS, device=device, requires_grad=True)
        optimizer, given = torch.optim.Adam([bias], lr=0.1, fused=fused), prepare(bias)
        for _ in range(3):
            optimizer.zero_grad()
            out = cattn.attention(*inputs, bias=given)
            out.float().square().sum().backward()
            optimizer.step()
        results.append([out, bias])
    expect_same_bits(*results)
    assert not torch.equal(out, cattn.attention(*inputs))


def test_a_broadcast_mask_is_not_expanded():
    mask = make()[1].expand(4, 2, -1, -1)
    assert cattn.summarize(mask).snapshot.stride() == mask.stride()
    assert cattn.summarize(mask.numpy()).snapshot.strides == mask.stride()


def test_a_summary_keeps_nothing_alive():
    summary = cattn.summarize(make()[1])
    reference = weakref.ref(summary.tensor)
    del summary
    gc.collect()
    assert reference() is None


@pytest.mark.gpu
def test_after_a_change_between_replays():
    inputs, old, new = make("cuda")
    mask, bias = old.clone(), torch.zeros(TOKENS, TOKENS, device="cuda")
    summaries = {"mask": cattn.summarize(mask), "bias": cattn.summarize(bias)}
    cattn.attention(*inputs, **summaries)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = cattn.attention(*inputs, **summaries)
    mask.copy_(new)
    bias.normal_()
    graph.replay()
    expect_same_bits([out], [cattn.attention(*inputs, mask=old, bias=bias)])
