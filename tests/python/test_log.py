"""CATTN_LOG=1 prints each distinct problem once, whichever way it reaches the library."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import cattn
from cattn import _log


@pytest.fixture
def lines(monkeypatch, capfd):
    """Gives the lines that are new since the last time."""
    for name in ("forward", "forward_if_plain", "backward"):
        monkeypatch.setattr(cattn._native, name, getattr(cattn._native, name))
    monkeypatch.setattr(_log, "_printed", set())
    _log.start()
    return lambda: [x for x in capfd.readouterr().err.splitlines() if x.startswith("cattn:")]


@pytest.mark.parametrize(("value", "count"), [("1", 1), ("0", 0), ("", 0)])
def test_the_variable_decides(value, count):
    program = "import cattn, numpy; x = numpy.ones((1, 4, 2, 8), 'f'); "
    program += "cattn.attention(x, x, x, causal=True); " * 2
    environment = os.environ | {"CATTN_LOG": value}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    x = np.ones((1, 4, 2, 8), "f")
    line = f"cattn: forward on cpu by {cattn.plan(x, x, x, causal=True).kernel}: "
    line += "q=float32[1,4,2,8] k=float32[1,4,2,8] v=float32[1,4,2,8] causal=True\n"
    assert (done.returncode, done.stdout, done.stderr.decode()) == (0, b"", line * count)


def test_both_passes_are_printed_once_under_any_seed(device, lines):
    x = torch.ones(2, 9, 2, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    for _ in range(2):
        cattn.attention(x, x, x, dropout=0.5).sum().backward()
    for line, name in zip(lines(), ("forward", "backward"), strict=True):
        kernel = cattn.plan(x, x, x, dropout=0.5, backward=name == "backward").kernel
        assert line.startswith(f"cattn: {name} on {x.device} by {kernel}: q=bfloat16[2,9,2,64]")
        assert line.endswith("dropout=0.5")


def test_a_step_is_printed_and_appends_once(device, lines):
    x = torch.ones(2, 1, 2, 64, dtype=torch.bfloat16, device=device)
    caches = x.new_zeros(2, 2, 8, 2, 64)
    for length in (1, 2):
        cattn.cache_attention(x, *caches, length, k=x, v=x)
    (line,) = lines()
    assert "k_cache=bfloat16[2,8,2,64]" in line and caches.sum().item() == 4 * x.numel()


def test_one_problem_has_one_line_by_every_way(lines, fresh_compiler):
    x = torch.ones(2, 9, 3, 8)
    torch.compile(cattn.attention, fullgraph=True, backend="aot_eager")(x, x, x)
    assert len(lines()) == 1
    cattn.attention(x, x, x), cattn.attention(*[x.numpy()] * 3)
    cattn.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3)
    assert not lines()
    cattn.attention(x[:1], x[:1], x[:1])
    assert len(lines()) == 1


def test_a_refused_call_prints_nothing(lines):
    x = torch.ones(2, 9, 3, 8)
    with pytest.raises(ValueError, match="dropout is"):
        cattn.attention(x, x, x, dropout=2.0)
    assert not lines()
