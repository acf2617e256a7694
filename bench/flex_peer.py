"""FlexAttention, compiled for one case, with its block mask prepared."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .call import Call, backward_of, peer_layout, refuse, swap_heads
from .cases import Case
from .inputs import Inputs, make_dout, make_inputs
from .modifiers import slopes, visibility

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def _score_mod(case: Case, device: torch.device) -> ScoreMod | None:
    cap, alibi, causal, shift = case.softcap, case.alibi, case.causal, case.keys - case.queries
    slope = slopes(case, device)

    def modify(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if cap:
            score = cap * torch.tanh(score * (1 / cap))
        if alibi:
            behind = query + shift - key
            score = score - slope[head] * (behind if causal else behind.abs())
        return score

    return modify if cap or alibi else None


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._functorch import config as autograd_config
    from torch._inductor import config

    # Each case is another compilation of one function, and Dynamo allows only eight.
    torch.compiler.reset()
    # A backward that reuses the memory of what the forward saved can run only once.
    autograd_config.donated_buffer = False
    # There are too few kernels to pay for starting a pool of compilers.
    config.compile_threads = 1
    # A warm-up shares the GPU, so what it finds fastest must not be remembered.
    config.autotune_local_cache = False
    return torch.compile(function, dynamic=False, fullgraph=True)


def prepare_flex(case: Case, inputs: Inputs) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    refuse(case, "bias", "sinks", "dropout")
    device = inputs.q.device
    is_visible = visibility(case, device)

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return is_visible(query, key)

    run = partial(
        _compile(flex_attention),
        *peer_layout(inputs),
        score_mod=_score_mod(case, device),
        block_mask=create_block_mask(mask_mod, None, None, case.queries, case.keys, device=device),
        enable_gqa=case.heads != case.kv_heads,
    )
    return Call(run, swap_heads)


def fill_cache(case: Case, device: str) -> None:
    """Makes the call that a race would, which leaves its kernels in Inductor's cache on disk."""
    inputs = make_inputs(case, device)
    call = prepare_flex(case, inputs)
    if case.backward:
        call = backward_of(call, inputs, make_dout(case, device))
    call.run()
