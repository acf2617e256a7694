"""Prints the relative L2 error of attention on FP8 inputs, for each way to quantise them."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import cattn

from .machine import open_device
from .report import machine_list, markdown_table

KEYS = 16384
QUERIES = 2048

Problem = tuple[str, Sequence[Tensor], bool]
"""A name, q, k and v, and whether it is causal."""


def _per_tensor(*inputs: Tensor) -> Iterator[cattn.Quantized]:
    for x in inputs:
        scale = x.abs().max().float() / 448
        yield cattn.Quantized((x / scale).to(torch.float8_e4m3fn), scale, dtype=x.dtype)


WAYS: dict[str, Callable[..., Any]] = {
    "bf16": lambda *inputs: inputs,
    "one scale": _per_tensor,
    "blocks of 128": partial(cattn.quantize, block=128),
    "each token": cattn.quantize,
    "each head, rotated": partial(cattn.quantize, block=None, rotate=True),
    "blocks of 128, rotated": partial(cattn.quantize, block=128, rotate=True),
    "each token, rotated": partial(cattn.quantize, rotate=True),
}


def _random(keys: int) -> Iterator[Problem]:
    """In outliers, one entry in a thousand is ten times as large."""
    for name, share, dim in [("normal", 0, 128), *(("outliers", 1e-3, d) for d in (64, 128, 256))]:
        generator = torch.Generator().manual_seed(dim)
        inputs = []
        for tokens in (min(QUERIES, keys), keys, keys):
            x = torch.randn(1, tokens, 2, dim, generator=generator)
            inputs.append(torch.where(torch.rand(x.shape, generator=generator) < share, 10 * x, x))
        yield f"{name}, d {dim}", inputs, False


def _exact(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """PyTorch's attention in fp64."""
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    return out.transpose(1, 2)


def _row(problem: Problem, device: str) -> list[str]:
    name, given, causal = problem
    q, k, v = (x.to(device, torch.bfloat16) for x in given)
    exact = _exact(q, k, v, causal)
    outs = (cattn.attention(*way(q, k, v), causal=causal) for way in WAYS.values())
    return [name, *(f"{(out - exact).norm() / exact.norm():.2%}" for out in outs)]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.fp8_error", description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), help="default: the GPU if PyTorch finds one")
    add("--keys", type=int, default=KEYS, help="of the random inputs; default: %(default)s")
    add("--activations", type=Path, metavar="FILE", help="{layer: [q, k, v]} of a causal model")
    options = parser.parse_args(arguments)
    if options.keys < 1:
        parser.error(f"--keys {options.keys}: it must be positive")
    try:
        device, machine = open_device(options.device)
        layers = torch.load(options.activations, weights_only=True) if options.activations else {}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    problems = [*_random(options.keys), *((f"layer {i}", x, True) for i, x in layers.items())]
    table = markdown_table(["inputs", *WAYS], [_row(problem, device) for problem in problems])
    print(f"{machine_list(machine)}\n\n{table}")


if __name__ == "__main__":
    main()
