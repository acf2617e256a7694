"""What the real library makes of each generation of GPU, as a pretended driver presents it."""

import re

import pytest


@pytest.fixture
def on_gpu(build, program, need):
    folder = build / "tests/cli"
    need((folder / "libcuda.so.1").exists(), "cuda.h at build time")
    need("CUDA kernels: none" not in program("info").stdout, "a build with CUDA")
    return lambda architecture, line, **options: program(
        line, CATTN_TEST_GPU=architecture, LD_LIBRARY_PATH=folder, **options
    )


@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 100, 120])
def test_every_gpu_since_ampere_is_usable(on_gpu, architecture):
    output = on_gpu(architecture, "info").stdout
    assert f"Pretended GPU 0, sm_{architecture}," in output
    assert "not usable" not in output


@pytest.mark.parametrize(("architecture", "capability"), [(61, "6.1"), (75, "7.5")])
def test_an_older_gpu_is_told_what_is_needed(on_gpu, architecture, capability):
    for line, status in [("info", 0), ("check --device cuda", 1)]:
        output = on_gpu(architecture, line, status=status).stdout
        reason = re.search(r"not usable: (.*)", output)[1]
        assert capability in reason and "8.0" in reason
    assert "8.0" in on_gpu(architecture, "bench --device cuda --length 8", status=1).stderr


@pytest.mark.parametrize("acted", ["sm_80", "sm_86", "sm_89", "sm_120"])
def test_an_h100_acts_as_another_gpu(on_gpu, acted):
    output = on_gpu(90, "info", CATTN_CUDA_ARCH=acted).stdout
    assert f"Pretended GPU 0, {acted}," in output
    assert "not usable" not in output


@pytest.mark.parametrize("acted", ["ampere", "sm_75", "sm_80x", "80"])
def test_an_unknown_architecture_is_an_error(on_gpu, acted):
    result = on_gpu(90, "check --device cuda", CATTN_CUDA_ARCH=acted, status=1)
    assert re.search(f"CATTN_CUDA_ARCH.*{acted}", result.stdout + result.stderr)
