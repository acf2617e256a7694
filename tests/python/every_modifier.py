"""One small call with every modifier, for the tests of the interface."""

from unittest import mock

import torch

import cattn
from cattn import _native
from harness.training import leaves

BATCH, HEADS, QUERIES, KEYS = 2, 4, 70, 130


def make(device="cpu", dtype=torch.bfloat16):
    """q, k and v, and every modifier."""
    torch.manual_seed(0)
    shapes = [(BATCH, QUERIES, HEADS, 16), *[(BATCH, KEYS, 2, 16)] * 2]
    inputs = [torch.randn(shape).to(device, dtype) for shape in shapes]
    mask = torch.rand(BATCH, 1, QUERIES, KEYS) < 0.7
    mask[:, :, :64, 64:128] = False
    blocks = torch.tensor([[1, 1, 0], [1, 0, 1], [0, 1, 1]], dtype=torch.bool)
    return inputs, {
        "mask": mask.to(device),
        "bias": torch.randn(HEADS, QUERIES, KEYS).to(device, dtype),
        "block_mask": cattn.BlockMask(blocks.to(device), (32, 64)),
        "softcap": 5.0,
        "alibi": torch.rand(HEADS).to(device) / 16,
        "sinks": torch.randn(HEADS).to(device),
        "dropout": 0.25,
        "seed": 7,
        "deterministic": True,
    }


def summarized(options):
    return options | {name: cattn.summarize(options[name]) for name in ("mask", "bias")}


def explicitly(inputs, options):
    """out, dq, dk, dv, dbias and dsinks, where dout is out."""
    out, lse = cattn.attention(*inputs, return_lse=True, **options)
    bias, sinks = getattr(options["bias"], "tensor", options["bias"]), options["sinks"]
    more = {"dbias": bias + 1, "dsinks": sinks + 1}
    return [
        out,
        *cattn.attention_backward(out, *inputs, out, lse, **options, **more),
        *more.values(),
    ]


def with_remainders(inputs, options):
    """`explicitly`, with the remainders passed from one call of the extension to the other."""
    forward, backward, kept = _native.forward, _native.backward, {}

    def keep(library, problem):
        out, lse, *remainders = forward(library, problem | {"return_remainders": True})
        kept.update(zip(("out_remainder", "lse_remainder"), remainders, strict=True))
        return out, lse

    def use(library, problem):
        return backward(library, problem | kept)

    with mock.patch.multiple(_native, forward=keep, forward_if_plain=keep, backward=use):
        return explicitly(inputs, options)


def by_autograd(inputs, options, run=cattn.attention):
    """The same as `with_remainders`."""
    *inputs, bias, sinks = learned = leaves([*inputs, options["bias"], options["sinks"]])
    out = run(*inputs, **options | {"bias": bias, "sinks": sinks})
    return [out.detach(), *torch.autograd.grad(out, learned, out.detach())]
