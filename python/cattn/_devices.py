"""The machine's devices, and the kernels that this build has for them."""

from dataclasses import dataclass

from cattn import _native
from cattn.arrays import HOST


@dataclass(frozen=True)
class Device:
    """A CPU or a GPU."""

    device: str  # "cpu" or "cuda:0"
    name: str  # "NVIDIA H100 80GB HBM3"
    architecture: str  # "sm_90", or the CPU's instruction level in use, such as "avx2"
    memory_bytes: int
    processors: int  # a GPU's multiprocessors, or the threads that a CPU call may use


def _ordinal(device: object) -> int:
    kind, colon, index = str(device).partition(":")
    is_index = index.isdecimal() if kind == "cuda" else index == "0"
    if kind not in ("cpu", "cuda") or (colon and not is_index):
        raise ValueError(f"device is {device!r}; it must be 'cpu', 'cuda' or like 'cuda:1'")
    return HOST if kind == "cpu" else int(index or 0)


def describe(device: object = "cpu") -> Device:
    """Describes "cpu", "cuda" (the first GPU), "cuda:1" or a torch.device, or says why not."""
    ordinal = _ordinal(device)
    name = "cpu" if ordinal == HOST else f"cuda:{ordinal}"
    return Device(name, *_native.describe_device(ordinal))


def devices() -> list[Device]:
    """The CPU, then each GPU. If a GPU is missing, `describe("cuda")` raises with the reason."""
    try:
        gpus = _native.count_gpus()
    except RuntimeError:
        gpus = 0
    return [describe("cpu"), *(describe(f"cuda:{ordinal}") for ordinal in range(gpus))]


def kernels(device: object = "cpu") -> list[str]:
    """The names of this build's kernels for that kind of device, which need not be present."""
    return _native.kernel_names(_ordinal(device))


def set_spare_multiprocessors(count: int) -> None:
    """Makes this process's later GPU calls, except decoding, leave that many SMs free."""
    if isinstance(count, bool):
        raise TypeError(f"count is {count}; it must be an integer")
    if count < 0:
        raise ValueError(f"count is {count}; it must not be negative")
    _native.set_spare_multiprocessors(count)


def get_spare_multiprocessors() -> int:
    """How many SMs a GPU call leaves free: 0 at first."""
    return _native.get_spare_multiprocessors()
