"""What the header gains, the test of the ABI and the fuzzer must gain too."""

import re


def missing_from(names, *files):
    words = {word for file in files for word in re.findall(r"\w+", file.read_text())}
    return sorted(set(names) - words)


def test_the_abi_test_holds_every_name(repository):
    header = (repository / "include/cattn.h").read_text()
    names = re.findall(r"^CATTN_API [^(]*?(\w+)\(", header, re.M)
    names += re.findall(r"^typedef struct (\w+)", header, re.M)
    names += re.findall(r"^ +(CATTN_\w+) =", header, re.M)
    names += re.findall(r"^#define (CATTN_MAX_\w+)", header, re.M)
    assert {"cattn_forward", "cattn_where", "CATTN_OK", "CATTN_MAX_DIM"} <= set(names)
    assert missing_from(names, repository / "tests/c/test_abi.c") == []


def test_the_fuzzer_calls_every_function_that_has_arguments(repository):
    header = (repository / "include/cattn.h").read_text()
    names = re.findall(r"^CATTN_API [^(]*?(\w+)\((?!void\))", header, re.M)
    assert "cattn_forward" in names
    assert missing_from(names, *repository.glob("tests/fuzz/*.c")) == []
