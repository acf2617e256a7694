"""Programs that a release exported load, and give the results that they gave then."""

import pytest
import torch

import cattn.ops  # noqa: F401 (registers the operators)
from harness import stand_ins  # noqa: F401 (registers flash-attn's)
from harness.exported import has_narrow_tensors, results_of
from harness.manual import RELEASES

PROGRAMS = sorted(RELEASES.glob("*/programs/*.pt2"))
assert PROGRAMS


def fits_a_gpu(path):
    """The others hold constants on the CPU, or draw seeds from its generator."""
    return not path.stem.startswith(("kept_", "flash_forward", "flash_varlen_forward"))


@pytest.mark.parametrize(
    ("path", "device"),
    [
        pytest.param(path, device, id=f"{path.parts[-3]}-{path.stem}-{device}", marks=marks)
        for path in PROGRAMS
        for device, marks in [("cpu", ()), ("cuda", pytest.mark.gpu)]
        if device == "cpu" or fits_a_gpu(path)
    ],
)
def test_a_program_agrees(path, device):
    program = torch.export.load(path).module()
    for inputs, wanted in torch.load(path.with_suffix(".pt")):
        # Back ends and instruction levels round differently.
        atol = 2**-6 if has_narrow_tensors(inputs) else 2e-5
        for got, then in zip(results_of(program, inputs, device), wanted, strict=True):
            assert got.dtype == then.dtype
            rtol = max(atol, torch.finfo(got.dtype).eps) if got.is_floating_point() else 0
            torch.testing.assert_close(got.double(), then.double(), rtol=rtol, atol=atol)
