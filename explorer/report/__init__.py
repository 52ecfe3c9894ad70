"""The single HTML file. Its content security policy allows no network request at all."""

import base64
import hashlib
import html
import re
import string
from pathlib import Path

from explorer.report import assets
from explorer.util.files import StrPath, write_atomically
from explorer.views.page import packed
from explorer.views.schema import Page

_TEMPLATE = Path(__file__).with_name("report.html")
# Every release's reports have these in their first lines. Later templates must keep them.
_OPENING = re.compile(
    rb'<!doctype html>\n.{0,1000}?"Content-Security-Policy".*?ExecuTorch Explorer</title>',
    re.DOTALL,
)
_OPENING_BYTES = 2**14


def write(page: Page, fallback: str, path: StrPath) -> Path:
    """Write the page as a report. `fallback` is HTML to show until the script has run, if ever."""
    script = assets.text("main.js")
    document = string.Template(_TEMPLATE.read_text(encoding="utf-8")).substitute(
        title=html.escape(page.title),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=assets.text("main.css"),
        fallback=fallback,
        page=base64.b64encode(packed(page)).decode(),
        plotly=base64.b64encode(assets.plotly()).decode(),
        licences=html.escape(assets.text("LICENSES.txt")),
        script=script,
    )
    return write_atomically(path, document.encode(errors="replace"))


def is_report(path: Path) -> bool:
    """Whether `write` made this file."""
    with path.open("rb") as file:
        return bool(_OPENING.match(file.read(_OPENING_BYTES)))
