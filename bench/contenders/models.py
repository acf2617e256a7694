"""A whole model in transformers, with cattn or with `sdpa`: training, prefill and decoding."""

import copy
import gc
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import cattn.transformers  # noqa: F401

from ..call import Call, per_race
from ..problem import Problem

Run = Callable[[], list[Tensor]]  # it gives the same tensors at every call

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The layers of Llama 3.2 1B under a smaller vocabulary, whose logits fit beside 32k tokens.
GPU_MODEL = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 16384,
    "tie_word_embeddings": True,
}
DECODED_TOKENS = {"cuda": 16, "cpu": 2}
FP32_ERROR = 1e-4  # between two orders of the same arithmetic, through a whole model


@cache
def load_model(device: str) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    if device == "cpu":
        return auto.from_pretrained(CPU_MODEL, dtype=torch.float32)
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.for_model("llama", **GPU_MODEL)
        return auto.from_config(config, dtype=torch.bfloat16)


def _batch(model: Any, problem: Problem, pads_left: bool) -> tuple[Tensor, Tensor]:
    """The tokens, and the mask that a tokenizer would give."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(model.config.vocab_size, (problem.batch, problem.keys), generator=generator)
    mask = (torch.arange(problem.keys) < torch.tensor(problem.lengths)[:, 1:]).long()
    return ids.to(model.device), (mask.flip(1) if pads_left else mask).to(model.device)


def _training(model: Any, problem: Problem) -> Run:
    ids, mask = _batch(model, problem, pads_left=False)
    labels = ids.masked_fill(mask == 0, -100)
    # A rate of 0 is the same work, and leaves the weights as they are.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    if ids.is_cuda:  # the activations of 32k tokens would fill an H100
        model.gradient_checkpointing_enable()
    first = model.train().model.layers[0].self_attn

    def run() -> list[Tensor]:
        model(ids, mask, labels=labels, use_cache=False).loss.backward()
        optimizer.step()
        gradients = [x.weight.grad for x in (first.q_proj, first.k_proj, first.v_proj)]
        optimizer.zero_grad()
        return gradients  # they have come back through every layer

    return run


def _prefill(model: Any, problem: Problem) -> Run:
    ids, mask = _batch(model.eval(), problem, pads_left=True)
    positions = (mask.cumsum(1) - 1).clamp(min=0)

    @torch.no_grad()
    def run() -> list[Tensor]:
        return [model(ids, mask, positions, use_cache=True, logits_to_keep=1).logits]

    return run


def _decode(model: Any, problem: Problem) -> Run:
    ids, mask = _batch(model.eval(), problem, pads_left=True)
    count, config = DECODED_TOKENS[model.device.type], model.config
    mask = torch.nn.functional.pad(mask, (0, count), value=1)
    positions, past = mask.cumsum(1) - 1, transformers.DynamicCache(config=config)
    generator = torch.Generator(model.device).manual_seed(2)
    shape = (2, problem.batch, config.num_key_value_heads, problem.keys, config.head_dim)
    for layer in range(config.num_hidden_layers):
        k, v = torch.randn(shape, generator=generator, device=model.device).to(model.dtype)
        past.update(k, v, layer)
    steps = [
        [x.contiguous() for x in (ids[:, step, None], mask[:, :end], positions[:, end - 1, None])]
        for step, end in enumerate(range(problem.keys + 1, problem.keys + count + 1))
    ]

    @torch.no_grad()
    def run() -> list[Tensor]:
        logits = [model(*inputs, past_key_values=past).logits for inputs in steps]
        past.crop(-count)
        return [torch.cat(logits, 1)]

    return run


def _reference(module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **named: Any) -> Any:
    """In fp32, PyTorch stores all the scores unless each query head has its own keys."""
    k, v = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (k, v))
    return sdpa_attention_forward(torch.nn.Module(), q, k, v, *rest, **named, is_causal=True)


transformers.AttentionInterface.register("reference", _reference)
transformers.AttentionMaskInterface.register("reference", sdpa_mask)


def _run_with(attention: str, problem: Problem, device: str) -> Run:
    gc.collect()  # earlier copies, with their optimizers, are held by cycles
    model = copy.deepcopy(load_model(device))
    if attention == "reference":
        model.float()
    model.set_attn_implementation(attention)
    return {"training": _training, "prefill": _prefill, "decode": _decode}[problem.work](
        model, problem
    )


@per_race
def _judge(problem: Problem, device: str) -> Callable[[list[Tensor]], float]:
    """A result may be twice as far from that of the model in fp32 as `sdpa`'s is."""
    precision = torch.get_float32_matmul_precision()
    # TF32 products are eight times as exact as bf16, and keep this to a few seconds.
    torch.set_float32_matmul_precision("high" if device == "cuda" else precision)
    try:
        wanted = _run_with("reference", problem, device)()
    finally:
        torch.set_float32_matmul_precision(precision)

    def distances(results: list[Tensor]) -> Tensor:
        pairs = zip(results, wanted, strict=True)
        return torch.stack([(x.float() - y).norm() / y.norm() for x, y in pairs])

    allowed = 2 * distances(_run_with("sdpa", problem, device)()) + FP32_ERROR
    return lambda results: float((distances(results) / allowed).max())


def prepare(name: str, problem: Problem, device: str) -> Call:
    judge = _judge(problem, device)
    run = _run_with("cattn" if name == "cattn" else "sdpa", problem, device)
    return Call(run, judge, repetitions=DECODED_TOKENS[device] if problem.work == "decode" else 1)
