"""The page for a sweep."""

from explorer.analysis.tables.sweep import SweepRow
from explorer.plots.figures.many_runs import SWEEP_AXES, sweep_figure, sweep_palette
from explorer.util import units
from explorer.views.blocks import Column, plot, tab, table
from explorer.views.page import page_colours, tabbed_page
from explorer.views.schema import Page, Summary, Tab


def sweep_page(rows: list[SweepRow]) -> Page:
    plots = [
        tab(f"Latency against {axis.name}", plot(sweep_figure(rows, axis)))
        for axis in SWEEP_AXES.values()
    ]
    return tabbed_page(
        title="Sweep",
        step="Sweep",
        summary=_summary(rows),
        tabs=[_points(rows), *plots],
        colours=page_colours(sweep_palette(rows), (row.backend for row in rows)),
    )


def _summary(rows: list[SweepRow]) -> Summary:
    failed = sum(row.status != "ok" for row in rows)
    points = units.count(len(rows), "point")
    verdict = f"{failed} of {points} failed or did not finish." if failed else f"{points} finished."
    return Summary(tone="warning" if failed else "plain", verdict=verdict)


def _points(rows: list[SweepRow]) -> Tab | None:
    columns: list[Column[SweepRow]] = [
        Column("model", "text", lambda row: row.model),
        Column("backend", "backend", lambda row: row.backend),
        Column("options", "code", lambda row: row.options),
        Column("size", "number", lambda row: row.size),
        Column("status", "status", lambda row: row.status),
        Column("median", "ms", lambda row: row.median_ms),
        Column("eager", "ms", lambda row: row.eager_ms),
        Column("CPU ops", "int", lambda row: row.cpu_ops),
        Column("partitions", "int", lambda row: row.partitions),
        Column("file", "bytes", lambda row: row.file_bytes),
        Column("largest error", "number", lambda row: row.max_abs_error),
        Column("detail", "text", lambda row: row.detail),
    ]
    return tab("Points", table(rows, columns))
