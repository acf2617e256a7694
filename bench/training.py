"""A whole training step of the example's GPT, with each contender's attention in it."""

import gc
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from examples import train_gpt

from .cases import Case
from .race import noting_refusal, record_error, take_turns
from .results import Entry
from .timing import METHODS, Timer, measure_call
from .worker import announce

ATTENTIONS: dict[str, train_gpt.Attention] = {
    **train_gpt.ATTENTIONS,
    "cudnn": sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(train_gpt.pytorch_attention),
}

# The relative L2 distance allowed between two attentions' gradients of all the weights. In
# bf16, rounding gives about 0.002, and losing dQ or dK more than 0.02.
ALLOWED_DISTANCE = {"fp32": 1e-4, "bf16": 0.01}


class Training:
    """A model that starts from the same weights whatever its attention, after its first step."""

    def __init__(self, attention: train_gpt.Attention, case: Case, tokens: Tensor) -> None:
        torch.manual_seed(0)
        with torch.device(tokens.device):
            model = train_gpt.GPT(attention, case.keys, case.layers, case.heads, case.dim)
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


def race_training(
    case: Case, peers: Sequence[str], method_name: str, device: str
) -> dict[str, Entry]:
    method = METHODS[method_name]
    tokens = next(train_gpt.batches(case.batch, case.keys, device))
    expected = Training(train_gpt.pytorch_attention, case, tokens).gradient()
    entries = {name: Entry(flop=case.flop) for name in ("cattn", *peers)}
    timers: dict[str, Timer] = {}

    for name, entry in entries.items():
        announce(name)
        with noting_refusal(entry):
            training = Training(ATTENTIONS[name], case, tokens)
            distance = float((training.gradient() - expected).norm() / expected.norm())
            record_error(entry, name, distance / ALLOWED_DISTANCE[case.dtype])
            if entry.status == "ok":
                entry.peak_bytes = training.peak_bytes() if tokens.is_cuda else None
                timers[name] = method.timer(training.step)

    take_turns(timers, entries, method.rounds)
    return entries
