"""The front end's bundle and plotly.js, from the installed packages."""

import functools
import gzip
import importlib.util
from pathlib import Path

STATIC = Path(__file__).parents[1] / "static"


@functools.cache
def text(name: str) -> str:
    """A file of the front end's bundle."""
    if not (STATIC / name).exists():
        raise RuntimeError(
            "the front end is not built: install the package, or run `python hatch_build.py`"
        )
    return (STATIC / name).read_text(encoding="utf-8")


@functools.cache
def plotly() -> bytes:
    """plotly.js, gzipped. The package is only located, since importing it is slow."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise RuntimeError("plotly is not installed: `pip install plotly`")
    script = Path(spec.origin).parent / "package_data" / "plotly.min.js"
    return gzip.compress(script.read_bytes(), compresslevel=5, mtime=0)
