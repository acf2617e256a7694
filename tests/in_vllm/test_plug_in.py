"""What installing cattn does to a vLLM that does not ask for it. These need no vLLM."""

import sys

import pytest


@pytest.fixture
def beside_vllm(tmp_path, build, execute):
    """Runs Python where `import vllm` finds a package with none of the interface."""
    (tmp_path / "vllm.py").touch()
    return lambda code: execute(sys.executable, "-c", code, cwd=tmp_path)


def test_importing_cattn_imports_no_vllm(beside_vllm):
    beside_vllm("import sys, cattn.vllm; assert not {'torch', 'vllm'} & set(sys.modules)")


def test_a_vllm_with_another_interface_still_starts(beside_vllm):
    beside_vllm("import sys, cattn.vllm; cattn.vllm.register(); assert 'vllm' in sys.modules")
