"""A problem's score function, as cattn, FlexAttention and the oracle all take it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import masks
from .inputs import Inputs
from .problem import TABLE_REACH

CAP = 2.0  # a wide one would move normal scores by less than a 16-bit rounding does


def score_mod(inputs: Inputs) -> Callable[..., Any] | None:
    """Queries and keys are the same tokens, and all but the table and the cap are causal."""
    slopes, captured = masks.slopes(inputs), inputs.captured

    def alibi(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score - slopes[h] * (q - k)

    def table(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score + captured[0][h, (q - k).clamp(-TABLE_REACH, TABLE_REACH) + TABLE_REACH]

    def cap(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return CAP * torch.tanh(score * (1 / CAP))

    def forgetting(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score + (captured[0][b, h, q] - captured[0][b, h, k])

    return {x.__name__: x for x in (alibi, table, cap, forgetting)}.get(inputs.problem.score)
