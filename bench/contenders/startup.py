"""What a new process pays before its first result."""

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


def _seconds_of(source: str) -> float:
    run = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(run.stderr.strip().rpartition("\n")[2] or f"status {run.returncode}")
    return float(run.stdout)


def prepare(name: str, problem: Problem, device: str) -> Call:
    """A process checks its own result, and fails if that is wrong."""
    source = IMPORT if problem.work == "import" else FIRST_GPU_CALL
    return Call(partial(_seconds_of, source), lambda _: 0)
