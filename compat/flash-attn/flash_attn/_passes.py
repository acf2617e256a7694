"""The forward and backward passes, with flash-attn 2's results."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import cattn
from cattn_compat.calls import Options, attend, rules, without_autocast, without_backward
from flash_attn._weights import Longest, signed_weights

Results = tuple[Tensor, Tensor, Tensor, Tensor]
"""out, the LSE, S_dmask and rng_state."""


def gather_options(
    dropout_p: float | None,
    softmax_scale: float | None,
    causal: bool | None,
    window_size: Sequence[int | None],
    softcap: float | None,
    alibi_slopes: Tensor | None,
    deterministic: bool | None = False,
) -> Options:
    options = rules(softmax_scale, causal, window_size, softcap)
    options["alibi"] = alibi_slopes
    options["dropout"] = dropout_p or 0.0
    options["deterministic"] = bool(deterministic)
    return options


def with_sequences(
    options: Options,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Options:
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise TypeError("cu_seqlens_q or cu_seqlens_k is None; flash-attn 2 needs both")
    options = options | {"q_offsets": cu_seqlens_q, "k_offsets": cu_seqlens_k}
    options["k_lengths"], options["k_starts"] = seqused_k, leftpad_k
    if block_table is None:
        return options
    options.pop("k_offsets", None)
    del options["deterministic"]  # pages have no backward pass
    if options.pop("dropout"):
        raise NotImplementedError("dropout_p is not supported together with block_table")
    k_lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    return options | {"page_table": block_table, "k_lengths": k_lengths}


def mark_empty_rows(lse: Tensor, mark: float = math.inf) -> Tensor:
    """The LSE of a query that sees no key is +inf to flash-attn 2, and -inf to cattn."""
    return lse.nan_to_num(nan=math.nan, posinf=mark, neginf=mark)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    return_softmax: bool | None,
    longest: Longest | None = None,
) -> Results:
    if options.get("dropout"):
        rng_state = torch.randint(2**62, (2,), dtype=torch.int64, device=q.device)
        options = options | {"seed": rng_state}
    else:
        rng_state = q.new_zeros(2, dtype=torch.int64)
    out, lse = attend(q, k, v, options, True)
    weights = q.new_empty(0)
    if return_softmax and options.get("dropout"):
        weights = signed_weights(q, k, options, longest or (q.shape[1], k.shape[1]))
    return out, mark_empty_rows(lse), weights, rng_state


def public_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    return_attn_probs: bool,
    longest: Longest | None = None,
) -> Any:
    def compute() -> Any:
        if return_attn_probs:
            return forward(q, k, v, options, True, longest)[:3]
        return attend(q, k, v, options, False)

    if "page_table" in options:
        return without_backward("with block_table", compute, q, k, v)
    return compute()


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    into: tuple[Tensor | None, ...],
    options: Options,
    rng_state: Tensor | None,
) -> Tensor:
    """Fills dq, dk and dv, and gives softmax_d: each row's dout . out, in the LSE's shape."""
    # ring-flash-attention keeps dq.to(float32) as a copy while it has dq filled again.
    if q.dtype == torch.float32:
        raise NotImplementedError(
            "q is float32; as in the original, the private backward passes take only bfloat16 and "
            "float16, which their callers rely on. Use cattn.attention_backward"
        )
    if options["dropout"]:
        if rng_state is None:
            raise ValueError("rng_state is None; with dropout_p it must be the forward pass's")
        options = options | {"seed": rng_state}
    dq, dk, dv = into
    lse = mark_empty_rows(lse, -math.inf)
    with without_autocast(q):
        cattn.attention_backward(
            dout, q, k, v, out, lse, dq=dq, dk=dk, dv=dv, _literal=True, **options
        )
    # Adding to an fp32 zero widens the products without first copying their factors.
    return torch.addcmul(lse.new_zeros(1), dout, out).sum(-1).mT.contiguous()
