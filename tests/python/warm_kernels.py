"""Usage: warm_kernels.py PROCESSES

Runs each GPU kernel once. A build without cubins for this GPU leaves the driver to compile the PTX,
which it keeps in a cache on disk. So the processes here share work that each of the tests' workers
would otherwise do for itself.
"""

import contextlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

import cattn


def warm(name):
    from harness.kernels import Kernel, fits_the_gpu  # opens the driver, so after the fork

    os.environ["CATTN_CUDA_KERNEL"] = name
    kernel = Kernel.named(name)
    x = torch.zeros(1, 1, 1, 16, dtype=kernel.case.dtype).cuda()
    if kernel.takes_only_caches:
        with contextlib.suppress(NotImplementedError):  # Hopper's, or too large for this GPU
            cattn.cache_attention(x, x, x, None)
    elif fits_the_gpu(name):
        if kernel.is_backward:
            cattn.attention_backward(x, x, x, x, x, torch.zeros(1, 1, 1).cuda())
        else:
            cattn.attention(x, x, x)


if __name__ == "__main__":
    with ProcessPoolExecutor(int(sys.argv[1]), multiprocessing.get_context("fork")) as pool:
        print(f"{len(list(pool.map(warm, cattn.kernels('cuda'))))} kernels visited")
