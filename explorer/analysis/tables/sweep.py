"""The table of a sweep."""

import dataclasses
from dataclasses import dataclass

from explorer.analysis import summary
from explorer.analysis.index import Index
from explorer.analysis.tables.rows import Private, column_names
from explorer.record.run import Record


@dataclass(frozen=True, kw_only=True)
class SweepRow:
    """One point of a sweep.

    A figure is null where the point gave no run, or stopped early. `cpu_ops` counts the ops that
    are not delegated.
    """

    model: str
    backend: str
    options: str
    size: int | float | str | None
    status: str
    detail: str
    ops: int | None = None
    cpu_ops: int | None = None
    partitions: int | None = None
    file_bytes: int | None = None
    arena_bytes: int | None = None
    max_abs_error: float | None = None
    correct: bool | None = None
    median_ms: float | None = None
    eager_ms: float | None = None
    resumed: bool = False
    timed_from: float | None = None
    timed_to: float | None = None
    device: str | None = None
    cycles: int | None = None
    sram_bytes: int | None = None
    record: Private[Record | None] = None

    def with_run(self, index: Index) -> "SweepRow":
        """This row, with the figures of the run that its point gave."""
        figures = vars(summary.figures(index))
        columns = {name: figures[name] for name in column_names(SweepRow) if name in figures}
        return dataclasses.replace(
            self, **columns, device=index.record.device_name, record=index.record
        )
