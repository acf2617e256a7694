"""The forward and backward passes, with flash-attn 2's results."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cattn_compat.calls import (
    Options,
    attend,
    differentiate,
    if_positive,
    rules,
    softmax_d,
    without_backward,
)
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
    options["alibi"] = None if alibi_slopes is None else alibi_slopes.detach()
    options["dropout"] = if_positive(dropout_p) or 0.0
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
    if not options["dropout"]:
        del options["dropout"]
    k_lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    return options | {"page_table": block_table, "k_lengths": k_lengths}


def _without_pages(k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor, Options]:
    """Packed copies of each sequence's pages, for dropout, which cattn's caches do not take."""
    options, page_size = dict(options), k.shape[1]
    table = options.pop("page_table")
    sequences, pages = table.shape
    first_rows = torch.arange(pages, device=table.device) * page_size
    table = table * (first_rows < options["k_lengths"][:, None])  # the others may hold anything
    options["k_offsets"] = torch.arange(sequences + 1, device=k.device) * (pages * page_size)
    k, v = (x.index_select(0, table.flatten()).flatten(0, 1) for x in (k, v))
    return k, v, options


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
    generator: torch.Generator | None = None,
) -> Results:
    if options.get("dropout"):
        source: Options = {} if generator is None else {"generator": generator}
        rng_state = torch.randint(2**62, (2,), dtype=torch.int64, device=q.device, **source)
        options = options | {"seed": rng_state}
        if "page_table" in options:
            k, v, options = _without_pages(k, v, options)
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
        if "page_table" in options and "dropout" in options:
            return forward(q, k, v, options, False)[0]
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
    targets: tuple[Tensor | None, ...],
    options: Options,
    rng_state: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gives dq, dk and dv, which are the targets where there are any, and softmax_d."""
    if options["dropout"]:
        if rng_state is None:
            raise ValueError("rng_state is None; with dropout_p it must be the forward pass's")
        options = options | {"seed": rng_state}
    options = options | dict(zip(("dq", "dk", "dv"), targets, strict=True))
    gradients = differentiate(dout, q, k, v, out, mark_empty_rows(lse, -math.inf), options)
    return *gradients, softmax_d(dout, out)
