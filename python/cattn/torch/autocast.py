"""What autocast does to the arguments of a call."""

import torch
from torch import Tensor

from cattn._fields import Problem
from cattn.torch.tensors import NUMBERS


def autocast_dtype(q: Tensor) -> torch.dtype | None:
    device = "cuda" if q.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def autocast(problem: Problem) -> None:
    """Like PyTorch's attention, cattn runs in autocast's lower precision. A cache stays as it is,
    and so does all that is added to the scores."""
    dtype = autocast_dtype(problem["q"])
    for name in "qkv":
        if dtype is not None and name in problem and problem[name].dtype in NUMBERS:
            problem[name] = problem[name].to(dtype)
