"""The samples of Python in today's manual and in each release's run, and links lead somewhere."""

import os
import re
from pathlib import Path

import pytest

import cattn
from harness import gpt2, stand_ins  # noqa: F401 (makes flash_attn importable)
from harness.manual import PAGES, ROOT, run_samples, with_samples


@pytest.mark.parametrize("page", with_samples(needing_ranks=False))
def test_the_samples_run(page, request):
    request.addfinalizer(lambda: cattn.set_spare_multiprocessors(0))
    if Path(page).stem == "diffusers" and not os.environ.get("CI"):
        pytest.importorskip("diffusers")
    if Path(page).stem == "jax":
        pytest.importorskip("flax")
    if Path(page).stem == "transformers":
        gpt2.load()  # or skips, if the model cannot be had
        names = run_samples(page)
        assert names["model"].config._attn_implementation == "cattn"
        assert all(len(x.generated_tokens) == 4 for x in names.get("results", {}).values())
    else:
        assert run_samples(page)["out"].any()


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", (ROOT / page).read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"]({page})" not in readme] == []
