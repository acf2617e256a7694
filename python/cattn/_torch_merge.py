"""Merging for torch tensors: the operator `cattn::merge`, and its gradients."""

from typing import Any

import torch
from torch import Tensor

from cattn import _native
from cattn._torch_direct import expect_tensor, is_plain, is_sharded, refuse_transforms
from cattn._torch_library import LIBRARY
from cattn._torch_schemas import define, library, refuse_stray_meta

define("merge(Tensor[] outs, Tensor[] lses, ScalarType out_dtype) -> (Tensor out, Tensor lse)")
merge_operator = torch.ops.cattn.merge.default

_DTYPES = LIBRARY.dtypes


def _merge(
    outs: list[Tensor], lses: list[Tensor], out_dtype: torch.dtype, into: Any = None
) -> tuple[Tensor, Tensor]:
    return _native.merge(LIBRARY, tuple(outs), tuple(lses), _DTYPES.index(out_dtype), into)


def _merge_into(outs: list[Tensor], lses: list[Tensor], into: tuple[Tensor, Tensor]) -> Any:
    if is_plain(*outs, *lses, *into):
        _merge(outs, lses, torch.float32, into)
        for target in into:  # so that autograd notices if it had saved the old contents
            torch.autograd.graph.increment_version(target)
        return into
    for i, result in enumerate(merge_operator(outs, lses, into[0].dtype)):
        if (into[i].shape, into[i].dtype, into[i].device) != (
            result.shape,
            result.dtype,
            result.device,
        ):
            raise ValueError(
                f"into[{i}] must be {result.dtype} on {result.device}, with shape {result.shape}"
            )
        into[i].copy_(result)
    return into


def merge(outs: list[Any], lses: list[Any], out_dtype: Any, into: Any) -> Any:
    lists = (("outs", outs), ("lses", lses), ("into", into or ()))
    named = {f"{name}[{i}]": x for name, xs in lists for i, x in enumerate(xs)}
    for name, x in named.items():
        if is_sharded(expect_tensor(name, x, "outs[0]")):
            raise NotImplementedError(f"{name} is a DTensor; pass its local shard")
    refuse_transforms(named, named.values())
    if out_dtype not in _DTYPES:
        raise TypeError(
            f"out_dtype, by default that of outs[0], is {out_dtype!r}; it must be float32, "
            "bfloat16 or float16"
        )
    learned = [name for name, x in named.items() if x.requires_grad and torch.is_grad_enabled()]
    if into is not None:
        if learned:
            raise NotImplementedError(f"{learned[0]} requires a gradient; with into there is none")
        return _merge_into(outs, lses, into)
    if is_plain(*outs, *lses) and not learned:
        return _merge(outs, lses, out_dtype)
    return merge_operator(outs, lses, out_dtype)


def _shapes(outs: list[Tensor], lses: list[Tensor], out_dtype: torch.dtype) -> Any:
    refuse_stray_meta(outs[0], *outs, *lses)
    return outs[0].new_empty(outs[0].shape, dtype=out_dtype), lses[0].new_empty(lses[0].shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1])


def _differentiate(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Any, ...]:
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


for _key in ("CPU", "CUDA"):
    library.impl("merge", _merge, _key)  # type: ignore[no-untyped-call]
torch.library.register_fake(merge_operator, _shapes, lib=library)
torch.library.register_autograd(merge_operator, _differentiate, setup_context=_save, lib=library)
