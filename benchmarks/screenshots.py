"""Runs the examples of the README and the guides, prints their output, and takes their pictures.

python benchmarks/screenshots.py [PAGE ...]

A PAGE is README, classifier, language-model or encoder-decoder; by default all are run. The
pictures show timings, so run it on an idle machine.
"""

import io
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


@dataclass(frozen=True)
class Picture:
    """The top of one result's report.

    Attributes:
        file: Where the picture goes, under docs/.
        result: The variable that holds the result, once the page's code has run.
        link: The part of the report's address that chooses the stage and the tab.
        selects_slowest: Whether the slowest op is selected, which opens the detail pane.
    """

    file: str
    result: str
    width: int
    height: int
    link: str = ""
    selects_slowest: bool = False


PICTURES = {
    "README": (
        # Only from this width is the detail pane beside the table, and not over it.
        Picture("stepper.png", "run", 1540, 945, "stage=tag&tab=Causes", selects_slowest=True),
        Picture("fixed.png", "change", 1400, 72),
    ),
    "classifier": (Picture("guides/classifier.png", "first", 1200, 884, "stage=quantize"),),
    "language-model": (Picture("guides/language-model.png", "run", 1200, 610),),
    "encoder-decoder": (
        Picture("guides/encoder-decoder.png", "run", 1200, 762, "stage=verify&tab=Steps"),
    ),
}


def run_page(name: str) -> dict[str, Any]:
    """Run a page's code blocks as its test does, and return their variables."""
    from test_manual import MANUAL

    document = MANUAL.parse((ROOT if name == "README" else DOCS / "guides") / f"{name}.md")
    for example in document:
        example.evaluate()
    return document.namespace


def take(picture: Picture, result: Any) -> None:
    link = picture.link
    if picture.selects_slowest:
        link += f"&ops={result.ops.set_index('id').time_ms.idxmax()}"
    with sync_playwright() as playwright:
        # Text that is smoothed in grey needs few colours, and a palette makes a third of the file.
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-lcd-text"]
        )
        page = browser.new_page(viewport={"width": picture.width, "height": 1600})
        page.goto(f"{result.to_html(Path('picture.html').absolute()).as_uri()}#{link}")
        page.wait_for_selector(".etx-row")
        for plot in page.locator(".etx-plot").all():
            plot.locator(".main-svg").first.wait_for()
        top = {"x": 0, "y": 0, "width": picture.width, "height": picture.height}
        image = Image.open(io.BytesIO(page.screenshot(clip=top))).convert("RGB")
    image.quantize(method=Image.Quantize.MAXCOVERAGE).save(DOCS / picture.file, optimize=True)


def main(pages: list[str]) -> None:
    if unknown := set(pages) - set(PICTURES):
        sys.exit(f"no page {', '.join(sorted(unknown))}; choose from {', '.join(PICTURES)}")
    for name in pages or PICTURES:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            sys.path[:0] = [folder, str(ROOT / "tests")]
            variables = run_page(name)
            for picture in PICTURES[name]:
                take(picture, variables[picture.result])
            os.chdir(ROOT)


if __name__ == "__main__":
    main(sys.argv[1:])
