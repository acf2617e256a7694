"""cattn and its peers. Each prepares a call for a case, or raises to refuse it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import cattn

from .call import Call, swap_heads
from .cases import Case
from .check import Inputs, hidden_keys, key_bounds
from .openvino_peer import prepare_openvino
from .peak import prepare_peak


def prepare_cattn(case: Case, inputs: Inputs) -> Call:
    options: dict[str, Any] = {"causal": case.causal, "deterministic": case.deterministic}
    if case.window:
        options["window"] = (case.window - 1, 0)
    q, k, v = inputs
    offsets = []
    if case.documents:
        # The backward of squeeze is a view. That of indexing would copy, on the clock.
        q, k, v = (tensor.squeeze(0) for tensor in inputs)
        offsets = [torch.tensor(case.offsets, dtype=torch.int32, device=q.device)]
    kernel = cattn.plan(q, k, v, *offsets, backward=case.backward, **options).kernel
    attend: Callable[..., Tensor] = cattn.packed_attention if offsets else cattn.attention
    run = partial(attend, q, k, v, *offsets, **options)
    return Call(run, lambda out: out.unsqueeze(0) if offsets else out, kernel)


def _peer_layout(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """[batch, heads, seq, dim]. GPU kernels read such views in place; a CPU likes copies."""
    q, k, v = (swap_heads(x) if x.is_cuda else swap_heads(x).contiguous() for x in inputs)
    return q, k, v


def _hidden(case: Case, inputs: Inputs) -> Tensor:
    return hidden_keys(case, list(range(case.queries)), inputs.q.device)


def prepare_standard(case: Case, inputs: Inputs) -> Call:
    """Matmul, softmax, matmul, with no pass over the scores that it could do without."""
    dtype = inputs.q.dtype
    # PyTorch's fp16 matmul is far slower than its fp32 one on most CPUs.
    working = torch.float32 if dtype == torch.float16 and not inputs.q.is_cuda else dtype
    q, k, v = (
        swap_heads(x).repeat_interleave(case.heads // x.shape[2], 1).flatten(0, 1).to(working)
        for x in inputs
    )
    hidden = _hidden(case, inputs) if case.causal or case.needs_mask else None
    ignored = q.new_zeros(())

    def run() -> Tensor:
        scores = torch.baddbmm(ignored, q, k.mT, beta=0, alpha=case.dim**-0.5)
        if hidden is not None:
            scores.masked_fill_(hidden, -math.inf)
        return torch.bmm(scores.softmax(-1), v).to(dtype)

    note = "" if working == dtype else "computes in fp32"
    return Call(run, lambda out: swap_heads(out.view(case.batch, -1, *out.shape[1:])), note)


def prepare_pytorch(case: Case, inputs: Inputs) -> Call:
    """scaled_dot_product_attention, on the back end that PyTorch chooses."""
    options: dict[str, Any] = {"is_causal": case.causal}
    if case.needs_mask:
        # PyTorch would turn a boolean mask into this one at every call.
        bias = inputs.q.new_zeros(1, 1, case.queries, case.keys)
        options = {"attn_mask": bias.masked_fill_(_hidden(case, inputs), -math.inf)}
    if case.heads != case.kv_heads:
        options["enable_gqa"] = True
    run = partial(scaled_dot_product_attention, *_peer_layout(inputs), **options)
    return Call(run, swap_heads, "given a dense mask" if case.needs_mask else "")


def prepare_backend(backend: SDPBackend, case: Case, inputs: Inputs) -> Call:
    """scaled_dot_product_attention, held to one back end."""
    call = prepare_pytorch(case, inputs)

    def run() -> Tensor:
        with sdpa_kernel(backend):
            out: Tensor = call.run()
        return out

    return Call(run, call.view, call.note)


def prepare_flex(case: Case, inputs: Inputs) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    device = inputs.q.device
    first, end = key_bounds(case, list(range(case.queries)), device)

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first[query]) & (key < end[query])

    blocks = create_block_mask(is_visible, None, None, case.queries, case.keys, device=device)
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    grouped = case.heads != case.kv_heads
    run = partial(compiled, *_peer_layout(inputs), block_mask=blocks, enable_gqa=grouped)
    return Call(run, swap_heads)


def backward_of(forward: Call, inputs: Inputs, dout: Tensor) -> Call:
    """Runs a forward on inputs that require gradients, and gives its backward as the call.

    Autograd launches the backward on the forward's stream, so that must be the one to be captured.
    """
    out = forward.view(forward.run())
    run = partial(torch.autograd.grad, out, inputs, dout, retain_graph=True)
    return Call(run, lambda gradients: gradients, forward.note)


CONTENDERS: dict[str, Callable[[Case, Inputs], Call]] = {
    "cattn": prepare_cattn,
    "ordinary": lambda case, inputs: prepare_cattn(replace(case, deterministic=False), inputs),
    "standard": prepare_standard,
    "pytorch": prepare_pytorch,
    "cudnn": partial(prepare_backend, SDPBackend.CUDNN_ATTENTION),
    "fa2": partial(prepare_backend, SDPBackend.FLASH_ATTENTION),
    "flex": prepare_flex,
    "openvino": prepare_openvino,
    "peak": prepare_peak,
}
