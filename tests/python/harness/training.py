"""A small model around cattn, and gradients taken by autograd."""

import functools

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

import cattn


def keeping(operators):
    """A `context_fn` for selective checkpointing."""
    if torch.__version__ < "2.5":
        pytest.skip("this PyTorch has no selective checkpointing")
    return functools.partial(checkpoint.create_selective_checkpoint_contexts, operators)


def leaves(tensors):
    return [x.detach().requires_grad_() for x in tensors]


def through_autograd(case, inputs, run=None):
    """dq, dk and dv for the case's upstream gradients. `run` stands in for `case.run`."""
    inputs = leaves(inputs)
    out, lse = (run or case.run)(*inputs)
    dout, dlse = case.upstream()
    if dlse is None:
        return torch.autograd.grad(out, inputs, dout.to(out.dtype))
    return torch.autograd.grad((out, lse), inputs, (dout.to(out.dtype), dlse))


class Block(nn.Module):
    """Causal attention of four heads on two KV heads, between projections."""

    WIDTH = 64

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.qkv = nn.Linear(self.WIDTH, 8 * 16, bias=False)
        self.projection = nn.Linear(4 * 16, self.WIDTH, bias=False)

    def forward(self, x, offsets=None):
        q, k, v = self.qkv(x).unflatten(-1, (8, 16)).split([4, 2, 2], dim=-2)
        if offsets is None:
            out = cattn.attention(q, k, v, causal=True, deterministic=True)
        else:
            out = cattn.packed_attention(q, k, v, offsets, causal=True, deterministic=True)
        return x + self.projection(out.flatten(-2))


def step(model, run, *inputs):
    """The output, and the gradient of a loss for each of the model's parameters."""
    out = run(*inputs)
    return [
        out.detach(),
        *torch.autograd.grad(out.float().square().sum(), list(model.parameters())),
    ]


def expect_close(results, wanted):
    """For two orders of the same arithmetic: a few roundings of the largest element apart."""
    for got, other in zip(results, wanted, strict=True):
        assert (got.shape, got.dtype) == (other.shape, other.dtype) and other.any()
        roundings = 64 if got.dtype == torch.float32 else 4
        assert (got - other).abs().max() <= roundings * torch.finfo(
            got.dtype
        ).eps * other.abs().max()


def frugal_inductor():
    """It starts no pool of processes, and spares its C++ the slow headers for vectors."""
    return torch._inductor.config.patch({"compile_threads": 1, "cpp.vec_isa_ok": False})
