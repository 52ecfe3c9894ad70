"""The manual's links lead somewhere, and no page or public name is left out of it."""

import re
from pathlib import Path

import pytest

import explorer
from explorer.arguments.declared import arguments_of

ROOT = Path(__file__).parents[2]
# The site's front page only includes the README.
PAGES = sorted({*ROOT.glob("docs/*.md"), *ROOT.glob("docs/guides/*.md")} - {ROOT / "docs/index.md"})


def links(page):
    return [link.partition("#") for link in re.findall(r"\]\((?!http)(.+?)\)", page.read_text())]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *PAGES], ids=lambda page: page.name)
def test_every_link_has_its_file_and_heading(page):
    for file, _, anchor in links(page):
        target = page.parent / (file or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert set(PAGES) <= {ROOT / file for file, _, _ in links(ROOT / "README.md")}


def test_the_python_reference_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    assert set(explorer.__all__) <= set(re.findall(r"\.\. auto\w+:: explorer\.(\w+)", page))


def test_the_page_on_watch_names_every_argument_that_it_takes():
    named = set(re.findall(r"`(\w+)", (ROOT / "docs/watch.md").read_text()))
    assert {each.name for each in arguments_of("watch")} <= named


def test_a_tables_docstring_has_its_columns_in_order(saved):
    run = explorer.load(next(iter(saved.values())))
    listed = vars(explorer.Run)["ops"].__doc__.partition("Columns: ")[2].partition(".")[0]
    assert re.findall(r"`(\w+)`", listed) == list(run.ops.columns)
