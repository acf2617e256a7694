"""The manual's pages, today's and those of releases, and their samples of Python."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
RELEASES = ROOT / "tests/releases"
PAGES = ["README.md", "bench/README.md", *sorted(f"docs/{x.name}" for x in ROOT.glob("docs/*.md"))]
RELEASED_PAGES = sorted(str(x.relative_to(ROOT)) for x in RELEASES.glob("*/manual/*.txt"))


def samples_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


def with_samples(needing_ranks):
    pages = [page for page in PAGES + RELEASED_PAGES if samples_of(page)]
    return [page for page in pages if (Path(page).stem == "distributed") == needing_ranks]


def run_samples(page):
    """In their order, each with the names that the earlier ones left."""
    names = {}
    for sample in samples_of(page):
        exec(sample, names)
        assert "out" not in names or (abs(names["out"]) < float("inf")).all(), sample
    return names
