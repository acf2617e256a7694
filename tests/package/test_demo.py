"""`make demo`, the first thing that a new user runs."""

import os
import re

import pytest


@pytest.fixture
def with_tools(tmp_path):
    """A PATH on which each named tool only prints the given text."""

    def with_tools(**outputs):
        for name, text in outputs.items():
            script = tmp_path / name.replace("_", "-")
            script.write_text(f"#!/bin/sh\necho '{text}'\n")
            script.chmod(0o755)
        return f"{tmp_path}:{os.environ['PATH']}"

    return with_tools


@pytest.mark.parametrize(
    ("gpu", "release", "reason"),
    [
        ("9.0, 580.1", "13.0", None),
        ("8.0, 580.1", "13.0", None),
        ("7.5, 580.1\n12.0, 580.1", "13.0", None),
        ("7.5, 580.1", "13.0", "compute capability 8.0"),
        ("9.0, 550.1", "13.0", "version 550"),
        ("9.0, 580.1", "12.8", "CUDA 13.0"),
    ],
)
def test_the_choice_of_device(repository, execute, with_tools, gpu, release, reason):
    path = with_tools(nvidia_smi=gpu, nvcc=f"release {release},")
    said = execute(repository / "tools/why_no_gpu.sh", PATH=path).stdout
    assert reason in said if reason else said == ""


@pytest.mark.parametrize(
    ("gpu", "choice", "cuda", "options"),
    [
        ("7.5", "CPU: no GPU here has compute capability 8.0", "OFF", "--causal --device cpu"),
        ("8.6", "GPU.", "ON", "--causal"),
    ],
)
def test_it_builds_for_the_device_that_it_announces(
    repository, execute, tool, with_tools, tmp_path, gpu, choice, cuda, options
):
    """`echo` stands in for CMake and for the program."""
    (tmp_path / "bin").mkdir()
    for stand_in in ("cmake", "bin/cattn"):
        (tmp_path / stand_in).symlink_to(tool("echo"))
    path = with_tools(nvidia_smi=f"{gpu}, 580.1", nvcc="release 13.0,")
    command = [tool("make"), "--silent", "demo", f"BUILD={tmp_path}", "CUDA=AUTO"]
    said = execute(*command, cwd=repository, PATH=path, MAKEFLAGS="").stdout
    assert re.findall(r"-DCATTN_CUDA=(\w+)", said)[-1] == cuda
    assert f"Running on the {choice}" in said
    assert said.endswith(f"\nbench {options}\n")


@pytest.mark.sweep
def test_from_nothing_to_a_figure_on_the_cpu(repository, execute, tool, with_tools, tmp_path):
    command = [tool("make"), "demo", f"BUILD={tmp_path / 'build'}"]
    path = with_tools(nvidia_smi="7.5, 580.1")
    said = execute(*command, cwd=repository, PATH=path, MAKEFLAGS="").stdout
    assert "Running on the CPU" in said and "FLOP/s" in said
