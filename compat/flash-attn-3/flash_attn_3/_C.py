"""`torch.ops.flash_attn_3`, which the original's extension of this name registers.

PyTorch's `activate_flash_attention_impl("FA3")` calls these, by position. They are composite, so a
compiler sees cattn's own operators.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch._library.infer_schema import infer_schema  # public only after PyTorch 2.4

from flash_attn_3._operators import _flash_attn_backward, _flash_attn_forward
from flash_attn_3._passes import combine

_library = torch.library.Library("flash_attn_3", "FRAGMENT")  # type: ignore[no-untyped-call]


def _bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gives softmax_d, the LSE in base 2, and empty tensors for the gradients' accumulators."""
    sequences = (cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k)
    rules = (softmax_scale, is_causal, window_size_left, window_size_right, softcap, deterministic)
    delta = _flash_attn_backward(dout, q, k, v, out, softmax_lse, *sequences, dq, dk, dv, *rules)
    dq_accum, dk_accum, dv_accum = (delta.new_empty(0) for _ in range(3))
    return delta, softmax_lse / math.log(2), dq_accum, dk_accum, dv_accum


def _define(name: str, function: Callable[..., object], *written: str) -> None:
    schema = name + infer_schema(function, mutates_args=written)
    _library.define(schema)  # type: ignore[no-untyped-call]
    _library.impl(name, function, "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]


_define("fwd", _flash_attn_forward, "k", "v", "out_")
_define("bwd", _bwd, "dq", "dk", "dv")
_define("fwd_combine", combine, "out")
