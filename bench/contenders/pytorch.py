"""The peers in PyTorch: its attention's back ends, FlexAttention, and standard attention."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .. import masks, score_mods
from ..inputs import Inputs, Layout
from . import needs_dense_mask
from .attention import Attention, checked

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
}


def _layout(inputs: Inputs) -> Layout:
    """GPU kernels read a view in place, and a CPU likes a copy."""
    return "swapped" if inputs.q.is_cuda else "copied"


def sdpa_options(inputs: Inputs, boolean: bool = False) -> dict[str, Any]:
    """All that is added to the scores goes in one tensor.

    A mask is additive unless asked, since PyTorch would convert a boolean one at every call.
    """
    problem, needs_mask = inputs.problem, needs_dense_mask(inputs.problem)
    is_causal = problem.causal and problem.queries > 1
    terms = [inputs.learned["bias"]] if problem.bias else []
    if problem.alibi:
        sequence, query, key = masks.indices(inputs)
        distances = (masks.position(inputs)(sequence, query) - key).abs()
        terms.append((-masks.slopes(inputs)[:, None, None] * distances).to(inputs.q.dtype))
    # The flag saves work even beside a mask, but only the fused kernels take both. On a CPU those
    # have neither dropout nor the gradient of a bias.
    takes_flag = not (needs_mask or (terms and (problem.bias or problem.dropout)))
    if needs_mask or (is_causal and terms):
        terms.append((masks.boolean_mask if boolean and not terms else masks.additive_mask)(inputs))
    options: dict[str, Any] = {"is_causal": True} if is_causal and takes_flag else {}
    if terms:
        options["attn_mask"] = reduce(torch.add, terms)
    if problem.dropout:
        options["dropout_p"] = problem.dropout
    if problem.heads != problem.kv_heads:
        options["enable_gqa"] = True
    return options


@checked
def prepare_sdpa(name: str, inputs: Inputs) -> Attention:
    """On the back end of that name, or else on the one that PyTorch chooses."""
    attend: Callable[..., Tensor] = partial(scaled_dot_product_attention, **sdpa_options(inputs))
    if name in BACKENDS:
        attend = sdpa_kernel(BACKENDS[name])(attend)
    note = "given a dense mask" if needs_dense_mask(inputs.problem) else ""
    note = "given ALiBi as a bias" if inputs.problem.alibi else note
    return Attention(attend, _layout(inputs), _layout(inputs), note)


@checked
def prepare_standard(name: str, inputs: Inputs) -> Attention:
    """Matmul, softmax, matmul, with no pass over the scores that it could do without."""
    problem, dtype = inputs.problem, inputs.q.dtype
    # PyTorch's fp16 matmul is far slower than its fp32 one on most CPUs.
    working = torch.float32 if dtype == torch.float16 and not inputs.q.is_cuda else dtype
    hidden = ~masks.boolean_mask(inputs)[0] if problem.causal or needs_dense_mask(problem) else None
    ignored = inputs.q.new_zeros((), dtype=working)

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (x.flatten(0, 1).to(working) for x in qkv)
        scores = torch.baddbmm(ignored, q, k.mT, beta=0, alpha=problem.dim**-0.5)
        if hidden is not None:
            scores.masked_fill_(hidden, -math.inf)
        out = torch.bmm(scores.softmax(-1), v).to(dtype)
        return out.view(problem.batch, -1, *out.shape[1:])

    return Attention(attend, "copied", "copied", "" if working == dtype else "computes in fp32")


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._functorch import config as autograd_config
    from torch._inductor import config

    # Each problem is another compilation of one function, and Dynamo allows only eight.
    torch.compiler.reset()
    # A backward that reuses the memory of what the forward saved can run only once.
    autograd_config.donated_buffer = False
    # There are too few kernels to pay for starting a pool of compilers.
    config.compile_threads = 1
    # A warm-up shares the GPU, so what it finds fastest must not be remembered.
    config.autotune_local_cache = False
    return torch.compile(function, dynamic=False, fullgraph=True)


def _block_mask(inputs: Inputs) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    problem, mask_mod = inputs.problem, masks.mask_mod(inputs)
    batch = problem.batch if problem.q_lengths or problem.k_lengths else None
    sizes = problem.queries, problem.keys
    return create_block_mask(mask_mod, batch, None, *sizes, device=inputs.device)


@checked
def prepare_flex(name: str, inputs: Inputs) -> Attention:
    from torch.nn.attention.flex_attention import flex_attention

    problem, slopes, position = inputs.problem, masks.slopes(inputs), masks.position(inputs)
    cap, alibi, causal = problem.softcap, problem.alibi, problem.causal and not problem.prefix

    def score_mod(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if cap:
            score = cap * torch.tanh(score * (1 / cap))
        if alibi:
            behind = position(batch, query) - key
            score = score - slopes[head] * (behind if causal else behind.abs())
        return score

    attend = partial(
        _compile(flex_attention),
        score_mod=score_mod if cap or alibi else score_mods.score_mod(inputs),
        block_mask=_block_mask(inputs),
        enable_gqa=problem.heads != problem.kv_heads,
    )
    return Attention(attend, _layout(inputs), _layout(inputs))
