"""The `export` panel: the ATen graph, the inputs, the modules and the source."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from explorer.analysis.decomposition import tally
from explorer.analysis.index import Index
from explorer.analysis.tables.graph import InputRow, input_rows
from explorer.record.graph import AtenCall, quantisation_role
from explorer.util import units
from explorer.views.blocks import Column, tab, table
from explorer.views.schema import Tab
from explorer.views.source import source_listing
from explorer.views.words import file_and_line, has_several_methods, module_name, op_label


def tabs(index: Index) -> list[Tab | None]:
    """The tabs of the `export` stage."""
    return [_graph(index), _inputs(index), _modules(index), tab("Source", source_listing(index))]


def _pieces(index: Index, calls: Iterable[AtenCall]) -> list[int]:
    return [op.id for call in calls for op in index.pieces_of[call.id]]


def _graph(index: Index) -> Tab | None:
    columns: list[Column[AtenCall]] = [
        Column("#", "int", lambda call: call.id),
        Column("method", "status", lambda call: call.method, shown=has_several_methods(index)),
        Column("op", "code", lambda call: op_label(call.op)),
        Column("output", "code", lambda call: units.tensor(call.out_dtype, call.out_shape)),
        Column("module", "path", lambda call: call.site.module),
        Column("line", "path", lambda call: file_and_line(call.site.file, call.site.line)),
        Column("source", "code", lambda call: index.source_text(call.site)),
    ]
    # The `tag` panel lists the quantise calls.
    own = [c for c in index.record.aten if quantisation_role(c.op) in (None, "fused")]
    calls = table(own, columns, ops=lambda call: _pieces(index, [call]))
    return tab("ATen graph", calls)


def _inputs(index: Index) -> Tab | None:
    columns: list[Column[InputRow]] = [
        Column("method", "text", lambda row: row.method, shown=has_several_methods(index)),
        Column("input", "code", lambda row: row.name),
        Column("type", "code", lambda row: units.tensor(row.dtype, row.shape)),
        Column("dynamic axis", "int", lambda row: row.axis),
        Column("symbol", "code", lambda row: row.symbol),
        Column("example size", "int", lambda row: row.example),
        Column("minimum", "int", lambda row: row.minimum),
        Column("effective bound", "int", lambda row: row.bound),
        Column("bound set by", "text", _bound_set_by),
    ]
    return tab("Inputs", table(input_rows(index), columns))


def _bound_set_by(row: InputRow) -> str | None:
    if row.axis is None:
        return None
    return "its declared maximum" if row.declared_maximum else "the example: no maximum was given"


@dataclass(frozen=True, kw_only=True)
class _Module:
    name: str
    type: str
    calls: list[AtenCall]


def _modules(index: Index) -> Tab | None:
    by_module = defaultdict(list)
    for call in index.record.aten:
        by_module[module_name(call.site.module), call.site.module_type].append(call)
    rows = [_Module(name=name, type=kind, calls=calls) for (name, kind), calls in by_module.items()]
    columns: list[Column[_Module]] = [
        Column("module", "path", lambda row: row.name),
        Column("type", "text", lambda row: row.type),
        Column("calls", "int", lambda row: len(row.calls)),
        Column("ops", "text", lambda row: tally(call.op for call in row.calls)),
    ]
    return tab("Modules", table(rows, columns, ops=lambda row: _pieces(index, row.calls)))
