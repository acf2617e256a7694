"""attn_implementation="cattn" with real weights on the CPU, beside eager attention.

All but GPT-2 are downloaded only in a sweep, and take 1.2 GB.
"""

import pytest
import torch

from harness import gpt2
from harness.models import (
    expect_same,
    generation,
    per_sample_gradients,
    training_step,
    transformers,
)

TEXTS = ["Exact attention needs no matrix of scores, if the softmax is kept in pieces.", "It is"]


def load(kind, name, **options):
    try:
        return getattr(transformers, kind).from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error!r:.100}")


def load_model(kind, name):
    model = load(kind, name, attn_implementation="cattn", dtype=torch.float32)
    assert model.config._attn_implementation == "cattn"
    return model


def texts(name, side):
    tokenizer = load("AutoTokenizer", name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


def check(run, model, inputs, **options):
    expect_same(run(model, "cattn", inputs, **options), run(model, "eager", inputs, **options))


def test_gpt2_continues_a_padded_batch():
    model, tokens = gpt2.load()
    mask = torch.tensor([[1] * 6, [0, 0, 0, 0, 1, 1]])
    check(
        generation, model, {"input_ids": tokens[0, :12].view(2, 6), "attention_mask": mask}, steps=3
    )


@pytest.mark.sweep
@pytest.mark.parametrize("name", [gpt2.MODEL, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_language_models(name):
    model = load_model("AutoModelForCausalLM", name)
    check(training_step, model, texts(name, "right"))
    for cache in ("dynamic", "static"):
        check(generation, model, texts(name, "left"), cache_implementation=cache)
    check(generation, model, texts(name, "left"), num_beams=2)


@pytest.mark.sweep
def test_per_sample_gradients():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = load_model("AutoModelForCausalLM", name)
    check(per_sample_gradients, model, texts(name, "right"))


@pytest.mark.sweep
@pytest.mark.parametrize("side", ["left", "right"])
def test_bert(side):
    name = "google-bert/bert-base-uncased"
    check(training_step, load_model("AutoModel", name), texts(name, side))


@pytest.mark.sweep
def test_vit():
    torch.manual_seed(0)
    model = load_model("AutoModelForImageClassification", "google/vit-base-patch16-224")
    check(training_step, model, {"pixel_values": torch.rand(1, 3, 224, 224) * 2 - 1})


@pytest.mark.sweep
def test_whisper():
    name = "openai/whisper-tiny"
    model = load_model("AutoModelForSpeechSeq2Seq", name)
    seconds = torch.arange(48000) / 16000
    chirp = torch.sin(900 * seconds**2).numpy()
    sound = dict(
        load("AutoFeatureExtractor", name)(chirp, sampling_rate=16000, return_tensors="pt")
    )
    check(training_step, model, sound | {"decoder_input_ids": torch.arange(50258, 50266)[None]})
    for cache in ("dynamic", "static"):
        check(generation, model, sound, language="en", cache_implementation=cache)
