"""The example's GPT learns, and learns as it does with PyTorch's attention."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

example = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "examples/train_gpt.py"))

# How far apart the two runs' losses may be at any step: fp32 on the CPU, bf16 on the GPU.
ALLOWED_GAP = {"cpu": 1e-4, "cuda": 0.01}


def losses(attention, device):
    return torch.tensor(list(example.train(attention, device, steps=30, batch=2, length=150)))


def test_the_loss_falls_and_follows_that_of_pytorchs_attention(device):
    ours = losses(example.cattn_attention, device)
    theirs = losses(example.pytorch_attention, device)
    assert ours[0] > 5.3  # ln 256 is 5.55
    assert ours[-5:].mean() < 3.2
    torch.testing.assert_close(ours, theirs, rtol=0, atol=ALLOWED_GAP[device])

    # A small model learns much without attention, so the comparison must be shown to need it.
    without_dq = losses(lambda q, k, v: example.cattn_attention(q.detach(), k, v), device)
    assert (without_dq - theirs).abs().max() > ALLOWED_GAP[device]


@pytest.mark.parametrize("attention", example.ATTENTIONS)
def test_the_command_prints_the_first_and_the_last_loss(capsys, attention):
    example.main(["--attention", attention, "--device", "cpu", "--steps", "3", "--length", "16"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[1] for line in lines] == ["1:", "3:"]
    assert float(lines[1][-1]) < float(lines[0][-1])
