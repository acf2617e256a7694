"""`pip install .`, without CUDA or optimisation to keep it short."""

import os
import sys
from importlib.metadata import distributions
from importlib.util import find_spec

USE = """
import cattn, numpy
v = numpy.float32([1, 3]).reshape(1, 2, 1, 1)
print(cattn.__file__, *cattn.attention(0 * v, v, v, causal=True).flat)
"""


def test_pip_install(repository, execute, need, tmp_path):
    # Looking for the module would switch off the distutils of setuptools, which Inductor needs.
    need(any(distributions(name="pip")), "pip")
    command = [sys.executable, "-m", "pip", "install", "--target", tmp_path, repository]
    if os.environ.get("CATTN_OFFLINE"):
        need(find_spec("scikit_build_core"), "scikit-build-core, or a network")
        command += ["--no-index", "--no-build-isolation"]
    execute(*command, CATTN_CUDA="OFF", SKBUILD_CMAKE_BUILD_TYPE="None")

    output = execute(sys.executable, "-c", USE, cwd=tmp_path, PYTHONPATH=tmp_path).stdout
    assert output == f"{tmp_path}/cattn/__init__.py 1.0 2.0\n"
    assert "CPU kernels:" in execute(tmp_path / "bin/cattn", "info", PYTHONPATH=tmp_path).stdout
    installed = {path.name for path in tmp_path.iterdir() if path.suffix != ".dist-info"}
    assert installed == {"bin", "cattn"}
    if not os.environ.get("CATTN_OFFLINE"):  # only an isolated build fetches auditwheel
        assert "cp310-abi3-manylinux" in next(tmp_path.glob("*.dist-info/WHEEL")).read_text()
