"""The samples of C in today's manual, and in each release's, compile against the installed package
and do what they say."""

import re

import pytest

FRAMES = {
    "docs/c.md": "tests/package/user/manual.c.in",
    "tests/releases/0.1/manual/c.txt": "tests/releases/0.1/manual/c.c.in",
}


@pytest.mark.parametrize("page", FRAMES)
def test_the_samples_run(page, repository, prefix, libraries, execute, tmp_path):
    frame = repository / FRAMES[page]
    samples = re.findall(r"```c\n(.*?)```", (repository / page).read_text(), re.S)
    assert len(samples) == frame.read_text().count('#include "sample_')
    for index, sample in enumerate(samples):
        (tmp_path / f"sample_{index}.inc").write_text(sample)
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{prefix}/include", f"-I{tmp_path}"]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lcattn"]
    execute("cc", *flags, "-xc", frame, *linking, "-o", tmp_path / "samples")
    assert execute(tmp_path / "samples").stderr == ""
