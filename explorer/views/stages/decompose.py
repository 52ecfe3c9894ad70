"""The `decompose` panel: what each ATen op became, and what decided that."""

from collections import defaultdict

from msgspec import Struct

from explorer.analysis.decomposition import tally
from explorer.analysis.index import Index
from explorer.analysis.tables.graph import DecompositionRow, decomposition_rows
from explorer.plots.figures.lowering import flow_figure
from explorer.views.blocks import Column, note, plot, tab, table
from explorer.views.pass_list import pass_list
from explorer.views.schema import Tab
from explorer.views.words import count_by_place, location, op_label, places_text


class _Route(Struct, frozen=True, kw_only=True):
    """How a call was decomposed, in the page's words. Calls with equal routes can share a row."""

    op: str
    decision: str
    decided_by: str | None
    into: str
    backend_into: str
    inductor_into: str


class _Calls(Struct, frozen=True, kw_only=True):
    """One or more ATen calls that were decomposed in the same way."""

    route: _Route
    rows: list[DecompositionRow]
    op_ids: list[int]
    places: dict[str, int]

    @property
    def first(self) -> DecompositionRow:
        return self.rows[0]


def _calls(index: Index, route: _Route, rows: list[DecompositionRow]) -> _Calls:
    op_ids = [op_id for row in rows for op_id in row.op_ids]
    places = count_by_place(index, op_ids)
    return _Calls(route=route, rows=rows, op_ids=op_ids, places=places)


def tabs(index: Index) -> list[Tab | None]:
    """The tabs of the `decompose` stage."""
    single_calls = [_calls(index, _route(row), [row]) for row in decomposition_rows(index)]
    return [
        _by_op(index, single_calls),
        _flow(index),
        _every_call(single_calls),
        tab("Edge passes", pass_list(index, "decompose")),
    ]


def _route(row: DecompositionRow) -> _Route:
    into, backend_into = tally(row.into), tally(row.backend_into)
    return _Route(
        op=op_label(row.origin_op),
        decision=row.decision,
        decided_by=row.note or row.decided_by,
        into=into,
        backend_into="" if backend_into == into else backend_into,
        inductor_into=tally(row.inductor_into),
    )


def _by_op(index: Index, single_calls: list[_Calls]) -> Tab | None:
    by_route = defaultdict(list)
    for call in single_calls:
        by_route[call.route].append(call.first)
    groups = [_calls(index, route, rows) for route, rows in by_route.items()]
    groups.sort(key=lambda calls: -len(calls.first.op_ids))
    columns: list[Column[_Calls]] = [
        Column("ATen op", "code", lambda calls: calls.route.op),
        Column("calls", "int", lambda calls: len(calls.rows)),
        *_route_columns(),
    ]
    return tab("By op", table(groups, columns, ops=lambda calls: calls.op_ids))


def _flow(index: Index) -> Tab | None:
    return tab(
        "Flow",
        note("The ATen ops that decompose into the most edge ops, and where those run."),
        plot(flow_figure(index)),
    )


def _every_call(single_calls: list[_Calls]) -> Tab | None:
    columns: list[Column[_Calls]] = [
        Column("#", "int", lambda call: call.first.origin),
        Column("ATen op", "code", lambda call: call.route.op),
        Column("line", "path", lambda call: location(call.first.site)),
        *_route_columns(),
    ]
    return tab("Every call", table(single_calls, columns, ops=lambda call: call.op_ids))


def _route_columns() -> list[Column[_Calls]]:
    return [
        Column("decision", "status", lambda calls: calls.route.decision),
        Column(
            "backend",
            "backend",
            lambda calls: places_text(calls.places),
            key=True,
            tags=lambda calls: list(calls.places),
        ),
        Column("edge ops", "text", lambda calls: calls.route.into),
        Column("decided by", "text", lambda calls: calls.route.decided_by),
        Column(
            "after the backend's decompositions", "text", lambda calls: calls.route.backend_into
        ),
        Column("after Inductor", "text", lambda calls: calls.route.inductor_into),
    ]
