"""The back end inside a real ggml. `make test-ggml` adds older versions, and engines.py."""

import csv
import os

import pytest


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("version", os.environ.get("CATTN_TEST_GGML_VERSIONS", "1.0").split())
def test_it_agrees_with_ggml(backend_for, execute, calls_in, version, threads):
    folder = backend_for(version)
    run = execute(folder / "compare", folder / "libggml-cattn.so", threads, CATTN_GGML_REPORT=1)
    cases = {row["case"]: row for row in csv.DictReader(run.stdout.splitlines())}

    declined = cases.pop("q5_0")
    assert declined["backend"] == "CPU"
    assert "cattn: leaves attention to ggml, since the cache's type" in run.stderr

    assert calls_in(run.stderr) == 2 * len(cases) > 60
    for name, case in cases.items():
        assert case["backend"] == "cattn", name
        assert float(case["error"]) < (3e-3 if name == "bf16 prompt" else 5e-6), name
        assert case["allocations"] == "0", name


def test_clang_tidy(backend_for, execute, repository, tool):
    """It is here, and not with the other static checks, because it needs ggml's headers."""
    files = [*repository.glob("integrations/ggml/*.c"), repository / "tests/ggml/compare.c"]
    execute(tool("clang-tidy"), "--quiet", "-p", backend_for("1.0"), *files)


@pytest.mark.parametrize(
    ("major", "interface", "status", "message"),
    [
        (1, 4, 1, "ggml '1.2.0' with interface version '4', which is unknown"),
        (1, 3, 0, "ggml 1.2.0, which is untested"),
        (None, None, 1, "is not the source of ggml, llama.cpp or whisper.cpp"),
    ],
)
def test_other_versions_are_named(repository, execute, tmp_path, major, interface, status, message):
    source = tmp_path / "ggml"
    (source / "src").mkdir(parents=True)
    if major:
        parts = {"MAJOR": major, "MINOR": 2, "PATCH": 0}
        lines = [f"set(GGML_VERSION_{part} {number})\n" for part, number in parts.items()]
        (source / "CMakeLists.txt").write_text("".join(lines))
        header = source / "src/ggml-backend-impl.h"
        header.write_text(f"#define GGML_BACKEND_API_VERSION {interface}\n")
    options = ["-DCATTN_CUDA=OFF", f"-DCATTN_GGML={tmp_path}"]
    run = execute("cmake", "-S", repository, "-B", tmp_path / "build", *options, status=status)
    assert message in " ".join(run.stderr.split())
