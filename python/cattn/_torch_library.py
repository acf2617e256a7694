"""PyTorch's allocator, streams and threads, each by the cheapest way that its version offers."""

import ctypes

import torch

from cattn._library import HOST, Allocator, Library


def _allocator(device: int) -> Allocator:
    # The allocators that Inductor's generated code calls skip argument parsing and the dispatcher,
    # which more than halves their cost. The one for CUDA allocates on the current device.
    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    name = "_empty_strided_cpu" if device == HOST else "_empty_strided_cuda"
    direct: Allocator | None = getattr(guards, name, None)
    if direct and (device == HOST or torch.cuda.device_count() == 1):
        return direct
    target = torch.device("cpu") if device == HOST else torch.device("cuda", device)

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> object:
        if direct and torch._C._cuda_getDevice() == device:
            return direct(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=target)

    return allocate


class _Allocators(dict[int, Allocator]):
    def __missing__(self, device: int) -> Allocator:
        return self.setdefault(device, _allocator(device))


def _is_forked() -> bool:
    """Whether this process is a fork. The extension sees only the forks after its import."""
    forked_without_exec = 0x40
    try:
        with open("/proc/self/stat", "rb") as stat:
            flags = int(stat.read().rpartition(b")")[2].split()[6])
    except OSError:
        return False
    return bool(flags & forked_without_exec)


def _find_openmp() -> int:
    """Searching from PyTorch's own extension finds the runtime that PyTorch uses."""
    if not torch._C.has_openmp or _is_forked():
        return 0
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
    return ctypes.cast(parallel, ctypes.c_void_p).value or 0


LIBRARY = Library(
    allocators=_Allocators(),
    dtypes=(torch.float32, torch.bfloat16, torch.float16),
    to_dlpack=torch._C._to_dlpack,
    current_stream=getattr(torch._C, "_cuda_getCurrentRawStream", None),
    count_threads=torch.get_num_threads,
    openmp=_find_openmp(),
    exchange=getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
)
