"""What every kind of page shares: its colours, its simplest form, and how it is sent."""

import gzip
from collections.abc import Iterable

from explorer.plots.style import BUILT_IN, Palette
from explorer.record.etrun import encode_json
from explorer.record.run import Record
from explorer.views.blocks import present
from explorer.views.schema import Page, Step, Summary, Tab

_LARGE_BYTES = 20 * 2**20


def packed(page: Page) -> bytes:
    """The page as gzipped JSON, which is how both hosts carry it."""
    document = encode_json(page)
    # Level 3 takes half the time of 5, and a tenth more room.
    return gzip.compress(document, compresslevel=3 if len(document) > _LARGE_BYTES else 5, mtime=0)


def page_colours(palette: Palette, backends: Iterable[str] = ()) -> dict[str, str]:
    """A colour for these backends, and for the names that any page may use."""
    return {name: palette.colour(name) for name in sorted({*BUILT_IN, *backends})}


def backend_names(record: Record) -> set[str]:
    """Every name that a run's backends go by."""
    in_partitions = (partition.backend for partition in record.partitions)
    return {record.contender, *record.backends, *in_partitions}


def tabbed_page(
    *, title: str, step: str, summary: Summary, tabs: Iterable[Tab | None], colours: dict[str, str]
) -> Page:
    """A page of one step, for what has no stages."""
    steps = [Step(name=step, tabs=present(tabs))]
    return Page(title=title, summary=summary, steps=steps, start=step, colours=colours)
