"""What autocast does to the arguments of a call."""

import torch
from torch import Tensor

from cattn._fields import Problem
from cattn.torch.tensors import NUMBERS


def autocast_dtype(q: Tensor) -> torch.dtype | None:
    device = "cuda" if q.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def autocast(problem: Problem) -> None:
    """Like PyTorch's attention, cattn runs in autocast's lower precision. All that is added to the
    scores stays as it is. So does a cache, whose dtype the tokens then take unless quantised."""
    dtype = autocast_dtype(problem["q"])
    if dtype is None:
        return
    if "k_cache" in problem and problem["k_cache"].dtype in NUMBERS:
        dtype = problem["k_cache"].dtype
    for name in ("q", "k", "v", "tq", "tk", "tv"):
        if name in problem and problem[name].dtype in NUMBERS:
            problem[name] = problem[name].to(dtype)
