"""GPT-2 reading page.txt, and the Q, K and V that its attention layers get.

For a machine without the model, `PYTHONPATH=tests/python python -m harness.gpt2` writes the
activations to the file that CATTN_TEST_ACTIVATIONS names (18 MB).
"""

import functools
import os
import pathlib

import pytest
import torch

MODEL = "openai-community/gpt2"
TOKENS = 1000
LAYERS = (0, 4, 7, 11)
HEADS = slice(1, None, 2)  # half of them, to keep the file small
HERE = pathlib.Path(__file__).resolve().parent
ACTIVATIONS = pathlib.Path(
    os.environ.get("CATTN_TEST_ACTIVATIONS", HERE.parents[2] / "build/gpt2-activations.pt")
)


@functools.cache
def find_model():
    """Where to load the model from, or else why it cannot be had."""
    hub = pytest.importorskip("huggingface_hub")
    cached = hub.try_to_load_from_cache(MODEL, "model.safetensors")
    if isinstance(cached, str):
        return pathlib.Path(cached).parent, None
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(MODEL, "config.json"), timeout=5)
    except Exception as error:  # each version of the client has its own kinds
        return None, f"{MODEL} is not cached and cannot be downloaded: {error!r:.100}"
    return MODEL, None


@functools.cache
def load():
    """The model and its tokens."""
    source, why_not = find_model()
    if why_not:
        pytest.skip(why_not)
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = torch.tensor([tokenizer.encode((HERE / "page.txt").read_text())[:TOKENS]])
    assert tokens.shape == (1, TOKENS)
    return model.eval(), tokens


def load_with(attention):
    """`attention` is a function for transformers, or a name of theirs."""
    model, tokens = load()
    if callable(attention):
        pytest.importorskip("transformers").AttentionInterface.register("under_test", attention)
    model.set_attn_implementation("under_test" if callable(attention) else attention)
    return model, tokens


def logits_and_gradients(attention, count):
    """On `count` tokens, and for the weights that make each layer's Q, K and V."""
    model, tokens = load_with(attention)
    result = model(tokens[:, :count], labels=tokens[:, :count], use_cache=False)
    weights = [block.attn.c_attn.weight for block in model.transformer.h]
    return result.logits[0].detach(), torch.autograd.grad(result.loss, weights)


@functools.cache
def activations():
    """{layer: [q, k, v]}, each [1, tokens, heads, 64] in fp32. cattn has no part in them."""
    if ACTIVATIONS.exists():
        return torch.load(ACTIVATIONS, weights_only=True)
    captured = {}

    def capture(module, q, k, v, *_, **__):
        if module.layer_idx in LAYERS:
            captured[module.layer_idx] = [
                x[:, HEADS].transpose(1, 2).contiguous() for x in (q, k, v)
            ]
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return out.transpose(1, 2), None

    model, tokens = load_with(capture)
    with torch.no_grad():
        model.transformer(tokens, use_cache=False)
    ACTIVATIONS.parent.mkdir(parents=True, exist_ok=True)
    unfinished = ACTIVATIONS.with_suffix(f".{os.getpid()}")
    torch.save(captured, unfinished)
    unfinished.replace(ACTIVATIONS)
    return captured


if __name__ == "__main__":
    print(f"{ACTIVATIONS} holds layers {list(activations())}")
