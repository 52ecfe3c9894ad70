"""Writes the reports that docs/gallery.md lists, into docs/_build/gallery/reports.

Each report is held to what that page says of it, and is refused if it has a path of this machine.
"""

import base64
import gzip
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gallery_models

import explorer
from benchmarks import models
from explorer.api.shown import Shown

ROOT = Path(__file__).parents[2]
REPORTS = ROOT / "docs/_build/gallery/reports"
_OWN_FOLDERS = (ROOT, sys.prefix, sys.base_prefix, Path.home(), tempfile.gettempdir())
_PAYLOAD = re.compile(r'id="etx-page">([^<]+)<')


def explore(*positional: Any, **keywords: Any) -> explorer.Run:
    """Explore with less checking and timing than by default, since every build pays for it."""
    return explorer.explore(
        *positional, generated_inputs=1, benchmark_seconds=1, progress=False, **keywords
    )


def results() -> Iterator[tuple[str, Shown]]:
    """Each report's name, and the result that it shows."""
    speech = "hf:facebook/wav2vec2-base-960h"
    slow = explore(speech, layers=2, length=1)
    assert "fold_constants" in set(slow.findings.fix), slow
    yield "slow", slow

    change = explorer.compare(slow, explore(speech, layers=2, length=1, fixes=["fold_constants"]))
    assert change.b.failure is None, change
    yield "fixed", change

    example, *crops = models.crops(17, seed=0)
    int8 = explore(
        gallery_models.Classifier().eval(),
        example,
        quantize="int8",
        calibration=crops[:8],
        check_inputs=crops[8:],
        thorough=True,
        title="microsoft/resnet-18 in int8",
    )
    assert int8.quantization.alone_sqnr_db.notna().any(), int8
    yield "int8", int8

    aoti = explore("hf:sentence-transformers/all-MiniLM-L6-v2", layers=1, backend="aoti")
    assert aoti.kernels.time_ms.notna().any(), aoti
    yield "aoti", aoti

    sampler = gallery_models.Nucleus().eval()
    failing = explore(sampler, sampler.example(), title="distilgpt2 with a top-p filter")
    assert failing.findings.fix[0] == "decompose:sort", failing
    yield "failure", failing


def write(result: Shown, path: Path) -> None:
    """Write a report that has the model's source, but no absolute path."""
    # A run's own `source=False` would drop the source as well.
    text = Shown._for_sharing(result, source=False).to_html(path).read_text(encoding="utf-8")
    [payload] = _PAYLOAD.findall(text)
    text = text.replace(payload, gzip.decompress(base64.b64decode(payload)).decode())
    # The rest is the front end and plotly, and base64 can spell any short path by chance.
    page = text.partition('id="etx-plotly"')[0]
    if found := [each for each in _OWN_FOLDERS if re.search(f"{re.escape(str(each))}/", page)]:
        path.unlink()
        raise RuntimeError(f"{path.name} would show the folder {found[0]}")


def main() -> None:
    """Write every report."""
    REPORTS.mkdir(parents=True, exist_ok=True)
    started = time.monotonic()
    for name, result in results():
        write(result, REPORTS / f"{name}.html")
        print(f"{name}.html after {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
