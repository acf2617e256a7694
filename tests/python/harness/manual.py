"""The manual's pages, and their samples of Python."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGES = ["README.md", "bench/README.md", *sorted(f"docs/{x.name}" for x in ROOT.glob("docs/*.md"))]


def samples_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


def run_samples(page):
    """In their order, each with the names that the earlier ones left."""
    names = {}
    for sample in samples_of(page):
        exec(sample, names)
        assert "out" not in names or names["out"].isfinite().all(), sample
    return names
