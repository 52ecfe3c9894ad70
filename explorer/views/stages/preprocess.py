"""The `preprocess` panel: the backend's passes, and the tables that it added."""

from collections import defaultdict

from msgspec import Struct

from explorer.analysis.index import Index
from explorer.plots.figures.lowering import passes_figure
from explorer.record.passes import Conversion, Sheet
from explorer.views.blocks import Column, choice, note, plot, tab, table
from explorer.views.pass_list import pass_list
from explorer.views.schema import Cell, CellKind, Ops, Tab
from explorer.views.words import op_tally

_MOST_SHEET_TABS = 2


def tabs(index: Index) -> list[Tab | None]:
    """The tabs of the `preprocess` stage."""
    sheets_by_title = defaultdict(list)
    for sheet in index.record.sheets:
        sheets_by_title[sheet.title].append(sheet)
    sheets = [_sheets(each) for each in sheets_by_title.values()]
    if len(sheets) > _MOST_SHEET_TABS:
        sheets = [tab("Backend tables", choice("Tables of the backend", *sheets))]
    return [
        tab("Passes", pass_list(index, "preprocess")),
        _time_by_pass(index),
        _inserted_copies(index),
        *sheets,
    ]


def _time_by_pass(index: Index) -> Tab | None:
    figure = passes_figure(index, "preprocess")
    return tab(
        "Time by pass", note("Times and op counts are summed over the partitions."), plot(figure)
    )


def _inserted_copies(index: Index) -> Tab | None:
    columns: list[Column[Conversion]] = [
        Column("partition", "text", lambda row: row.partition),
        Column("kind", "status", lambda row: row.kind),
        Column("description", "text", lambda row: row.description),
        Column("size", "bytes", lambda row: row.bytes),
        Column("inserted for", "text", lambda row: op_tally(index, row.op_ids)),
    ]
    copies = table(index.record.conversions, columns, ops=lambda row: row.op_ids)
    return tab("Inserted copies", copies)


class _SheetRow(Struct, frozen=True, kw_only=True):
    partition: str
    cells: tuple[Cell, ...]
    op_ids: Ops


def _sheets(sheets: list[Sheet]) -> Tab | None:
    """One of the backend's tables, for all partitions. Rows that all of them share appear once."""
    first = sheets[0]
    sheets = [sheet for sheet in sheets if sheet.columns == first.columns]
    if not any(first.op_ids) and all(sheet.rows == first.rows for sheet in sheets):
        sheets = [first]
    rows = [row for sheet in sheets for row in _sheet_rows(sheet)]
    columns: list[Column[_SheetRow]] = [
        Column("partition", "text", lambda row: row.partition, shown=len(sheets) > 1),
        *(_sheet_column(heading, at, rows) for at, heading in enumerate(first.columns)),
    ]
    return tab(first.title, note(first.note), table(rows, columns, ops=lambda row: row.op_ids))


def _sheet_rows(sheet: Sheet) -> list[_SheetRow]:
    ops_of_rows = sheet.op_ids or [()] * len(sheet.rows)
    return [
        _SheetRow(partition=sheet.partition, cells=cells, op_ids=op_ids)
        for cells, op_ids in zip(sheet.rows, ops_of_rows, strict=False)
    ]


def _sheet_column(heading: str, position: int, rows: list[_SheetRow]) -> Column[_SheetRow]:
    kind: CellKind = "code"
    if all(isinstance(row.cells[position], int | float | None) for row in rows):
        kind = "bytes" if heading == "bytes" else "number"
    return Column(heading, kind, lambda row: row.cells[position])
