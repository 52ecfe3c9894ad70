"""The table of the eager kernel cache. A `Trial` is already a typed row, and needs none."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from explorer.analysis.tables.columns import Inferred
from explorer.record.eager import Entry


@dataclass(frozen=True, kw_only=True)
class EntryRow:
    op: str
    device: str
    status: str
    detail: str
    arguments: tuple[str, ...]
    library: str | None
    library_bytes: Inferred[int | None]
    source: str


def entry_rows(entries: Iterable[Entry]) -> Iterator[EntryRow]:
    for entry in entries:
        yield EntryRow(
            op=entry.op,
            device=entry.device,
            status=entry.status,
            detail=entry.detail,
            arguments=entry.arguments,
            library=entry.library,
            library_bytes=entry.library_bytes,
            source=entry.source,
        )
