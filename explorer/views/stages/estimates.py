"""The tabs of a compiler's estimates for an NPU, in the `codegen` panel."""

from explorer.analysis import estimates
from explorer.analysis.estimates import Group
from explorer.analysis.index import Index
from explorer.analysis.tables.compiling import EstimateRow, estimate_rows
from explorer.plots.figures.breakdown import MEASURES, breakdown_figure
from explorer.util import units
from explorer.views.blocks import Column, choice, note, plot, tab, table
from explorer.views.schema import Tab, TableBlock
from explorer.views.source import line_text
from explorer.views.words import file_and_line, location, op_label


def tabs(index: Index) -> list[Tab | None]:
    """Cycles, SRAM and flash: by line, module, op and layer, and as a treemap."""
    if not index.record.estimates:
        return []
    groups = (tab(f"By {by}", _grouped(index, by)) for by in ("line", "module", "op"))
    return [
        tab(
            "Cycles and memory",
            note(_basis(index)),
            choice("Group", *groups, tab("In running order", _layers(index))),
        ),
        tab("Breakdown", plot(breakdown_figure(index, MEASURES["cycles"]))),
    ]


def _basis(index: Index) -> str:
    first, left_out = index.record.estimates[0], estimates.what_is_left_out(index)
    target = f"{first.target} at {units.number(first.clock_hz / 1e6)} MHz"
    return (
        f"Estimated by {first.tool} for {target}{', ' if left_out else ''}{left_out}. Nothing was "
        "measured. SRAM is all that is in use while a layer runs. Flash is a layer's weights, "
        "without their scales and biases."
    )


def _grouped(index: Index, by: str) -> TableBlock | None:
    record = index.record
    whole = max(1, sum(each.cycles for each in record.estimates))

    def module(row: Group) -> str:
        return row.op.site.module or "(top module)" if row.op else "not tied to an op"

    def line(row: Group) -> str | None:
        return location(row.op.site) if row.op else "not tied to an op"

    def source(row: Group) -> str | None:
        return line_text(record, row.op.site.file, row.op.site.line) if row.op else None

    columns: list[Column[Group]] = [
        Column("op", "code", lambda row: op_label(row.op.op) if row.op else None, shown=by == "op"),
        Column("module", "path", module, shown=by == "module"),
        Column("line", "path", line, shown=by != "module"),
        Column("cycles", "int", lambda row: row.cycles, key=True),
        Column("share", "percent", lambda row: row.cycles / whole, key=True),
        Column("SRAM", "bytes", lambda row: row.sram_bytes, key=True),
        Column("flash", "bytes", lambda row: row.flash_bytes, key=True),
        Column("code", "code", source, shown=by == "line"),
        Column("module", "path", module, shown=by == "op"),
    ]
    return table(estimates.grouped(index, by), columns, ops=lambda row: row.op_ids)


def _layers(index: Index) -> TableBlock | None:
    several = len(index.record.estimates) > 1
    columns: list[Column[EstimateRow]] = [
        Column("partition", "text", lambda row: row.partition, shown=several),
        Column("layer", "code", lambda row: row.layer),
        Column("line", "path", lambda row: file_and_line(row.file, row.line)),
        Column("cycles", "int", lambda row: row.cycles, key=True),
        Column("SRAM", "bytes", lambda row: row.sram_bytes, key=True),
        Column("flash", "bytes", lambda row: row.flash_bytes, key=True),
        Column("spilled", "bytes", lambda row: row.spilled_bytes or None),
        Column("multiply-adds", "int", lambda row: row.macs),
        Column("module", "path", lambda row: row.module),
    ]
    return table(estimate_rows(index), columns, ops=lambda row: row.op_ids)
