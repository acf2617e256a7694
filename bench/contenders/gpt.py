"""A whole training step of the example's GPT, with each contender's attention in it."""

import gc
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from examples import train_gpt

from ..call import Call, per_race
from ..problem import Problem
from ..timing import measure_call

ATTENTIONS: dict[str, train_gpt.Attention] = {
    **train_gpt.ATTENTIONS,
    "cudnn": sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(train_gpt.pytorch_attention),
}

# The relative L2 distance allowed between two attentions' gradients of all the weights. In
# bf16, rounding gives about 0.002, and losing dQ or dK more than 0.02.
ALLOWED_DISTANCE = {"fp32": 1e-4, "bf16": 0.01}


class Training:
    """A model that starts from the same weights whatever its attention, after its first step."""

    def __init__(self, attention: train_gpt.Attention, problem: Problem, device: str) -> None:
        torch.manual_seed(0)
        tokens = next(train_gpt.batches(problem.batch, problem.keys, device))
        with torch.device(device):
            model = train_gpt.GPT(
                attention, problem.keys, problem.layers, problem.heads, problem.dim
            )
        self.weights = list(model.parameters())
        optimizer = torch.optim.AdamW(self.weights, lr=1e-4, fused=True)
        self.step = partial(train_gpt.step, model, optimizer, tokens)
        self.step()

    def gradient(self) -> Tensor:
        return torch.cat([x.grad.flatten() for x in self.weights if x.grad is not None])

    def peak_bytes(self) -> int:
        """All that this model holds on the GPU at the height of a step."""
        gc.collect()  # an earlier model, freed during the step, would lower the peak
        _, _, growth = measure_call(self.step)
        # Between steps it holds the weights, their gradients and Adam's two moments.
        return growth + 4 * sum(x.nbytes for x in self.weights)


@per_race
def _expected(problem: Problem, device: str) -> Tensor:
    return Training(train_gpt.pytorch_attention, problem, device).gradient()


def prepare(name: str, problem: Problem, device: str) -> Call:
    """Only the first step is checked, since the weights move."""
    expected, training = _expected(problem, device), Training(ATTENTIONS[name], problem, device)
    distance = float((training.gradient() - expected).norm() / expected.norm())
    counts = {"peak MiB": round(training.peak_bytes() / 2**20)} if device == "cuda" else {}
    return Call(training.step, lambda _: distance / ALLOWED_DISTANCE[problem.dtype], counts=counts)
