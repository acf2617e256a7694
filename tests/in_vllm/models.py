"""Small models whose weights make attention far from uniform, and transformers as their judge."""

import contextlib
from unittest import mock

import tokenizers
import torch
import transformers

LAYERS = 2
VOCABULARY = 256
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
LATENT = {
    "kv_lora_rank": 512,
    "q_lora_rank": 64,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "num_key_value_heads": 4,
    "first_k_dense_replace": LAYERS,  # no layer has experts
}


def make(folder, kind, auto=transformers.AutoModelForCausalLM, change=None, **sizes):
    """Saves the model, after `change` has been applied to it, and a tokenizer of numbers."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes)
    model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32)
    model.eval().requires_grad_(False)
    if change:
        change(model)
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0")
    tokenizer = transformers.TokenizersBackend(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    return model


def prompts_of(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]


def predict(model, prompt, tokens):
    """transformers' log-probabilities at each generated token, as [tokens, vocabulary]."""
    with torch.inference_mode():
        logits = model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, len(prompt) - 1 :]
    return logits.float().log_softmax(-1)


def judge(model, results):
    """For each generated token: its log-probability in transformers, and that of the best."""
    expected = torch.cat(
        [predict(model, x.prompt_token_ids, x.outputs[0].token_ids) for x in results]
    )
    tokens = [token for x in results for token in x.outputs[0].token_ids]
    return expected[range(len(tokens)), tokens], expected.amax(-1)


def errors(model, results):
    """For each generated token: how far transformers puts it below its own choice, and how far
    vLLM's log-probability is from transformers'. All zeros in the first are greedy decoding."""
    chosen, best = judge(model, results)
    reported = torch.tensor([x for result in results for x in log_probabilities(result)])
    return best - chosen, (reported - chosen).abs()


def log_probabilities(result):
    (answer,) = result.outputs
    return [x[token].logprob for x, token in zip(answer.logprobs, answer.token_ids, strict=True)]


def to_fp8(x, scale=1.0):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype) * scale


@contextlib.contextmanager
def caches_in_fp8(k_scale=1.0, v_scale=1.0):
    """Makes transformers round what it caches. A scale broadcasts to [batch, heads, keys, dim]."""
    update = transformers.DynamicCache.update

    def update_rounded(cache, k, v, *others):
        return update(cache, to_fp8(k, k_scale), to_fp8(v, v_scale), *others)

    with mock.patch.object(transformers.DynamicCache, "update", update_rounded):
        yield
