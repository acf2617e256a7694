"""The numbers in docs/algorithm.md are what the programs print."""

import re

import pytest


@pytest.fixture
def page(repository):
    return (repository / "docs/algorithm.md").read_text()


def test_the_trace_is_the_examples_output(page, examples, execute):
    output = execute(examples / "online_softmax").stdout
    assert f"```text\n{output}```" in page
    online, at_once, library = (line.split()[-1] for line in output.splitlines()[-3:])
    assert online == at_once == library


def test_the_table_is_the_programs_output(page, program):
    line, table = re.search(r"\$ cattn (.*?)\n\.\.\.\n(.*?)```", page, re.S).groups()
    assert program(line).stdout.endswith(f"\n\n{table}")
