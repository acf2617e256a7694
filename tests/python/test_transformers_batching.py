"""Continuous batching gives each request the tokens that `generate` gives it alone."""

import copy
import dataclasses

import pytest
import torch

from harness.calls import watch_forward_passes
from harness.models import VOCABULARY, small_model, switch, transformers

STEPS = 7


@pytest.fixture
def calls(monkeypatch):
    return watch_forward_passes(monkeypatch)


def prompts():
    """One is longer than a step takes, and the last shares pages with it."""
    generator = torch.Generator().manual_seed(1)
    rows = [torch.randint(1, VOCABULARY, (n,), generator=generator).tolist() for n in (37, 1, 9, 4)]
    return [*rows, rows[0][:20]]


def settings(**more):
    known = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    pages = {"page_size" if "page_size" in known else "block_size": 8, "num_blocks": 64}
    sizes = {"max_batch_tokens": 32, "max_requests_per_batch": 8, "max_blocks_per_request": 8}
    return transformers.ContinuousBatchingConfig(**pages | sizes | more)


def check_batching(model, attention, **more):
    greedy = transformers.GenerationConfig(max_new_tokens=STEPS, do_sample=False, eos_token_id=-1)
    switch(model, attention)
    results = model.generate_batch(
        prompts(), greedy, continuous_batching_config=settings(**more), progress_bar=False
    )
    assert model.config._attn_implementation == attention
    switch(model, "eager")
    for prompt, result in zip(prompts(), results.values(), strict=True):
        ids = torch.tensor([prompt], device=model.device)
        wanted = model.generate(ids, max_new_tokens=STEPS, do_sample=False)[0, len(prompt) :]
        assert (result.error, result.generated_tokens) == (None, wanted.tolist())


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "mistral", "deepseek_v3"])
def test_requests_get_their_own_tokens(family, calls):
    if family == "deepseek_v3" and "paged|sdpa" in transformers.AttentionInterface():
        pytest.skip("this transformers has no pages for latent attention")
    check_batching(small_model(family, "cpu"), "cattn")
    assert calls and all(call.mask is None for _, call in calls)


@pytest.mark.parametrize("attention", ["cattn", "cattn_invariant"])
def test_decoding_reads_the_pages_in_place(device, attention, calls):
    check_batching(small_model("llama", device), attention)
    assert {name for name, _ in calls} == {"forward", "cache_forward"}


def test_a_model_that_changes_its_cached_values_gets_gathered_keys(calls):
    if "paged|sdpa" in transformers.AttentionInterface():
        pytest.skip("this transformers cannot batch such a model")
    check_batching(small_model("diffllama", "cpu"), "cattn")
    assert {name for name, _ in calls} == {"forward"}


def test_a_model_on_the_cpu_gets_no_cuda_graphs_beside_a_gpu(monkeypatch):
    model, module = small_model("llama", "cpu"), transformers.generation.continuous_batching
    decide, asked = module.initialization.decide_use_cuda_graphs, []

    def watched(**named):
        asked.append(named["is_attn_mask_needed"])  # or it would turn them on
        decide(**named)

    monkeypatch.setattr(module.initialization, "decide_use_cuda_graphs", watched)
    check_batching(model, "cattn")
    assert asked == [True]


@pytest.mark.gpu
@pytest.mark.parametrize("overlapped", [False, True])
@pytest.mark.parametrize("attention", ["cattn", "cattn_invariant"])
def test_steps_as_cuda_graphs(attention, overlapped):
    model = small_model("llama", "cuda")
    check_batching(model, attention, use_cuda_graph=True, use_async_batching=overlapped)


@pytest.mark.gpu
def test_the_first_step_waits_until_its_inputs_have_been_cleared(monkeypatch):
    inputs = transformers.generation.continuous_batching.input_outputs.ContinuousBatchingIOs
    reset = inputs.reset

    def late_reset(self):
        torch.cuda._sleep(10**8)
        reset(self)

    monkeypatch.setattr(inputs, "reset", late_reset)
    check_batching(small_model("llama", "cuda"), "cattn", use_async_batching=True)


@pytest.mark.sweep
def test_padded_and_compiled_steps(calls, fresh_compiler):
    compiling = transformers.CompileConfig(backend="eager", mode=None, dynamic=True)
    whole = dataclasses.replace(compiling, fullgraph=True)
    more = {"varlen_compile_config": whole, "decode_compile_config": compiling}
    check_batching(copy.deepcopy(small_model("llama", "cpu")), "cattn", **more)
    assert {name for name, _ in calls} == {"forward", "cache_forward"}
