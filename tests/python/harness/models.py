"""Small random models of transformers, batches for them, and a comparison with eager attention."""

import functools

import pytest
import torch

from harness.accuracy import relative_l2

transformers = pytest.importorskip("transformers", minversion="5.17")

import cattn.transformers  # noqa: E402, F401

VOCABULARY, WINDOW = 96, 7
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,  # so that the weights are far from even, and a wrong key shows
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {
        "sliding_window": WINDOW,
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "attn_logit_softcapping": 2.0,
    },
    "gpt_oss": {
        "sliding_window": WINDOW,
        "head_dim": 16,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
    },
}
CHUNKED = {"attention_chunk_size": 6, "head_dim": 16, "intermediate_size_mlp": 64}


@functools.cache
def small_model(family, device, dtype=torch.float32):
    torch.manual_seed(0)
    settings = (FAMILIES | {"llama4_text": CHUNKED, "diffllama": {}})[family]
    config = transformers.AutoConfig.for_model(family, **COMMON | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    return model.to(device, dtype).eval()


def padded_batch(padding, device, tokens=21):
    """Three rows, of which the first is full."""
    ids = torch.randint(1, VOCABULARY, (3, tokens), generator=torch.Generator().manual_seed(1))
    place, mask = torch.arange(tokens), torch.ones(3, tokens, dtype=torch.long)
    lengths = torch.tensor([[tokens], [tokens // 2], [2]])
    if padding in ("left", "both"):
        mask = (place >= tokens - lengths).long()
    if padding == "right":
        mask = (place < lengths).long()
    if padding == "both":
        mask[1, -3:] = 0
    if padding == "holes":
        mask[1, 3:6] = mask[2, 1::2] = 0
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def packed_batch(device):
    """Two rows of 21 tokens, and the offsets of their five documents."""
    positions = torch.cat([torch.arange(n) for n in (12, 1, 8, 3, 18)]).view(2, 21)
    ids = padded_batch("none", device)["input_ids"][:2]
    offsets = torch.tensor([0, 12, 13, 21, 24, 42], dtype=torch.int32, device=device)
    return {"input_ids": ids, "position_ids": positions.to(device)}, offsets


def masks_of(calls):
    return [m.mask for _, m in calls if m is not None and m.mask is not None]


def switch(model, attention):
    model.set_attn_implementation(attention)
    assert model.config._attn_implementation == attention  # it only warns if it cannot


def training_step(model, attention, inputs, run=None):
    """The first output at the real tokens, and all the gradients, end to end, of a loss on it."""
    switch(model, attention)
    model.zero_grad()
    out = (model if run is None else run)(**inputs)[0].float()
    mask = inputs.get("decoder_attention_mask", inputs.get("attention_mask"))
    if mask is not None and mask.ndim == 2:
        out = out[mask.bool()]
    out.backward(torch.arange(out.numel(), device=out.device).cos().view(out.shape))
    gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
    model.zero_grad()
    return out.detach(), torch.cat(gradients)


def generation(model, attention, inputs, steps=6, **options):
    """The logits of each step of greedy decoding."""
    switch(model, attention)
    options = {"do_sample": False, "disable_compile": True} | options
    result = model.generate(
        **inputs, max_new_tokens=steps, output_logits=True, return_dict_in_generate=True, **options
    )
    return [torch.stack(result.logits)]


def expect_same(results, wanted):
    """For two computations in fp32 through a whole model."""
    for got, other in zip(results, wanted, strict=True):
        assert got.shape == other.shape and relative_l2(got, other.double()) < 1e-4


def per_sample_gradients(model, attention, inputs):
    """Of each row's loss, by torch.func, for the parameters that require one."""

    def loss(parameters, row):
        row = {name: x[None] for name, x in row.items()}
        logits = torch.func.functional_call(model, parameters, kwargs=row).logits[0]
        losses = torch.nn.functional.cross_entropy(logits, row["input_ids"][0], reduction="none")
        return (losses * row["attention_mask"][0]).sum() if len(row) > 1 else losses.sum()

    switch(model, attention)
    parameters = {name: x.detach() for name, x in model.named_parameters() if x.requires_grad}
    return list(torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, inputs).values())
