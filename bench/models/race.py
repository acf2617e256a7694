"""Checks a case, and then times it with each attention in turn."""

import copy
import time
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import cattn.transformers  # noqa: F401

from .cases import Case
from .work import WORK

CONTENDERS = ("cattn", "sdpa")
FP32_ERROR = 1e-4  # between two orders of the same arithmetic, through a whole model


@dataclass
class Outcome:
    case: Case
    errors: dict[str, list[float]] = field(default_factory=dict)  # relative L2, of each result
    seconds: dict[str, list[float]] = field(default_factory=dict)  # of a step, in each round
    failure: str = ""

    def speedup(self) -> float:
        return median(self.seconds["sdpa"]) / median(self.seconds["cattn"])


def _reference(module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **named: Any) -> Any:
    """In fp32, PyTorch stores all the scores unless each query head has its own keys."""
    k, v = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (k, v))
    return sdpa_attention_forward(torch.nn.Module(), q, k, v, *rest, **named, is_causal=True)


AttentionInterface.register("reference", _reference)
AttentionMaskInterface.register("reference", sdpa_mask)


def _in_fp32(model: Any, case: Case) -> list[Tensor]:
    """TF32 products are eight times as exact as bf16, and keep this to a few seconds."""
    wide, precision = copy.deepcopy(model).float(), torch.get_float32_matmul_precision()
    wide.set_attn_implementation("reference")
    torch.set_float32_matmul_precision("high" if model.device.type == "cuda" else precision)
    try:
        return WORK[case.work](wide, case)()
    finally:
        torch.set_float32_matmul_precision(precision)


def _errors(results: list[Tensor], wanted: list[Tensor]) -> list[float]:
    return [float((x.float() - y).norm() / y.norm()) for x, y in zip(results, wanted, strict=True)]


def _now(model: Any) -> float:
    if model.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def race(model: Any, case: Case) -> Outcome:
    outcome, results = Outcome(case), {}
    wanted = None if model.dtype == torch.float32 else _in_fp32(model, case)
    run = WORK[case.work](model, case)
    for name in CONTENDERS:  # this is the warm-up too
        model.set_attn_implementation(name)
        results[name] = run()
    outcome.errors = {name: _errors(x, wanted or results["sdpa"]) for name, x in results.items()}
    for ours, theirs in zip(outcome.errors["cattn"], outcome.errors["sdpa"], strict=True):
        if not ours <= 2 * theirs + FP32_ERROR:
            outcome.failure = f"the check fails: cattn's error is {ours:.2g}, sdpa's {theirs:.2g}"

    for turn in range(case.rounds):
        for name in CONTENDERS[:: -1 if turn % 2 else 1]:
            model.set_attn_implementation(name)
            began = _now(model)
            run()
            outcome.seconds.setdefault(name, []).append((_now(model) - began) / case.steps)
    return outcome
