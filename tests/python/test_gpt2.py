"""A real model: its logits with cattn inside, and its activations under the accuracy rules."""

import pytest

import cattn
from harness import gpt2
from harness.accuracy import check
from harness.cases import Case


def test_logits_match_eager_attention():
    layers = []

    def attend(module, q, k, v, attention_mask, scaling=None, **_):
        assert attention_mask is None
        layers.append(module.layer_idx)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return cattn.attention(q, k, v, causal=True, scale=scaling), None

    ours, eager = gpt2.logits(attend), gpt2.logits("eager")
    assert layers == list(range(12))
    # Both are fp32 through twelve layers, and the logits reach a few hundred.
    assert (ours - eager).abs().max() < 1e-5 * eager.abs().max()
    assert (ours.argmax(-1) == eager.argmax(-1)).all()


@pytest.mark.parametrize("layer", gpt2.LAYERS)
def test_activations(target, layer):
    inputs = [x.to(*target) for x in gpt2.activations()[layer]]
    batch, tokens, heads, _ = inputs[0].shape
    case = Case(*target, batch, tokens, tokens, heads, heads, causal=True, values=f"layer {layer}")
    check(case, inputs, cudnn=True)
