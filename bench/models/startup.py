"""What a new process pays before its first result."""

import compileall
import subprocess
import sys
from pathlib import Path

import cattn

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

# The source, how many processes run it, and the target in seconds.
_ANYWHERE = {"import": (IMPORT, 5, 0.1)}
STARTS = {"cpu": _ANYWHERE, "cuda": _ANYWHERE | {"first call": (FIRST_GPU_CALL, 3, 0.2)}}


def seconds_of(source: str) -> float:
    # pip compiles a package as it installs it. In a build folder, that would be timed too.
    compileall.compile_dir(Path(cattn.__file__).parent, quiet=2)
    run = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(run.stderr.strip().rpartition("\n")[2] or f"status {run.returncode}")
    return float(run.stdout)
