"""A problem in the oracle's terms, by which every contender's result is judged."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import cattn
import oracle
from oracle.quant_blocks import dequantize

from . import masks
from .call import per_race
from .inputs import Inputs
from .problem import BLOCK, Problem
from .score_mods import score_mod

SEED = 0x1234_5678_9ABC_DEF0, 7  # of dropout, with the offset


def quantized(problem: Problem, q: Tensor, k: Tensor, v: Tensor) -> tuple[cattn.Quantized, ...]:
    """All sequences and their padding are drawn alike, so they may share a scale."""
    tensors = cattn.quantize(q, k, v, rotate=True, block=1 if problem.token_scales else None)
    return tuple(
        cattn.Quantized(x.data, x.scale, block=x.block, rotated=x.rotated, dtype=x.dtype)
        for x in tensors
    )


def _packed(inputs: Inputs) -> list[Any]:
    """q, k and v, each with its scales if it is in FP8."""
    if inputs.problem.fp8_queries:
        batch = inputs.queries.arrange(inputs.q, "batch"), *inputs.caches("batch")[0]
        parts: Any = quantized(inputs.problem, *batch)
        scales = (x.scale.transpose(0, 1).flatten(1) if x.block else x.scale for x in parts)
        return [
            cattn.Quantized(x.data.flatten(0, 1), y, x.block)
            for x, y in zip(parts, scales, strict=True)
        ]
    if inputs.k.dtype == torch.uint8:
        return [inputs.q, *(dequantize(x, inputs.problem.kv_dtype) for x in (inputs.k, inputs.v))]
    if not inputs.scales:
        return [inputs.q, inputs.k, inputs.v]
    pairs = zip((inputs.k, inputs.v), inputs.scales, strict=True)
    return [inputs.q, *(cattn.Quantized(x, scale[..., 0].T, block=1) for x, scale in pairs)]


def stated(inputs: Inputs) -> oracle.Problem:
    """With packed tensors."""
    problem = inputs.problem
    options: dict[str, Any] = {"causal": problem.causal and not problem.prefix, **inputs.learned}
    q_offsets, k_offsets = inputs.queries.offsets, inputs.keys.offsets
    if problem.blocks:
        options["block_mask"] = masks.block_mask(inputs), BLOCK
    elif problem.mask == "function" and problem.documents and not problem.score:
        # As sequences, the oracle need not go through all the hidden scores.
        q_offsets = k_offsets = torch.tensor([0, *accumulate(problem.documents * problem.batch)])
    elif problem.mask:
        options["mask"] = masks.boolean_mask(inputs)
    q, k, v = _packed(inputs)
    return oracle.Problem(
        q,
        k,
        v,
        q_offsets=q_offsets,
        k_offsets=k_offsets,
        window=masks.window(inputs),
        chunk=problem.chunk or None,
        tree_mask=masks.tree_mask(inputs) if problem.tree else None,
        softcap=problem.softcap or None,
        score_mod=score_mod(inputs),
        captured=inputs.captured * problem.learned_table,
        alibi=masks.slopes(inputs) if problem.alibi else None,
        dropout=problem.dropout,
        seed=SEED,
        **options,
    )


@per_race
def judge(inputs: Inputs) -> Callable[[Any], float]:
    """Gives the error of a packed output, or of packed gradients, as a share of what is allowed."""
    if inputs.dout is None:
        return oracle.SampledForward(stated(inputs)).ratio
    return oracle.SampledBackward(stated(inputs), inputs.dout).ratio
