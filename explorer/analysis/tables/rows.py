"""Turns typed rows into DataFrames and JSON records, and registers a run's tables by name.

`float` and `float | None` give float64, and `int | None` gives Int64. Pandas infers the rest.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar, get_type_hints

from explorer.analysis.index import Index
from explorer.util.interrupts import imports_uninterrupted

if TYPE_CHECKING:
    from pandas import DataFrame

Row = TypeVar("Row")
_Value = TypeVar("_Value")
_DTYPES: dict[object, str] = {float: "float64", float | None: "float64", int | None: "Int64"}
_NOT_A_COLUMN = "not a column"


@dataclass(frozen=True)
class _Dtype:
    """Overrides the dtype that a field's type would give. With None, pandas infers it."""

    name: str | None


# A field for the page and the plots, which is no part of the public table.
Private = Annotated[_Value, _NOT_A_COLUMN]
# These two keep the dtypes that some columns were released with.
Inferred = Annotated[_Value, _Dtype(None)]
Int64 = Annotated[int, _Dtype("Int64")]


def column_names(row_type: type) -> tuple[str, ...]:
    """The public columns, in order."""
    return tuple(_dtypes(row_type))


def as_frame(row_type: type[Row], rows: Iterable[Row]) -> "DataFrame":
    with imports_uninterrupted():
        import pandas as pd

    dtypes = _dtypes(row_type)
    values = [[getattr(row, name) for name in dtypes] for row in rows]
    frame = pd.DataFrame(values, columns=list(dtypes))
    return frame.astype({name: dtype for name, dtype in dtypes.items() if dtype})


def as_records(row_type: type[Row], rows: Iterable[Row]) -> list[dict[str, Any]]:
    names = column_names(row_type)
    return [{name: getattr(row, name) for name in names} for row in rows]


def _dtypes(row_type: type) -> dict[str, str | None]:
    """Each public column's dtype, or None where pandas infers it."""
    dtypes = {}
    for name, annotation in get_type_hints(row_type, include_extras=True).items():
        marks = getattr(annotation, "__metadata__", ())
        if _NOT_A_COLUMN not in marks:
            overrides = (mark.name for mark in marks if isinstance(mark, _Dtype))
            dtypes[name] = next(overrides, _DTYPES.get(annotation))
    return dtypes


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
