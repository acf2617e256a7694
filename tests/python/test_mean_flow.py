"""The MeanFlow example learns, and learns as it does with PyTorch's attention."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import cattn

example = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "examples/mean_flow.py"))

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # in PyTorch's forward mode

ALLOWED_GAP = 1e-3


def losses(attention, device):
    return torch.tensor(list(example.train(attention, device, steps=25, batch=8, length=20)))


def without_tangent(x):
    return torch.autograd.forward_ad.unpack_dual(x).primal


def test_the_loss_falls_and_follows_that_of_pytorchs_attention(device):
    ours, theirs = losses(cattn.attention, device), losses(example.pytorch_attention, device)
    assert ours[-5:].mean() < ours[0] - 1  # they are logarithms
    torch.testing.assert_close(ours, theirs, rtol=0, atol=ALLOWED_GAP)

    # The comparison must be shown to need the tangents of the scores.
    partial = losses(lambda q, k, v: cattn.attention(q, without_tangent(k), v), device)
    assert (partial - theirs).abs().max() > ALLOWED_GAP


def test_the_command_prints_the_first_and_the_last_loss(capsys):
    example.main(["--device", "cpu", "--steps", "3", "--length", "8"])
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["1:", "3:"]
