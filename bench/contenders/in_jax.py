"""cattn and jax.nn's attention under jax.jit, and the same call of cattn from PyTorch.

No CUDA graph of PyTorch's can capture XLA's work. So each run queues several calls and waits for
the last, which hides the host's time in both libraries.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

import cattn

from ..call import Call
from ..problem import Problem
from ..reference import judge
from . import ours
from .attention import posed
from .transforms import in_batch

CALLS = {"cuda": 20, "cpu": 1}


def _repeated(run: Callable[[], Any], device: str) -> Any:
    for _ in range(CALLS[device] - 1):
        run()
    return run()


def _prepare_in_jax(name: str, problem: Problem, device: str) -> Call:
    import jax

    inputs = posed(problem, device)
    tensors = [x.contiguous() for x in in_batch(inputs)]
    if inputs.dout is not None:
        tensors.append(inputs.queries.arrange(inputs.dout, "batch").contiguous())
    if device == "cuda":
        torch.cuda.synchronize()
    arrays = [jax.dlpack.from_dlpack(x) for x in tensors]
    attend: Callable[..., Any] = partial(cattn.attention, causal=problem.causal)
    implementation: Any = "cudnn" if device == "cuda" else "xla"
    if name != "cattn":
        attend = partial(
            jax.nn.dot_product_attention, is_causal=problem.causal, implementation=implementation
        )
    run = partial(jax.jit(attend), *arrays)
    if problem.backward:
        pullback = jax.vjp(jax.jit(attend), *arrays[:3])[1]
        run = partial(jax.jit(lambda pullback, dout: pullback(dout)), pullback, arrays[3])

    def error(results: Any) -> float:
        packed = [from_dlpack(x).flatten(0, 1) for x in jax.tree.leaves(results)]
        return judge(inputs)(packed if problem.backward else packed[0])

    note = "" if name == "cattn" else f"implementation={implementation}"
    return Call(lambda: jax.block_until_ready(_repeated(run, device)), error, problem.flop, note)


def prepare(name: str, problem: Problem, device: str) -> Call:
    if name == "from-torch":
        call = ours.prepare(name, problem, device)
        call = replace(call, run=partial(_repeated, call.run, device))
    else:
        call = _prepare_in_jax(name, problem, device)
    return replace(call, repetitions=CALLS[device])
