"""The device that a run uses, and a record of the hardware and software around it."""

import datetime
import os
import platform
import shutil
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

import cattn


def _gpu_software() -> dict[str, str]:
    software = {
        "CUDA": str(torch.version.cuda),
        "cuDNN": str(torch.backends.cudnn.version()),  # type: ignore[no-untyped-call]
    }
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, check=False)
        software["driver"] = answer.stdout.partition("\n")[0]
    software["L2 bytes"] = str(torch.cuda.get_device_properties(0).L2_cache_size)
    return software | _versions("flash-attn-4", "vllm")


def _versions(*packages: str) -> dict[str, str]:
    """Of those that are installed."""
    return {name: x.version for name in packages for x in metadata.distributions(name=name)}


def _physical_cores(threads: int) -> int:
    """Those that the threads can spread over, as far as the operating system tells."""
    try:
        folders = (f"/sys/devices/system/cpu/cpu{cpu}/topology" for cpu in os.sched_getaffinity(0))
        return min(threads, len({Path(x, "thread_siblings_list").read_text() for x in folders}))
    except (AttributeError, OSError):
        return threads


def _use_own_stream() -> None:
    # A graph cannot capture the default stream. With everything on one other stream, the call that
    # is checked is also the warm-up that libraries need before a capture.
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]


@cache
def open_device(asked: str | None) -> tuple[str, dict[str, str]]:
    """Makes the device ready. Returns its kind ("cuda" or "cpu") and the machine's record."""
    device = asked or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("PyTorch finds no GPU")
    try:
        ours = cattn.describe(device)
    except RuntimeError as error:
        raise ValueError(f"cattn cannot use {device}: {error}") from error
    if device == "cuda":
        _use_own_stream()
        particulars = {"multiprocessors": str(ours.processors), **_gpu_software()}
    else:
        # Every contender, and the peak loop, takes its thread count from PyTorch.
        torch.set_num_threads(ours.processors)
        cores = _physical_cores(ours.processors)
        particulars = {
            "threads": str(ours.processors),
            "cores": str(cores),
            **_versions("openvino"),
        }
    return device, {
        "device": ours.name,
        "architecture": ours.architecture,
        "memory": f"{ours.memory_bytes / 2**30:.0f} GiB",
        **particulars,
        "cattn": cattn.__version__,
        "PyTorch": str(torch.__version__),
        **_versions("transformers"),
        "Python": platform.python_version(),
        "date": datetime.date.today().isoformat(),
    }
