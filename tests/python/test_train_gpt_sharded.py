"""The example, started by torchrun, learns as one process does."""

import re
import runpy
import sys

import pytest

from harness.ranks import LOOPBACK

SIZES = {"steps": 10, "batch": 2, "length": 51}
ALLOWED_GAP = {"cpu": 2e-4, "cuda": 0.01}  # fp32 printed to four places, and bf16
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
ON_LOOPBACK = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"


@pytest.mark.patience(120)
def test_two_ranks_reach_the_losses_of_one_process(device, repository, execute):
    program = repository / "examples/train_gpt_sharded.py"
    options = [f"--{name}={value}" for name, value in (SIZES | {"device": device}).items()]
    command = [sys.executable, *TORCHRUN.split(), *ON_LOOPBACK.split(), program, *options]
    losses = map(float, re.findall(r"loss (\S+)", execute(*command, **LOOPBACK).stdout))

    alone = runpy.run_path(repository / "examples/train_gpt.py")
    first, *_, last = alone["train"](alone["cattn_attention"], device, **SIZES)
    assert list(losses) == pytest.approx([first, last], abs=ALLOWED_GAP[device])
