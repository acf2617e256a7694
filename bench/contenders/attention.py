"""What all contenders that compute attention share: the layouts, the passes and the check."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from ..call import Call, per_race
from ..inputs import Inputs, Layout
from ..problem import Problem
from ..reference import judge
from . import CONTENDERS

TIGHT_CAP = 2.0


@dataclass(frozen=True)
class Attention:
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]  # the output has q's layout
    q_layout: Layout
    kv_layout: Layout
    note: str = ""
    counts: dict[str, int] | None = None


Prepare = Callable[[str, Inputs], Attention]


@per_race
def posed(problem: Problem, device: str) -> Inputs:
    return Inputs(problem, device)


def _call(prepare: Prepare, name: str, problem: Problem, device: str) -> Call:
    inputs = posed(problem, device)
    made = prepare(name, inputs)
    q, caches = inputs.queries.arrange(inputs.q, made.q_layout), inputs.caches(made.kv_layout)
    pack_q = partial(inputs.queries.pack, layout=made.q_layout)
    pack_kv = partial(inputs.keys.pack, layout=made.kv_layout)

    def over_copies() -> Tensor:
        return [made.attend(q, k, v) for k, v in caches][-1]

    def output_error(out: Tensor) -> float:
        is_shaped = out.shape == (*q.shape[:-1], problem.v_dim)
        return judge(inputs)(pack_q(out)) if is_shaped else torch.inf

    def gradient_error(gradients: tuple[Tensor, ...]) -> float:
        dq, dk, dv, *learned = gradients
        return judge(inputs)([pack_q(dq), pack_kv(dk), pack_kv(dv), *learned])

    run = over_copies if len(caches) > 1 else partial(made.attend, q, *caches[0])
    call = Call(run, output_error, problem.flop, made.note, len(caches), made.counts or {})
    if inputs.dout is None:
        return call
    # Autograd launches the backward on the forward's stream, which is the one that is captured.
    leaves = [x.detach().requires_grad_() for x in (q, *caches[0])]
    out, dout = made.attend(*leaves), inputs.queries.arrange(inputs.dout, made.q_layout)
    wanted = [*leaves, *inputs.learned.values(), *inputs.captured * problem.learned_table]
    backward = partial(torch.autograd.grad, out, wanted, dout, retain_graph=True)
    return replace(call, run=backward, error=gradient_error, repetitions=1)


def checked(prepare: Prepare) -> Callable[[str, Problem, str], Call]:
    """Makes a contender of a function that prepares a forward pass."""

    def contender(name: str, problem: Problem, device: str) -> Call:
        @cache
        def error_on(other: Problem) -> float:
            call = _call(prepare, name, replace(other, cold=False), device)
            return call.error(call.run())

        call, is_ours = _call(prepare, name, problem, device), CONTENDERS[name].is_ours
        if problem.dropout and not is_ours:  # which weights a peer drops is its own secret
            note = ", ".join(filter(None, [call.note, "checked with dropout off"]))
            return replace(call, note=note, error=lambda _: error_on(replace(problem, dropout=0.0)))
        if problem.softcap > TIGHT_CAP and is_ours:
            # A wide cap moves normal scores by less than a 16-bit rounding does.
            tight = replace(problem, softcap=TIGHT_CAP)
            return replace(call, error=lambda out: max(call.error(out), error_on(tight)))
        return call

    return contender
