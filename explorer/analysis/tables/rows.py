"""Turns typed rows into DataFrames and JSON records, and registers a run's tables by name.

`float` and `float | None` give float64, and `int | None` gives Int64. Pandas infers the rest.
"""

import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar, get_type_hints

from explorer.analysis.index import Index
from explorer.util.interrupts import imports_uninterrupted

if TYPE_CHECKING:
    from pandas import DataFrame

Row = TypeVar("Row")
_Value = TypeVar("_Value")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_DTYPES: dict[object, str] = {float: "float64", float | None: "float64", int | None: "Int64"}
_NOT_A_COLUMN = "not a column"
# A field for the page and the plots, which is no part of the public table.
Private = Annotated[_Value, _NOT_A_COLUMN]
RowsOfRun = Callable[[Index], Iterator[Row]]


def row_from(row_type: type[Row], source: object, /, **computed: object) -> Row:
    """A row with the `computed` fields, and each other field copied from `source` by its name.

    The largest tables, such as `ops`, spell their fields out instead, which is quicker.
    """
    for name in row_type.__annotations__:
        if name not in computed:
            computed[name] = getattr(source, name)
    return row_type(**computed)


def column_names(row_type: type) -> tuple[str, ...]:
    """The public columns, in order."""
    return tuple(_dtypes(row_type))


def documented(summary: str, row_type: type) -> str:
    """A table's docstring: the summary, the public columns, and the notes on them.

    The notes are all of the row class's docstring after its first paragraph.
    """
    columns = ", ".join(f"`{name}`" for name in column_names(row_type))
    notes = inspect.cleandoc(row_type.__doc__ or "").partition("\n\n")[2]
    return "\n\n".join(filter(None, (summary, textwrap.fill(f"Columns: {columns}.", 96), notes)))


def lists_columns(row_type: type) -> Callable[[_Function], _Function]:
    """A decorator that adds the columns of these rows to the docstring of a table's property."""

    def decorate(function: _Function) -> _Function:
        function.__doc__ = documented(inspect.cleandoc(function.__doc__ or ""), row_type)
        return function

    return decorate


def as_frame(row_type: type[Row], rows: Iterable[Row]) -> "DataFrame":
    """The rows as a DataFrame, which has its columns even when there is no row."""
    with imports_uninterrupted():
        import pandas as pd

    dtypes = _dtypes(row_type)
    values = [[getattr(row, name) for name in dtypes] for row in rows]
    frame = pd.DataFrame(values, columns=list(dtypes))
    return frame.astype({name: dtype for name, dtype in dtypes.items() if dtype})


def as_records(row_type: type[Row], rows: Iterable[Row]) -> list[dict[str, Any]]:
    """The rows as dictionaries of their public columns, ready for JSON."""
    names = column_names(row_type)
    return [{name: getattr(row, name) for name in names} for row in rows]


def _dtypes(row_type: type) -> dict[str, str | None]:
    """Each public column's dtype, or None where pandas infers it."""
    return {
        name: _DTYPES.get(annotation)
        for name, annotation in get_type_hints(row_type, include_extras=True).items()
        if _NOT_A_COLUMN not in getattr(annotation, "__metadata__", ())
    }


@dataclass(frozen=True)
class Table(Generic[Row]):
    """A kind of row, and how to find those rows in a run."""

    row_type: type[Row]
    rows: RowsOfRun[Row]

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the public columns, in order."""
        return column_names(self.row_type)

    def frame(self, index: Index) -> "DataFrame":
        """This table of a run, as a DataFrame."""
        return as_frame(self.row_type, self.rows(index))

    def records(self, index: Index) -> list[dict[str, Any]]:
        """The rows as dictionaries, ready for JSON."""
        return as_records(self.row_type, self.rows(index))


TABLES: dict[str, Table[Any]] = {}


def run_table(name: str, row_type: type[Row]) -> Callable[[RowsOfRun[Row]], RowsOfRun[Row]]:
    """A decorator that registers a function's rows in `TABLES`, under `name`."""

    def register(rows: RowsOfRun[Row]) -> RowsOfRun[Row]:
        TABLES[name] = Table(row_type, rows)
        return rows

    return register
