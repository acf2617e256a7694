"""cattn and its peers. Each prepares a call for a case, or raises to refuse it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import cattn

from . import dropout
from .call import Call, peer_layout, refuse, swap_heads
from .cases import Case
from .flex_peer import prepare_flex
from .fp8 import prepare_fp8
from .inputs import Inputs
from .modifiers import additive_mask, boolean_mask, distances, indices, slopes
from .openvino_peer import prepare_openvino
from .peak import prepare_peak


def _cattn_options(case: Case, inputs: Inputs, summarized: bool) -> dict[str, Any]:
    device = inputs.q.device
    options: dict[str, Any] = {"deterministic": case.deterministic}
    if case.dense:
        is_bool = case.dense == "bool"
        mask = boolean_mask(case, device) if is_bool else additive_mask(case, inputs.q)
        options["mask" if is_bool else "bias"] = cattn.summarize(mask) if summarized else mask
    else:
        options["causal"] = case.causal
        if case.window:
            options["window"] = (case.window - 1, 0)
    if case.bias:
        options["bias"] = inputs.bias  # it changes at every step, so no summary is prepared
    if case.softcap:
        options["softcap"] = case.softcap
    if case.alibi:
        options["alibi"] = slopes(case, device)
    if case.sinks:
        options["sinks"] = inputs.sinks
    if case.dropout:
        options["dropout"] = case.dropout
        options["seed"] = torch.tensor([dropout.SEED, dropout.OFFSET], device=device)
    return options


def prepare_cattn(case: Case, inputs: Inputs, summarized: bool = True) -> Call:
    if case.fp8:
        return prepare_fp8(case, inputs)
    options = _cattn_options(case, inputs, summarized)
    q, k, v = inputs.qkv
    offsets = []
    if case.documents and not case.dense:
        # The backward of squeeze is a view. That of indexing would copy, on the clock.
        q, k, v = (tensor.squeeze(0) for tensor in inputs.qkv)
        offsets = [torch.tensor(case.offsets, dtype=torch.int32, device=q.device)]
    dbias = case.backward and case.bias
    kernel = cattn.plan(
        q, k, v, *offsets, backward=case.backward, with_dbias=dbias, **options
    ).kernel
    attend: Callable[..., Tensor] = cattn.packed_attention if offsets else cattn.attention
    run = partial(attend, q, k, v, *offsets, **options)
    return Call(run, lambda out: out.unsqueeze(0) if offsets else out, kernel)


def prepare_standard(case: Case, inputs: Inputs) -> Call:
    """Matmul, softmax, matmul, with no pass over the scores that it could do without."""
    refuse(case, "bias", "softcap", "alibi", "sinks", "dropout")
    dtype = inputs.q.dtype
    # PyTorch's fp16 matmul is far slower than its fp32 one on most CPUs.
    working = torch.float32 if dtype == torch.float16 and not inputs.q.is_cuda else dtype
    q, k, v = (
        swap_heads(x).repeat_interleave(case.heads // x.shape[2], 1).flatten(0, 1).to(working)
        for x in inputs.qkv
    )
    hidden = ~boolean_mask(case, q.device) if case.causal or case.needs_mask else None
    ignored = q.new_zeros(())

    def run() -> Tensor:
        scores = torch.baddbmm(ignored, q, k.mT, beta=0, alpha=case.dim**-0.5)
        if hidden is not None:
            scores.masked_fill_(hidden, -math.inf)
        return torch.bmm(scores.softmax(-1), v).to(dtype)

    note = "" if working == dtype else "computes in fp32"
    return Call(run, lambda out: swap_heads(out.view(case.batch, -1, *out.shape[1:])), note)


def _pytorch_mask(case: Case, inputs: Inputs) -> Tensor | None:
    """All that is added to the scores, as one tensor.

    PyTorch would turn a boolean mask into such a one at every call.
    """
    q = inputs.q
    terms = [] if inputs.bias is None else [inputs.bias]
    if case.alibi:
        alibi = -slopes(case, q.device)[:, None, None] * distances(case, *indices(case, q.device))
        terms.append(alibi[None].to(q.dtype))
    if case.needs_mask or (case.causal and terms):
        terms.append(additive_mask(case, q)[None, None])
    return reduce(torch.add, terms) if terms else None


def prepare_pytorch(case: Case, inputs: Inputs) -> Call:
    """scaled_dot_product_attention, on the back end that PyTorch chooses."""
    refuse(case, "softcap", "sinks")
    mask = _pytorch_mask(case, inputs)
    # The flag saves work even beside a mask, but only the fused kernels take both. On a CPU those
    # have neither dropout nor the gradient of a bias.
    takes_flag = mask is None or not (case.needs_mask or case.bias or case.dropout)
    options: dict[str, Any] = {"is_causal": case.causal and takes_flag}
    if mask is not None:
        options["attn_mask"] = mask
    if case.dropout:
        options["dropout_p"] = case.dropout
    if case.heads != case.kv_heads:
        options["enable_gqa"] = True
    run = partial(scaled_dot_product_attention, *peer_layout(inputs), **options)
    note = "given a dense mask" if case.needs_mask else ""
    return Call(run, swap_heads, "given ALiBi as a bias" if case.alibi else note)


def prepare_backend(backend: SDPBackend, case: Case, inputs: Inputs) -> Call:
    """scaled_dot_product_attention, held to one back end."""
    call = prepare_pytorch(case, inputs)

    def run() -> Tensor:
        with sdpa_kernel(backend):
            out: Tensor = call.run()
        return out

    return Call(run, call.view, call.note)


CONTENDERS: dict[str, Callable[[Case, Inputs], Call]] = {
    "cattn": prepare_cattn,
    "ordinary": lambda case, inputs: prepare_cattn(replace(case, deterministic=False), inputs),
    "unprepared": partial(prepare_cattn, summarized=False),
    "plain": lambda case, inputs: prepare_cattn(case.plain, inputs),
    "quantizing": partial(prepare_fp8, counts_quantizing=True),
    "one-thread": prepare_cattn,
    "standard": prepare_standard,
    "pytorch": prepare_pytorch,
    "cudnn": partial(prepare_backend, SDPBackend.CUDNN_ATTENTION),
    "efficient": partial(prepare_backend, SDPBackend.EFFICIENT_ATTENTION),
    "fa2": partial(prepare_backend, SDPBackend.FLASH_ATTENTION),
    "flex": prepare_flex,
    "openvino": prepare_openvino,
    "peak": prepare_peak,
    "one-thread-peak": partial(prepare_peak, threads=1),
}
