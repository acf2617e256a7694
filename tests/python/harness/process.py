"""Python source in a new process."""

import subprocess
import sys
import textwrap


def run_python(*parts):
    # Without the collector, PyTorch is imported a quarter faster.
    source = "\n".join(["import gc; gc.disable()", *map(textwrap.dedent, parts)])
    run = subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr
