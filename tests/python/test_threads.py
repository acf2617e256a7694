"""CPU threads: their count, whose they are, forks and the GIL."""

import sys
import threading

import numpy as np
import pytest
import torch

import cattn
from harness.accuracy import expect_same_bits
from harness.cases import KINDS, Case
from harness.process import run_python


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_the_thread_count_changes_no_bit(kind, dtype):
    case = Case("cpu", dtype, **KINDS[kind], heads=8)
    inputs, own = case.inputs(), torch.get_num_threads()
    wanted = case.run(*inputs)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            expect_same_bits(case.run(*inputs), wanted)
    finally:
        torch.set_num_threads(own)


START_OPENMP = """
    import os, signal, torch
    torch.set_num_threads(2)
    x = torch.randn(1, 1024, 4, 64)
    (x + 1).sum()
"""


def test_torch_tensors_run_on_torchs_threads():
    if not torch.backends.openmp.is_available() or cattn.describe().processors < 2:
        pytest.skip("needs two cores, and a PyTorch with OpenMP")
    run_python(
        START_OPENMP,
        """
        import cattn
        array = x.numpy()
        before = len(os.listdir("/proc/self/task"))
        out = cattn.attention(x, x, x)
        assert len(os.listdir("/proc/self/task")) == before
        assert (cattn.attention(array, array, array) == out.numpy()).all()
        assert len(os.listdir("/proc/self/task")) > before
        """,
    )


def test_a_forked_child_does_not_hang():
    """Whether or not its parent has used cattn."""
    run_python(
        START_OPENMP,
        """
        for _ in range(2):
            if os.fork() == 0:
                signal.alarm(30)
                import cattn
                array = x.numpy()
                same = cattn.attention(x, x, x).numpy() == cattn.attention(array, array, array)
                os._exit(0 if same.all() else 1)
            assert os.wait()[1] == 0
            import cattn
            cattn.attention(x, x, x)
        """,
    )


def test_a_call_releases_the_gil():
    x = np.ones((1, 1024, 2, 64), np.float32)
    cattn.attention(x, x, x)
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now the other thread runs only if this one lets it
    try:
        other.start()
        go.set()
        ran_meanwhile = any(cattn.attention(x, x, x) is not None and ran for _ in range(500))
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert ran_meanwhile


def test_importing_cattn_imports_no_array_library():
    run_python("""
        import sys, cattn
        assert cattn.devices()[0].device == "cpu"
        assert not {"numpy", "torch"} & set(sys.modules)
        import numpy
        x = numpy.ones((1, 1, 1, 1), "float32")
        assert cattn.attention(x, x, x) == 1 and "torch" not in sys.modules
    """)
