"""The list of faults keeps up with the code."""

from plant import read_faults


def test_each_fault_can_still_be_planted(repository):
    faults = read_faults()
    assert len(faults) >= 12
    assert [x.name for x in faults if (repository / x.file).read_text().count(x.right) != 1] == []
