"""Writes a page as one HTML file, and reads the front end's bundle, which notebooks use too.

A report's content security policy allows no network request at all.
"""

import base64
import functools
import gzip
import hashlib
import html
import importlib.util
import re
import string
from pathlib import Path

from explorer.util.files import StrPath, write_atomically
from explorer.views.schema import Page, packed

_TEMPLATE = Path(__file__).with_name("report.html")
# Every release's reports have these in their first lines. Later templates must keep them.
_OPENING = re.compile(
    rb'<!doctype html>\n.{0,1000}?"Content-Security-Policy".*?ExecuTorch Explorer</title>',
    re.DOTALL,
)
_OPENING_BYTES = 2**14
STATIC = Path(__file__).parents[1] / "static"


def write(page: Page, fallback: str, path: StrPath) -> Path:
    """Write the page as a report. `fallback` is HTML to show until the script has run, if ever."""
    script = bundled("main.js")
    document = string.Template(_TEMPLATE.read_text(encoding="utf-8")).substitute(
        title=html.escape(page.title),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=bundled("main.css"),
        fallback=fallback,
        page=base64.b64encode(packed(page)).decode(),
        plotly=base64.b64encode(plotly_js()).decode(),
        licences=html.escape(bundled("LICENSES.txt")),
        script=script,
    )
    return write_atomically(path, document.encode(errors="replace"))


def is_report(path: Path) -> bool:
    """Whether this file is a report, as `write` makes them."""
    with path.open("rb") as file:
        return bool(_OPENING.match(file.read(_OPENING_BYTES)))


@functools.cache
def bundled(name: str) -> str:
    """The text of a file of the front end's bundle, such as `main.js`."""
    if not (STATIC / name).exists():
        raise RuntimeError(
            "the front end is not built: install the package, or run `python hatch_build.py`"
        )
    return (STATIC / name).read_text(encoding="utf-8")


@functools.cache
def plotly_js() -> bytes:
    """plotly.js, gzipped. The package is only located, since importing it is slow."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise RuntimeError("plotly is not installed: `pip install plotly`")
    script = Path(spec.origin).parent / "package_data" / "plotly.min.js"
    return gzip.compress(script.read_bytes(), compresslevel=5, mtime=0)
