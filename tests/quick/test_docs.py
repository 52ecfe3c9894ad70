"""The manual's links lead somewhere, its reference is current, and the README lists every page."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted(ROOT.glob("docs/*.md"))


def links(page):
    return [link.partition("#") for link in re.findall(r"\]\((?!http)(.+?)\)", page.read_text())]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_every_link_has_its_file_and_heading(page):
    for file, _, anchor in links(page):
        target = page.parent / (file or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert set(PAGES) <= {ROOT / file for file, _, _ in links(ROOT / "README.md")}


def test_the_reference_is_that_of_the_declared_arguments():
    pages = runpy.run_path(str(ROOT / "docs/update_tables.py"))["pages"]()
    stale = [page.name for page, text in pages.items() if page.read_text() != text]
    assert not stale, "run `python docs/update_tables.py`"
