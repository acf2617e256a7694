"""A real model: its logits and gradients with cattn inside, and its activations."""

import sys
from functools import partial

import pytest
import torch

import cattn
from harness import gpt2
from harness.accuracy import check, relative_l2
from harness.cases import Case


def attend(module, q, k, v, attention_mask, scaling=None, *, layers, **_):
    assert attention_mask is None
    layers.append(module.layer_idx)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return cattn.attention(q, k, v, causal=True, scale=scaling), None


@pytest.mark.parametrize("tokens", [130, pytest.param(gpt2.TOKENS, marks=pytest.mark.sweep)])
def test_logits_and_gradients_match_eager_attention(tokens):
    layers = []
    (ours, our_gradients), (eager, eager_gradients) = (
        gpt2.logits_and_gradients(x, tokens) for x in (partial(attend, layers=layers), "eager")
    )
    assert layers == list(range(12))
    # Both are fp32 through twelve layers, and the logits reach a few hundred.
    assert (ours - eager).abs().max() < 1e-5 * eager.abs().max()
    assert (ours.argmax(-1) == eager.argmax(-1)).all()
    for got, wanted in zip(our_gradients, eager_gradients, strict=True):
        for part, other in zip(got.chunk(3, dim=1), wanted.chunk(3, dim=1), strict=True):
            assert relative_l2(part, other.double()) < 1e-4  # and back again


@pytest.mark.parametrize("layer", gpt2.LAYERS)
def test_activations(target, layer):
    inputs = [x.to(*target) for x in gpt2.activations()[layer]]
    batch, tokens, heads, _ = inputs[0].shape
    case = Case(*target, batch, tokens, tokens, heads, heads, causal=True, values=f"layer {layer}")
    check(case, inputs, cudnn=True)


@pytest.mark.sweep
def test_the_command_that_writes_the_activations(repository, execute, tmp_path):
    gpt2.load()  # or skips
    file = tmp_path / "activations.pt"
    command = (sys.executable, "-m", "harness.gpt2")
    execute(*command, cwd=repository, PYTHONPATH="tests/python", CATTN_TEST_ACTIVATIONS=file)
    shapes = {layer: [x.shape for x in qkv] for layer, qkv in torch.load(file).items()}
    assert shapes == dict.fromkeys(gpt2.LAYERS, [(1, gpt2.TOKENS, 6, 64)] * 3)
