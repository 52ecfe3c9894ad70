"""A run's tables, by their public names."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic

from explorer.analysis.index import Index
from explorer.analysis.tables.columns import Row, as_frame, as_records, column_names

if TYPE_CHECKING:
    from pandas import DataFrame

RowsOfRun = Callable[[Index], Iterator[Row]]


@dataclass(frozen=True)
class Table(Generic[Row]):
    """A kind of row, and how to find those rows in a run."""

    row_type: type[Row]
    rows: RowsOfRun[Row]

    @property
    def columns(self) -> tuple[str, ...]:
        return column_names(self.row_type)

    def frame(self, index: Index) -> "DataFrame":
        return as_frame(self.row_type, self.rows(index))

    def records(self, index: Index) -> list[dict[str, Any]]:
        """The rows as dictionaries, ready for JSON."""
        return as_records(self.row_type, self.rows(index))


TABLES: dict[str, Table[Any]] = {}


def run_table(name: str, row_type: type[Row]) -> Callable[[RowsOfRun[Row]], RowsOfRun[Row]]:
    """Lists the decorated function in `TABLES`."""

    def register(rows: RowsOfRun[Row]) -> RowsOfRun[Row]:
        TABLES[name] = Table(row_type, rows)
        return rows

    return register
