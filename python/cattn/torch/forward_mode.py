"""What the forward operators do with dual tensors, as under torch.func.jvp.

An autograd function would have to run the forward pass before it saw a tangent. An operator's
autograd kernel sees both at once, so one pass gives the output and its tangent.
"""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cattn._fields import LEARNED, STATISTICS, Problem
from cattn.torch import private
from cattn.torch.operator import Operator
from cattn.torch.tensors import Named


def push_forward(
    jvp: Operator, operator: Operator, problem: Problem, tangents: Named
) -> tuple[Tensor, ...]:
    """The results of `operator`, for a problem that holds the primals."""
    asked = {name: x for name, x in problem.items() if name not in STATISTICS}
    for name, x in tangents.items():
        if name not in LEARNED:
            raise NotImplementedError(
                f"{name} has a tangent, and cattn has no rule for it; detach it, or use a bias"
            )
        if not private.is_lazy_zero(x):
            asked[f"t{name}"] = x.to(problem[name].dtype)
    if "out_remainder" in operator.results and "return_remainders" not in operator.fields:
        asked["return_remainders"] = True
    results = jvp(asked)
    for name in ("out", "lse"):
        results[name] = forward_ad.make_dual(results[name], results[f"t{name}"])  # type: ignore[no-untyped-call]
    if "row_max" in operator.results:  # the JVP kernel gives no statistics
        detached = {name: x.detach() for name, x in problem.items() if isinstance(x, Tensor)}
        with torch.no_grad():
            results = operator(problem | detached) | results
    return tuple(results[name] for name in operator.results)
