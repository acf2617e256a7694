"""Checks that run on several ranks. Starting those is slow, so a world runs all its checks at once.

A test file calls `run_worlds`, which runs that file as a program, which calls `fork_worlds`.
"""

import datetime
import gc
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from harness import SWEEP

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
FORKABLE = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}  # looking for a GPU then leaves CUDA untouched


class World(NamedTuple):
    ranks: int
    checks: dict  # functions without arguments, by name
    backend: str = "gloo"


def run_rank(world, rank, folder):
    with open(folder / f"{rank}.log", "w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    signal.alarm(300 * SWEEP)
    timeout = datetime.timedelta(seconds=200)
    dist.init_process_group(world.backend, f"file://{folder}/store", timeout, world.ranks, rank)
    for name, check in world.checks.items():
        torch.manual_seed(0)
        check()
        print(f"passed: {name}.", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def fork_worlds(worlds):
    """One after another. Nothing may have used a GPU in this process."""
    importlib.import_module("torch._dynamo")  # once for all
    gc.freeze()
    # Gloo's thread spins on a lock of the thread that it has just preempted, if it may preempt.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    forking = multiprocessing.get_context("fork")
    for folder in map(Path, sys.argv[1:]):
        world = worlds[folder.name]
        folder.mkdir()
        ranks = [
            forking.Process(target=run_rank, args=(world, rank, folder))
            for rank in range(world.ranks)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()


def run_worlds(program, worlds, folder):
    """What each rank of each world printed."""
    command = [sys.executable, program, *(folder / name for name in worlds)]
    subprocess.run(command, env=os.environ | LOOPBACK | FORKABLE, check=True)
    return {
        name: [(folder / name / f"{rank}.log").read_text() for rank in range(world.ranks)]
        for name, world in worlds.items()
    }


def expect_passed(logs, check):
    if not all(f"passed: {check}." in log for log in logs):
        tails = (f"rank {rank} of {len(logs)}:\n{log[-4000:]}" for rank, log in enumerate(logs))
        pytest.fail("\n".join([f"{check} did not pass", *tails]), pytrace=False)
