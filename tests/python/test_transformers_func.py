"""A model's per-sample gradients, by torch.func, are those of eager attention."""

import contextlib

import pytest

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
