"""Merging for torch tensors: the operator `cattn::merge`, and its gradients."""

import torch
from torch import Tensor

from cattn._fields import Problem
from cattn.torch import direct
from cattn.torch.kernels import refuse_stray_meta
from cattn.torch.operator import library, register
from cattn.torch.tensors import NUMBERS, Context, is_plain, refuse_sharded, refuse_transforms


def merge(outs: list[Tensor], lses: list[Tensor], results: Problem) -> tuple[Tensor, Tensor]:
    into = [results[name] for name in ("out", "lse") if name in results]
    lists = (("outs", outs), ("lses", lses), ("into", into))
    named = {f"{name}[{i}]": x for name, xs in lists for i, x in enumerate(xs)}
    refuse_sharded(named)
    refuse_transforms(named)
    learned = [name for name, x in named.items() if x.requires_grad and torch.is_grad_enabled()]
    if into and learned:
        raise NotImplementedError(f"{learned[0]} requires a gradient; with into there is none")
    if is_plain(named.values()) and not learned:
        merged = direct.merge(outs, lses, results)
        for target in into:  # so that autograd notices if it had saved the old contents
            torch.autograd.graph.increment_version(target)
        return (into[0], into[1]) if into else merged
    dtype = into[0].dtype if into else results["out_dtype"]
    if dtype not in NUMBERS:
        raise TypeError(f"out_dtype is {dtype!r}; it must be float32, bfloat16 or float16")
    out, lse = operator(outs, lses, dtype)
    if not into:
        return out, lse
    for i, result in enumerate((out, lse)):
        if (into[i].dtype, into[i].device) != (result.dtype, result.device):
            raise ValueError(f"into[{i}] must be {result.dtype} on {result.device}")
    return into[0].copy_(out), into[1].copy_(lse)


def _merge(outs: list[Tensor], lses: list[Tensor], out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return direct.merge(list(outs), list(lses), {"out_dtype": out_dtype, "return_lse": True})


def _shapes(
    outs: list[Tensor], lses: list[Tensor], out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    refuse_stray_meta(outs[0], *outs, *lses)
    return outs[0].new_empty(outs[0].shape, dtype=out_dtype), lses[0].new_empty(lses[0].shape)


def _save(
    ctx: Context[None], inputs: tuple[list[Tensor], list[Tensor], torch.dtype], output: object
) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1])


def _differentiate(
    ctx: Context[None], dout: Tensor, dlse: Tensor
) -> tuple[list[Tensor], list[Tensor], None]:
    """The weights are a softmax over the parts. All is in fp32, and from the unrounded result."""
    saved = ctx.saved_tensors
    outs, lses = saved[: len(saved) // 2], torch.stack(saved[len(saved) // 2 :])
    is_empty = lses == -torch.inf  # [parts, ..., heads, queries], as are the weights
    weights = lses.masked_fill(is_empty.all(0), 0).softmax(0).masked_fill(is_empty, 0)
    dout = dout.float()
    dweights = torch.stack([(dout * x).sum(-1).mT for x in outs]).masked_fill(is_empty, 0)
    dlses = weights * (dweights - (weights * dweights).sum(0) + dlse)
    douts = [(w.mT[..., None] * dout).to(x.dtype) for w, x in zip(weights, outs, strict=True)]
    return douts, list(dlses.unbind()), None


operator = register(
    "merge(Tensor[] outs, Tensor[] lses, ScalarType out_dtype) -> (Tensor out, Tensor lse)",
    _merge,
    _shapes,
)
torch.library.register_autograd(operator, _differentiate, setup_context=_save, lib=library)
