"""The compiler that pip's build chooses, among stand-ins that only print a version."""

import sys
from importlib.util import find_spec, module_from_spec, spec_from_file_location

import pytest

AMONG_PACKAGES = "packages/nvidia/cu13"


@pytest.fixture
def backend(repository, need, monkeypatch, tmp_path):
    """The module, on a machine whose toolkits can only be in tmp_path."""
    need(find_spec("scikit_build_core"), "scikit-build-core")
    spec = spec_from_file_location("build_backend", repository / "tools/build_backend.py")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.USUAL_TOOLKIT = tmp_path / "usual"
    monkeypatch.setattr(sys, "path", [str(tmp_path / "packages")])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    monkeypatch.setenv("CATTN_CUDA", "ON")
    monkeypatch.delenv("CUDA_PATH", raising=False)
    return module


@pytest.mark.parametrize(
    ("releases", "chosen"),
    [
        ({}, None),
        ({"path": "12.8"}, None),
        ({"usual": "13.0"}, "usual"),
        ({"home": "13.0", "path": "13.1", "usual": "13.1"}, "home"),
        ({"home": "12.8", "path": "13.0", AMONG_PACKAGES: "13.0"}, "path"),
        ({"path": "12.8", AMONG_PACKAGES: "13.0"}, AMONG_PACKAGES),
    ],
)
def test_the_choice_of_compiler(backend, tmp_path, releases, chosen):
    for toolkit, release in releases.items():
        nvcc = tmp_path / toolkit / "bin/nvcc"
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text(f"#!/bin/sh\necho 'release {release},'\n")
        nvcc.chmod(0o755)
    assert backend.compiler_requirements(None) == ([] if chosen else [backend.COMPILER])
    if chosen:
        nvcc = backend.with_compiler(None)["cmake.define.CATTN_NVCC"]
        assert nvcc == str(tmp_path / chosen / "bin/nvcc")
    else:
        with pytest.raises(SystemExit, match=r"cuda-toolkit.*CATTN_CUDA=OFF"):
            backend.with_compiler(None)


@pytest.mark.parametrize(
    ("variable", "settings"), [("OFF", None), ("ON", {"cmake.define.CATTN_CUDA": "off"})]
)
def test_a_build_for_cpus_fetches_no_compiler(backend, monkeypatch, variable, settings):
    monkeypatch.setenv("CATTN_CUDA", variable)
    assert backend.compiler_requirements(settings) == []
    assert backend.with_compiler(settings) == {"cmake.define.CATTN_CUDA": "OFF"}


def test_a_named_compiler_is_used_and_none_is_fetched(backend):
    settings = {"cmake.define.CATTN_NVCC": "elsewhere/nvcc"}
    assert backend.compiler_requirements(settings) == []
    assert backend.with_compiler(settings) == settings | {"cmake.define.CATTN_CUDA": "ON"}


def test_an_unknown_choice_is_refused(backend, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA", "cpu")
    with pytest.raises(SystemExit, match="'cpu'; it must be ON, or OFF"):
        backend.compiler_requirements(None)
