"""What is timed. Each of these prepares a run, which gives the same tensors at every call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from .cases import Case

Run = Callable[[], list[Tensor]]


def _batch(model: Any, case: Case, pads_left: bool) -> tuple[Tensor, Tensor]:
    """The tokens, and the mask that a tokenizer would give."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(model.config.vocab_size, (case.batch, case.tokens), generator=generator)
    mask = (torch.arange(case.tokens) < case.lengths()[:, None]).long()
    return ids.to(model.device), (mask.flip(1) if pads_left else mask).to(model.device)


def training(model: Any, case: Case) -> Run:
    ids, mask = _batch(model, case, pads_left=False)
    labels = ids.masked_fill(mask == 0, -100)
    # A rate of 0 is the same work, and leaves each contender the same weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    if case.checkpointed:
        model.gradient_checkpointing_enable()
    first = model.train().model.layers[0].self_attn

    def run() -> list[Tensor]:
        model(ids, mask, labels=labels, use_cache=False).loss.backward()
        optimizer.step()
        gradients = [x.weight.grad for x in (first.q_proj, first.k_proj, first.v_proj)]
        optimizer.zero_grad()
        return gradients  # they have come back through every layer

    return run


def prefill(model: Any, case: Case) -> Run:
    ids, mask = _batch(model.eval(), case, pads_left=True)
    positions = (mask.cumsum(1) - 1).clamp(min=0)

    @torch.no_grad()
    def run() -> list[Tensor]:
        return [model(ids, mask, positions, use_cache=True, logits_to_keep=1).logits]

    return run


def decode(model: Any, case: Case) -> Run:
    ids, mask = _batch(model.eval(), case, pads_left=True)
    mask = torch.nn.functional.pad(mask, (0, case.steps), value=1)
    positions, config = mask.cumsum(1) - 1, model.config
    cache = DynamicCache(config=config)
    generator = torch.Generator(model.device).manual_seed(2)
    shape = (2, case.batch, config.num_key_value_heads, case.tokens, config.head_dim)
    for layer in range(config.num_hidden_layers):
        k, v = torch.randn(shape, generator=generator, device=model.device).to(model.dtype)
        cache.update(k, v, layer)
    steps = [
        [x.contiguous() for x in (ids[:, step, None], mask[:, :end], positions[:, end - 1, None])]
        for step, end in enumerate(range(case.tokens + 1, case.tokens + case.steps + 1))
    ]

    @torch.no_grad()
    def run() -> list[Tensor]:
        logits = [model(*inputs, past_key_values=cache).logits for inputs in steps]
        cache.crop(-case.steps)
        return [torch.cat(logits, 1)]

    return run


WORK = {"training": training, "prefill": prefill, "decode": decode}
