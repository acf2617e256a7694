"""What the forward operators do with dual tensors, as under torch.func.jvp.

An autograd function would have to run the forward pass before it saw a tangent. An operator's
autograd kernel sees both at once, so one pass gives the output and its tangent.
"""

from typing import NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import assume_constant_result

from cattn._errors import label
from cattn._fields import LEARNED, STATISTICS, Problem
from cattn.torch import private
from cattn.torch.operator import OPERATORS, Operator, Results
from cattn.torch.tensors import Named, split_duals, tensors_of

USE_MATH = (
    "Use PyTorch's attention under sdpa_kernel(SDPBackend.MATH), which route_sdpa leaves alone; in "
    'transformers, with attn_implementation="sdpa"'
)


def refuse_second_tangent(_operator: Operator, _problem: Problem, tangents: Named) -> NoReturn:
    raise NotImplementedError(
        f"{next(iter(tangents))} has a tangent, and cattn has no second derivative: neither a "
        "gradient nor a tangent can be differentiated. " + USE_MATH
    )


def push_forward(operator: Operator, problem: Problem, tangents: Named) -> Results:
    """The results of `operator`, for a problem that holds the primals."""
    asked = {name: x for name, x in problem.items() if name not in STATISTICS}
    for name, x in tangents.items():
        if name not in LEARNED:
            raise NotImplementedError(
                f"{label(name, problem)} has a tangent, and cattn has no rule for it; detach it, "
                "or use a bias"
            )
        asked[f"t{name}"] = x.to(problem[name].dtype)
    if "out_remainder" in operator.results and "return_remainders" not in operator.fields:
        asked["return_remainders"] = True
    results = OPERATORS["attention_jvp"](asked)
    for name in ("out", "lse"):
        results[name] = forward_ad.make_dual(results[name], results[f"t{name}"], level=0)  # type: ignore[no-untyped-call]
    if any(problem.get(name, False) is not False for name in STATISTICS):  # a JVP gives none
        detached = {name: x.detach() for name, x in problem.items() if isinstance(x, Tensor)}
        with torch.no_grad():
            results = operator(problem | detached) | results
    return {x: results[x] if x in results else problem["q"].new_empty(0) for x in operator.results}


@assume_constant_result  # type: ignore[untyped-decorator]
def _is_under_jvp() -> bool:
    return private.count_forward_modes() > 0


def call_while_compiling(operator: Operator, problem: Problem) -> Results:
    """In forward mode. Once a graph runs, its kernels can still tell torch.func.jvp, but not a
    level of forward_ad. So there the duals are split as the graph is made."""
    primals, tangents = ({}, {}) if _is_under_jvp() else split_duals(tensors_of(problem))
    if not tangents:
        return operator(problem)
    push = refuse_second_tangent if "tout" in operator.results else push_forward
    return push(operator, problem | primals, tangents)
