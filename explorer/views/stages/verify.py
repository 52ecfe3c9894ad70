"""The `verify` panel: each output against eager, and the search for the first wrong op."""

from explorer.analysis.index import Index
from explorer.analysis.tables.measurements import (
    GeneratedRow,
    NumericsRow,
    generated_rows,
    numerics_rows,
)
from explorer.plots.figures.errors import errors_figure
from explorer.record.measurements import Probe
from explorer.record.run import STATE_CAUSES
from explorer.views.blocks import Column, note, plot, tab, table
from explorer.views.schema import Tab
from explorer.views.stages.quantize import accuracy_tab
from explorer.views.state import state_tab, steps_tab
from explorer.views.words import has_several_methods, location, match_or_wrong, op_label

_HOW_SEARCHED = {
    "probe": "Each op's result was exposed and compared with eager.",
    "bisect": "The graph was cut short at these ops.",
}
_SIMULATED = (
    "Simulated rows ran each delegate's graph in eager, after its backend's passes. They cannot "
    "see shaders or serialisation. The pass list in preprocess has the error after each pass."
)
_GENERATED = (
    "The explorer made these up, to look beyond the example. In Python, "
    "run.generated_input(number) gives one."
)


def tabs(index: Index) -> list[Tab | None]:
    single = [_outputs(index), accuracy_tab(index), _generated(index)]
    across, failure = [steps_tab(index), state_tab(index)], index.record.failure
    is_one_call_wrong = failure and failure.cause not in STATE_CAUSES
    ordered = [*single, *across] if is_one_call_wrong or not across[0] else [*across, *single]
    return [*ordered, _error_along_the_graph(index)]


def _outputs(index: Index) -> Tab | None:
    columns: list[Column[NumericsRow]] = [
        Column("method", "text", lambda row: row.method, shown=has_several_methods(index)),
        Column("input", "text", _input),
        Column(
            "program", "backend", lambda row: row.contender, key=bool(index.record.simulated_checks)
        ),
        Column("output", "int", lambda row: None if row.mutated_input else row.output),
        Column("mutated input", "code", lambda row: row.mutated_input),
        Column("result", "status", _result, key=True),
        Column("largest error", "number", lambda row: row.max_abs_error, key=True),
        Column("SQNR (dB)", "number", lambda row: row.sqnr_db),
        Column("NaN mismatches", "int", lambda row: row.nan_mismatches or None),
        Column("tolerance", "text", lambda row: row.tolerance),
        Column("note", "text", _note),
    ]
    return tab(
        "Outputs",
        note(_SIMULATED if index.record.simulated_checks else ""),
        table(numerics_rows(index), columns),
    )


def _note(row: NumericsRow) -> str:
    proves_nothing = row.vacuous and f"{row.vacuous}, which proves nothing"
    return "; ".join(filter(None, (row.detail, proves_nothing)))


def _generated(index: Index) -> Tab | None:
    columns: list[Column[GeneratedRow]] = [
        Column("method", "text", lambda row: row.method, shown=has_several_methods(index)),
        Column("input", "int", lambda row: row.input),
        Column("tries", "code", lambda row: row.purpose, key=True),
        Column("result", "status", lambda row: match_or_wrong(row.ok) or "skipped", key=True),
        Column("SQNR (dB)", "number", lambda row: row.sqnr_db),
        Column("made of", "text", lambda row: row.values),
        Column("note", "text", lambda row: row.detail),
    ]
    rows = table(generated_rows(index), columns)
    return tab("Generated inputs", note(_GENERATED), rows) if rows else None


def _input(row: NumericsRow) -> str:
    if row.step is not None:
        return f"step {row.step}"
    if row.generated:
        return f"generated {row.input}"
    return f"check input {row.input}" if row.input else "example"


def _result(row: NumericsRow) -> str:
    if not row.ran:
        return "failed"
    return match_or_wrong(row.ok) or "not compared"


def _error_along_the_graph(index: Index) -> Tab | None:
    divergence, ops = index.record.divergence, index.record.ops
    if divergence is None:
        return None
    columns: list[Column[Probe]] = [
        Column("#", "int", lambda probe: probe.op_id),
        Column("op", "code", lambda probe: op_label(ops[probe.op_id].op)),
        Column("line", "path", lambda probe: location(ops[probe.op_id].site)),
        Column("runs on", "backend", lambda probe: index.place(probe.op_id)),
        Column("result", "status", lambda probe: match_or_wrong(probe.ok)),
        Column("largest error", "number", lambda probe: probe.max_abs_error),
    ]
    return tab(
        "Error along the graph",
        note(_HOW_SEARCHED.get(divergence.how, "")),
        plot(errors_figure(index)),
        table(divergence.probes, columns, ops=lambda probe: (probe.op_id,), short=True),
    )
