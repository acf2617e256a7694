"""`make demo`, the first thing that a new user runs."""

import os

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


def test_without_a_usable_gpu_it_runs_on_the_cpu_and_says_why(
    repository, execute, tool, with_tools, tmp_path
):
    command = [tool("make"), "demo", f"BUILD={tmp_path / 'build'}"]
    path = with_tools(nvidia_smi="7.5, 580.1")
    # This build type compiles in half the time, and runs nearly as fast.
    variables = {"PATH": path, "MAKEFLAGS": "", "CMAKE_BUILD_TYPE": "MinSizeRel"}
    said = execute(*command, cwd=repository, **variables).stdout
    assert "Running on the CPU: no GPU here has compute capability 8.0" in said
    assert "FLOP/s" in said
