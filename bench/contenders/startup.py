"""What a new process pays before its first result."""

import os
import subprocess
import sys
from functools import partial

from ..call import Call
from ..problem import Problem

IMPORT = """
import time
began = time.perf_counter()
import cattn
print(time.perf_counter() - began)
"""

FIRST_GPU_CALL = """
import time, torch, cattn
q, k, v = torch.randn(3, 1, 1024, 8, 64, device="cuda", dtype=torch.bfloat16)
torch.cuda.synchronize()
began = time.perf_counter()
out = cattn.attention(q, k, v, causal=True)
torch.cuda.synchronize()
print(time.perf_counter() - began)
q, k, v, out = (x.cpu().float().transpose(1, 2) for x in (q, k, v, out))
wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
assert (out - wanted).norm() < 0.01 * wanted.norm(), "the result is wrong"
"""


FIRST_FUNCTION = """
import time, torch, cattn
q, k, v = torch.randn(3, 1, 1024, 8, 64, device="cuda", dtype=torch.bfloat16)
table, i = torch.randn(8, 257, device="cuda"), torch.arange(1024, device="cuda")
wanted = cattn.attention(q, k, v, bias=table[:, (i[:, None] - i).clamp(-128, 128) + 128]).float()
torch.cuda.synchronize()
began = time.perf_counter()
out = cattn.attention(
    q, k, v, score_mod=lambda s, b, h, q, k: s + table[h, (q - k).clamp(-128, 128) + 128]
)
torch.cuda.synchronize()
print(time.perf_counter() - began)
assert (out - wanted).norm() < 0.01 * wanted.norm(), "the result is wrong"
"""


def _seconds_of(source: str, **variables: str) -> float:
    command = [sys.executable, "-c", source]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    if run.returncode:
        raise RuntimeError(run.stderr.strip().rpartition("\n")[2] or f"status {run.returncode}")
    return float(run.stdout)


def prepare(name: str, problem: Problem, device: str) -> Call:
    """A process checks its own result, and fails if that is wrong."""
    source = IMPORT if problem.work == "import" else FIRST_GPU_CALL
    return Call(partial(_seconds_of, source), lambda _: 0)


def prepare_function(name: str, problem: Problem, device: str) -> Call:
    """The race's first run, which is not timed, leaves the kernel in the driver's cache."""
    is_new = problem.work == "new function"
    run = partial(_seconds_of, FIRST_FUNCTION, CUDA_CACHE_DISABLE=str(int(is_new)))
    return Call(run, lambda _: 0)
