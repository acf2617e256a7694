"""A model's per-sample gradients, by torch.func, are those of eager attention."""

import contextlib

import pytest
import torch

import cattn
from harness.calls import watch
from harness.models import expect_same, padded_batch, per_sample_gradients, small_model


@pytest.mark.parametrize(
    ("family", "attention", "padding"),
    [
        ("llama", "cattn", None),
        ("llama", "sdpa", None),
        ("gemma2", "cattn", "right"),
        ("llama", "cattn", "left"),
    ],
)
def test_per_sample_gradients(device, family, attention, padding, monkeypatch):
    model, inputs = small_model(family, device), padded_batch(padding, device)
    if padding is None:
        del inputs["attention_mask"]
    wanted = per_sample_gradients(model, "eager", inputs)
    calls = watch(monkeypatch, "forward", "backward")
    with cattn.route_sdpa() if attention == "sdpa" else contextlib.nullcontext():
        expect_same(per_sample_gradients(model, attention, inputs), wanted)
    # Both passes of two layers. With padding, a packed and a dense call share the rows.
    assert len(calls) == (4 if padding is None else 8)


@pytest.mark.parametrize("padding", ["left", "holes"])
def test_derivatives_of_a_padded_batch_that_is_not_mapped(device, padding):
    model, inputs = small_model("llama", device), padded_batch(padding, device)
    mask, x = inputs["attention_mask"], model.get_input_embeddings()(inputs["input_ids"]).detach()

    def logits(x):
        return model(inputs_embeds=x, attention_mask=mask).logits[..., :9] * mask[..., None]

    def derivatives(attention):
        model.set_attn_implementation(attention)
        gradient = torch.func.grad(lambda x: logits(x).square().mean())(x)
        return gradient, torch.func.jvp(logits, (x,), (x.flip(0),))[1]

    torch.testing.assert_close(derivatives("cattn"), derivatives("eager"), rtol=1e-3, atol=1e-4)
