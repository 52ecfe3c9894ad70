"""Runs the README's example, prints its figures, and takes its two pictures anew.

python benchmarks/screenshots.py
"""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import explorer

NAME = "hf:facebook/wav2vec2-base-960h"
DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    run = explorer.explore(NAME)
    change = explorer.compare(run, explorer.explore(NAME, fixes=[run.findings.fix[0]]))
    print(run, change, sep="\n")
    pictures = {"symptom": (run, 424), "fixed": (change, 72)}
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name, (result, height) in pictures.items():
            page = browser.new_page(viewport={"width": 1400, "height": 1000})
            page.goto(result.to_html(Path(folder) / f"{name}.html").as_uri())
            page.wait_for_selector(".etx-row")
            top = {"x": 0, "y": 0, "width": 1400, "height": height}
            page.screenshot(path=DOCS / f"{name}.png", clip=top)


if __name__ == "__main__":
    main()
