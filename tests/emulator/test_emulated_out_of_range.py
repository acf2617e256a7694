"""The tests of values out of range, with the emulated GPU as their device."""

import pytest

import test_out_of_range

globals().update({name: x for name, x in vars(test_out_of_range).items() if name[:5] == "test_"})


@pytest.fixture
def device(emulated_gpu):
    return "cpu"
