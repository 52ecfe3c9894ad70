"""The table of a sweep."""

import dataclasses
from dataclasses import dataclass

from explorer.analysis import summary
from explorer.analysis.index import Index
from explorer.analysis.tables.rows import Inferred, Private
from explorer.record.run import Record


@dataclass(frozen=True, kw_only=True)
class SweepRow:
    """One point. Its figures are None where it gave no run, or the run did not get that far."""

    model: str
    backend: str
    options: str
    size: int | float | str | None
    status: str
    detail: str
    ops: Inferred[int | None] = None
    cpu_ops: Inferred[int | None] = None
    partitions: Inferred[int | None] = None
    file_bytes: Inferred[int | None] = None
    arena_bytes: Inferred[int | None] = None
    max_abs_error: float | None = None
    correct: bool | None = None
    median_ms: float | None = None
    eager_ms: float | None = None
    resumed: bool = False
    timed_from: Inferred[float | None] = None
    timed_to: Inferred[float | None] = None
    record: Private[Record | None] = None

    def with_run(self, index: Index) -> "SweepRow":
        """This row, with the figures of the run that its point gave."""
        figures = summary.figures(index)
        return dataclasses.replace(
            self,
            ops=figures.ops,
            cpu_ops=figures.cpu_ops,
            partitions=figures.partitions,
            file_bytes=figures.file_bytes,
            arena_bytes=figures.arena_bytes,
            max_abs_error=figures.max_abs_error,
            correct=figures.correct,
            median_ms=figures.median_ms,
            eager_ms=figures.eager_ms,
            record=index.record,
        )
