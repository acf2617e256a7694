"""Real vLLM with cattn gives transformers' greedy tokens. `make test-vllm` runs this file."""

import copy

import numpy as np
import pytest
import torch
import transformers
from engine import ON_GPU, invariant_products, started, vllm
from models import (
    GROUPED,
    LATENT,
    LAYERS,
    caches_in_fp8,
    errors,
    judge,
    log_probabilities,
    make,
    prompts_of,
)

NEW_TOKENS = 8
UNDER_FP8 = "float16" if ON_GPU else "float32"  # the widest model over an FP8 cache


def greedy(new_tokens=NEW_TOKENS):
    return vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0)


def generate(llm, prompts, new_tokens=NEW_TOKENS):
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(requests, greedy(new_tokens), use_tqdm=False)


def expect_greedy(model, results):
    below, apart = errors(model, results)
    assert len(below) >= 2 * len(results)
    assert not below.any()
    assert apart.max() < 1e-3


def named(calls, name):
    return [call for call in calls if call.name == name]


def expect_one_call_for_each_layer(calls, results, layers=LAYERS):
    """Every token that was not cached met every layer once. A GPU's graphs replay without calls."""
    assert {call.name for call in calls} == {"cache_attention"}
    if not ON_GPU:
        prompts = sum(len(x.prompt_token_ids) - x.num_cached_tokens for x in results)
        fed_back = sum(len(x.outputs[0].token_ids) - 1 for x in results)
        assert sum(sum(call.queries) for call in calls) == layers * (prompts + fed_back)


def serve(folder, model, lengths=(5, 70, 1, 33), layers=LAYERS, **options):
    """Prompts in chunks, beside sequences that decode. Returns cattn's calls."""
    with started(folder, max_num_batched_tokens=48, **options) as (llm, calls):
        results = generate(llm, prompts_of(*lengths))
    expect_greedy(model, results)
    expect_one_call_for_each_layer(calls, results, layers)
    assert any(min(call.queries) == 1 < max(call.queries) for call in calls)
    return calls


def test_a_pretrained_model_chats():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    questions = ["What is the capital of France?", "Count to ten.", "Why is the sky blue?"]
    with started(name, max_num_batched_tokens=48) as (llm, calls):
        results = llm.chat([[{"role": "user", "content": x}] for x in questions], greedy())
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert "Paris" in results[0].outputs[0].text
    expect_greedy(model, results)
    expect_one_call_for_each_layer(calls, results, model.config.num_hidden_layers)


def test_a_prefix_is_shared_within_a_step_and_across_steps(tmp_path):
    model, (prefix, *ends) = make(tmp_path, "llama", **GROUPED), prompts_of(50, 3, 9, 20)
    with started(tmp_path) as (llm, calls):
        results = generate(llm, [prefix + x for x in ends[:2]]) + generate(llm, [prefix + ends[2]])
    assert [x.num_cached_tokens for x in results] == [0, 48, 48]
    expect_greedy(model, results)
    expect_one_call_for_each_layer(calls, results)


@pytest.mark.parametrize("heads_first", [False, True])
def test_mixed_batches(tmp_path, heads_first):
    model = make(tmp_path, "llama", **GROUPED)
    calls = serve(tmp_path, model, variables={"VLLM_KV_CACHE_LAYOUT": "HND"} if heads_first else {})
    assert all((call.cache_strides[2] > call.cache_strides[1]) == heads_first for call in calls)
    assert all({"out", "k", "v", "slots"} <= call.options.keys() for call in calls)


def test_windows_and_soft_caps(tmp_path):
    sizes = {"sliding_window": 20, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24}
    calls = serve(tmp_path, make(tmp_path, "gemma2", **GROUPED, **sizes))
    assert {"window" in call.options for call in calls} == {False, True}
    assert all(call.options["softcap"] == 2 for call in calls)


def test_alibi(tmp_path):
    calls = serve(tmp_path, make(tmp_path, "bloom"))
    assert all("alibi" in call.options for call in calls)


class NoExperts(torch.nn.Module):
    """vLLM's experts need its binaries. Its layer returns a tensor, and transformers' a pair."""

    def __init__(self, *_, is_pair=False, **__):
        super().__init__()
        self.is_pair = is_pair

    def forward(self, x):
        return (x, None) if self.is_pair else x


@pytest.fixture
def gpt_oss(tmp_path, monkeypatch):
    def change(model):
        for layer in model.model.layers:
            layer.mlp = NoExperts(is_pair=True)
            layer.self_attn.sinks.normal_(2, 1)

    block = "vllm.model_executor.models.gpt_oss.TransformerBlock"
    monkeypatch.setattr(f"{block}.mlp_cls", NoExperts)
    sizes = {"num_local_experts": 4, "sliding_window": 20}
    return make(tmp_path, "gpt_oss", change=change, **GROUPED, **sizes)


def test_sinks(tmp_path, gpt_oss):
    assert all("sinks" in call.options for call in serve(tmp_path, gpt_oss))


def test_bfloat16_is_as_accurate_as_in_transformers(tmp_path, gpt_oss):
    with started(tmp_path, dtype="bfloat16") as (llm, calls):
        results = generate(llm, prompts_of(5, 70, 1, 33))
    _, apart = errors(gpt_oss, results)
    exact, _ = judge(gpt_oss, results)
    rounded, _ = judge(gpt_oss.bfloat16(), results)
    assert apart.mean() < 2 * (rounded - exact).abs().mean()
    expect_one_call_for_each_layer(calls, results)


def test_chunked_attention(tmp_path):
    sizes = {
        "attention_chunk_size": 32,
        "interleave_moe_layer_step": 9,
        "intermediate_size_mlp": 128,
    }
    serve(tmp_path, make(tmp_path, "llama4_text", **GROUPED, **sizes), graphs=False)


def test_layers_that_share_a_cache(tmp_path):
    sizes = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 20,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 256,
    }

    def add_norms(model):
        """vLLM 0.26 wants these weights even for the layers that compute no keys."""
        for layer in model.model.layers[2:]:
            layer.self_attn.k_norm = copy.deepcopy(layer.self_attn.q_norm)

    model = make(tmp_path, "gemma4_text", change=add_norms, **GROUPED, **sizes)
    calls = serve(tmp_path, model, layers=4)
    assert ["k" in call.options for call in calls[:4]] == [True, True, False, False]


def expect_fp8(model, results, dtype, *scales):
    """In 16 bits, some elements round to other FP8 values than they do in transformers."""
    _, unrounded = errors(model, results)
    with caches_in_fp8(*scales):
        below, apart = errors(model, results)
    assert apart.mean() < unrounded.mean() / (50 if dtype == "float32" else 2)
    assert dtype != "float32" or not below.any()


@pytest.mark.parametrize(
    ("scaling", "dtype"), [(None, "float16"), ("tensor", UNDER_FP8), ("attn_head", UNDER_FP8)]
)
def test_an_fp8_cache(tmp_path, scaling, dtype):
    count = {None: 0, "tensor": 1, "attn_head": 2}[scaling]
    scales = {
        "k_scale": torch.tensor([0.03, 0.7][:count]),
        "v_scale": torch.tensor([0.4, 0.02][:count]),
    }

    def add_scales(model):
        scheme = {
            "num_bits": 8,
            "type": "float",
            "strategy": scaling,
            "symmetric": True,
            "dynamic": False,
        }
        model.config.quantization_config = {
            "quant_method": "compressed-tensors",
            "format": "dense",
            "config_groups": {},
            "kv_cache_scheme": scheme,
        }
        for layer in model.model.layers:
            for name, scale in scales.items():
                layer.self_attn.register_buffer(name, scale.clone())

    model = make(tmp_path, "llama", change=scaling and add_scales, **GROUPED)
    with started(tmp_path, kv_cache_dtype="fp8", dtype=dtype) as (llm, calls):
        results = generate(llm, prompts_of(5, 70, 1, 33))
    expect_fp8(model, results, dtype, *(x.view(-1, 1, 1) for x in scales.values() if scaling))
    expect_one_call_for_each_layer(calls, results)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculative_drafts(tmp_path, method):
    model, drafts = (
        make(tmp_path, "llama", **GROUPED),
        {"method": method, "num_speculative_tokens": 3},
    )
    if method == "ngram":
        drafts |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
    else:
        drafts |= {"model": str(tmp_path), "attention_backend": "CUSTOM"}
    prompts = [list(range(3, 256)), *prompts_of(9)]  # the first has a match for any token
    with started(tmp_path, speculative_config=drafts) as (llm, calls):
        results = generate(llm, prompts)
        counts = {x.name: getattr(x, "value", None) for x in llm.get_metrics()}
    expect_greedy(model, results)
    drafted, accepted = (counts[f"vllm:spec_decode_num_{x}_tokens"] for x in ("draft", "accepted"))
    # A model that drafts for itself is always right, if its own attention is.
    assert drafted > accepted > 0 if method == "ngram" else drafted == accepted > 0
    assert calls
    assert ON_GPU or any(4 in call.queries for call in calls)


def test_latent_attention(tmp_path):
    model = make(tmp_path, "deepseek_v3", **LATENT)
    prefix, *ends = prompts_of(310, *range(171, 181))
    with started(tmp_path, max_num_batched_tokens=2048) as (llm, calls):
        results = generate(llm, [prefix, *prompts_of(5, 200, 1, 33)])
        assert named(calls, "packed_attention")
        assert ON_GPU or named(calls, "cache_attention")
        assert all(max(call.queries) < 200 for call in named(calls, "cache_attention"))
        assert not named(calls, "merge")
        # More keys than are projected up at once
        results += generate(llm, [prefix + end for end in ends], new_tokens=2)
        assert len(named(calls, "merge")) == LAYERS
    expect_greedy(model, results)


def test_latent_attention_over_an_fp8_cache(tmp_path):
    model = make(tmp_path, "deepseek_v3", **LATENT)
    with started(tmp_path, kv_cache_dtype="fp8", dtype=UNDER_FP8) as (llm, calls):
        results = generate(llm, prompts_of(5, 200, 1, 33))
    assert {call.name for call in calls} == {"append", "cache_attention", "packed_attention"}
    expect_fp8(model, results, UNDER_FP8)


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_an_encoder(tmp_path, kind):
    sizes = (
        {"local_attention": 16, "cls_token_id": 1, "sep_token_id": 2}
        if kind == "modernbert"
        else {}
    )
    model, prompts = make(tmp_path, kind, transformers.AutoModel, **sizes), prompts_of(5, 70, 1, 33)
    pooling = {
        "runner": "pooling",
        "pooler_config": vllm.config.PoolerConfig(task="token_embed", use_activation=False),
    }
    with started(tmp_path, graphs=False, **pooling) as (llm, calls):
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = llm.encode(requests, pooling_task="token_embed", use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        expected = model(torch.tensor([prompt])).last_hidden_state[0]
        torch.testing.assert_close(result.outputs.data.cpu(), expected, atol=1e-3, rtol=0)
    assert sum(sum(call.queries) for call in named(calls, "packed_attention")) == LAYERS * 109


def test_cross_attention(tmp_path):
    """A Whisper that hears one second, as 50 tokens."""
    processor = transformers.WhisperProcessor(
        transformers.WhisperFeatureExtractor(chunk_length=1),
        transformers.AutoTokenizer.from_pretrained("openai/whisper-tiny"),
    )
    sizes = {"vocab_size": len(processor.tokenizer), "max_source_positions": 50, "init_std": 0.1}
    sizes |= {"decoder_layers": LAYERS, "decoder_attention_heads": 4, "max_target_positions": 512}
    model = make(tmp_path, "whisper", transformers.AutoModelForSpeechSeq2Seq, **sizes)
    processor.save_pretrained(tmp_path)
    sounds = [np.sin(np.arange(16000.0) ** power / 9).astype(np.float32) for power in (1, 1.2)]
    requests = [
        {"prompt_token_ids": prompt, "multi_modal_data": {"audio": (sound, 16000)}}
        for prompt, sound in zip(prompts_of(4, 19), sounds, strict=True)
    ]
    with started(tmp_path, max_num_seqs=2) as (llm, calls):
        results = llm.generate(requests, greedy(), use_tqdm=False)
    for sound, result in zip(sounds, results, strict=True):
        heard = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
        expect_greedy(lambda tokens, x=heard: model(x, decoder_input_ids=tokens), [result])
    assert sum(len(call.options["slots"]) for call in named(calls, "append")) == LAYERS * 2 * 50
    assert {call.options["causal"] for call in named(calls, "cache_attention")} == {False, True}


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_the_invariant_mode(tmp_path, kind):
    """It comes last, since on a GPU it changes PyTorch's operators for good."""
    model = make(tmp_path, kind, **(GROUPED if kind == "llama" else LATENT))
    prompts, invariant = prompts_of(180, 5, 30), {"VLLM_BATCH_INVARIANT": "1"}
    options = {"enable_prefix_caching": False, "max_num_batched_tokens": 192}
    with invariant_products(), started(tmp_path, invariant, **options) as (llm, calls):
        (alone,) = generate(llm, prompts[:1])
        together = generate(llm, prompts[::-1])
        (resumed,) = generate(llm, [prompts[0] + list(alone.outputs[0].token_ids[:4])], 4)
    expect_greedy(model, together)
    assert log_probabilities(together[-1]) == log_probabilities(alone)
    assert log_probabilities(resumed) == log_probabilities(alone)[4:]
    attending = [call for call in calls if call.name != "append"]
    assert attending and all(call.options["invariant"] for call in attending)
