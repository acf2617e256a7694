"""The samples of docs/c.md compile against the installed package, and do what they say."""

import re


def test_the_samples_run(repository, prefix, libraries, execute, tmp_path):
    frame = repository / "tests/package/user/manual.c.in"
    samples = re.findall(r"```c\n(.*?)```", (repository / "docs/c.md").read_text(), re.S)
    assert len(samples) == frame.read_text().count('#include "sample_')
    for index, sample in enumerate(samples):
        (tmp_path / f"sample_{index}.inc").write_text(sample)
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{prefix}/include", f"-I{tmp_path}"]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lcattn"]
    execute("cc", *flags, "-xc", frame, *linking, "-o", tmp_path / "samples")
    assert execute(tmp_path / "samples").stderr == ""
