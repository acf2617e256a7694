"""The check that includes run one way can fail."""

import sys

import pytest

HEADERS = {
    "include/cattn.h": "",
    "src/api/check.h": "",
    "src/base/error.h": '#include "cattn.h"',
    "src/base/freestanding.h": "#include <stdint.h>",
    "src/base/visible.h": '#include "base/freestanding.h"',
    "src/cuda/ptx/copy.cuh": "",
}


@pytest.mark.parametrize(
    ("file", "include", "status"),
    [
        ("cli/a.c", "<cattn.h>", 0),
        ("cli/a.c", '"base/error.h"', 1),
        ("cli/a.c", '"../src/base/error.h"', 1),
        ("src/cpu/a.c", '"base/error.h"', 0),
        ("src/cpu/a.c", '"api/check.h"', 1),
        ("src/cuda/host/a.c", '"cuda/ptx/copy.cuh"', 1),
        ("src/cuda/kernels/sm90/a.cu", '"base/visible.h"', 0),
        ("src/cuda/kernels/sm90/a.cu", '"base/error.h"', 1),
        ("src/unknown/a.c", '"base/error.h"', 1),
    ],
)
def test_the_include_rule(repository, execute, tmp_path, file, include, status):
    for name, text in (HEADERS | {file: f"#include {include}"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    checker = repository / "tools/check_includes.py"
    result = execute(sys.executable, checker, cwd=tmp_path, status=status)
    assert (file in result.stderr) == bool(status)
