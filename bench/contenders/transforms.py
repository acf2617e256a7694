"""Forward mode, vmap and the row maximum, in PyTorch."""

import math
from functools import partial

import torch
from torch import Tensor

import cattn
import oracle

from ..call import Call, per_race
from ..inputs import Inputs
from ..problem import Problem
from ..reference import stated
from .attention import Attention, checked, posed


def in_batch(inputs: Inputs) -> tuple[Tensor, ...]:
    """q, k and v."""
    return inputs.queries.arrange(inputs.q, "batch"), *inputs.caches("batch")[0]


def _standard(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor | None) -> Tensor:
    scores = (q.transpose(1, 2) * q.shape[-1] ** -0.5) @ k.permute(0, 2, 3, 1)
    if hidden is not None:
        scores.masked_fill_(hidden, -math.inf)
    out: Tensor = scores.softmax(-1) @ v.transpose(1, 2)
    return out.transpose(1, 2)


@per_race
def _judges_of_jvp(inputs: Inputs) -> tuple[oracle.SampledForward, oracle.SampledTangents]:
    problem = stated(inputs)
    return oracle.SampledForward(problem), oracle.SampledTangents(problem, inputs.tangents)


def prepare_jvp(name: str, problem: Problem, device: str) -> Call:
    """torch.func.jvp, with tangents of q, k and v."""
    inputs = posed(problem, device)
    primals = in_batch(inputs)
    tangents = tuple(x.view_as(y) for x, y in zip(inputs.tangents.values(), primals, strict=True))
    attend = partial(cattn.attention, causal=problem.causal)
    if name == "standard":
        square = torch.ones(problem.queries, problem.keys, dtype=torch.bool, device=device)
        attend = partial(_standard, hidden=square.triu(1) if problem.causal else None)

    def error(results: tuple[Tensor, Tensor]) -> float:
        of_out, of_tangent = _judges_of_jvp(inputs)
        out, tout = (inputs.queries.pack(x, "batch") for x in results)
        return max(of_out.ratio(out), of_tangent.ratio(tout))

    return Call(partial(torch.func.jvp, attend, primals, tangents), error, problem.flop)


@checked
def prepare_vmap(name: str, inputs: Inputs) -> Attention:
    """Each sequence of the batch is an example."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return cattn.attention(q[None], k[None], v[None], causal=inputs.problem.causal)[0]

    return Attention(torch.func.vmap(attend), "batch", "batch")


def prepare_row_max(name: str, problem: Problem, device: str) -> Call:
    inputs = posed(problem, device)
    judge = oracle.SampledForward(stated(inputs))

    def error(results: tuple[Tensor, Tensor]) -> float:
        out, row_max = results
        packed = row_max.transpose(0, 1).flatten(1)
        return judge.ratio(inputs.queries.pack(out, "batch"), row_max=packed)

    run = partial(cattn.attention, *in_batch(inputs), causal=problem.causal, return_row_max=True)
    return Call(run, error, problem.flop)
