"""The page for a comparison. Selecting a row selects its ops in run b."""

from typing import Any

from explorer.analysis.comparison import Difference
from explorer.analysis.index import Index
from explorer.plots import across_runs, style
from explorer.record import units
from explorer.record.graph import short_path
from explorer.views import page
from explorer.views.blocks import Block, Row, note, op_label, plot, tab, table

_TONES = {"better": "good", "worse": "error", "mixed": "warning", "same": "plain"}
_NAMES = {
    "median_ms": "latency", "cpu_ops": "ops on the CPU", "file_bytes": "file size",
    "arena_bytes": "arena", "max_abs_error": "largest error",
}  # fmt: skip


def name_of(index: Index) -> str:
    record = index.record
    return f"{record.title} on {record.contender}" + "".join(
        f", with {fix}" for fix in record.fixes
    )


def figure_rows(difference: Difference) -> list[Row]:
    def shown(figure: str, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or "not known"
        return (
            units.size(value)
            if "bytes" in figure
            else units.duration(value)
            if "_ms" in figure
            else f"{value:.3g}"
            if "error" in figure
            else f"{value:,}"
        )

    return [
        ((_NAMES.get(figure, figure), shown(figure, a), shown(figure, b), text, change), ())
        for figure, a, b, change, text in difference.summary()
        if (a, b) != (None, None)
    ]


def of(difference: Difference, *, brief: bool = False) -> Block:
    """`brief` is for showing above run b's own page, which has the detail pane."""
    ops = [
        (
            (
                op_label(op),
                module,
                file and f"{short_path(file)}:{line}",
                change,
                *rest[:2],
                *((None, None) if rest[2] == rest[3] else rest[2:4]),
                *rest[4:6],
            ),
            rest[-1],
        )
        for op, _, module, file, line, change, *rest in difference.ops()
    ]
    changed = [row for row in ops if row[0][3] != "same"]
    columns = (
        "ATen op:code, module, line, change:status, on (a):backend, on (b):backend, into (a), "
        "into (b), time (a):ms, time (b):ms"
    )
    members = {partition.id: partition.op_ids for partition in difference.b.record.partitions}
    partitions = ((row, members.get(row[3], ())) for row in difference.partitions())
    timings = (
        ((m, a, b, f"{gain:.3g}x (95% interval {low:.3g} to {high:.3g})", remark), ())
        for m, a, b, gain, low, high, _, _, remark in difference.timings()
    )
    tabs = [
        tab(
            "Summary",
            table("figure, a, b, change, b is:status", figure_rows(difference)),
            table(
                "option:code, a:code, b:code",
                ((row, ()) for row in difference.options()),
                "What differs in the set-up",
            ),
        ),
        tab(f"Changed ops ({len(changed):,})", table(columns, changed, short=brief)),
        tab("All ops", table(columns, ops)),
        tab(
            "Partitions",
            note("Two partitions are the same if they hold pieces of the same ATen calls."),
            table(
                "change:status, backend:backend, a, b, holds, time (a):ms, time (b):ms", partitions
            ),
        ),
        tab(
            "Kernels",
            table(
                "change:status, kind:status, computes, a:code, b:code, time (a):ms, time (b):ms",
                ((row, ()) for row in difference.kernels()),
            ),
        ),
        tab(
            "Time",
            table("method, median (a):ms, median (b):ms, speed-up of b, note", timings),
            plot(across_runs.time_changes(difference)),
        ),
    ]
    if brief:
        # With nothing timed, what matters is which ops moved.
        tabs = tabs[:2] if difference.b.record.timings else tabs[1::-1]
    made = page.frame(
        "Before and after" if brief else "Comparison",
        [page.lone_step("comparison", [], tabs)],
        None if brief else difference.b,
    )
    made["opCount"] = len(difference.b.record.ops)
    made["colours"] |= {
        name: style.colour(name)
        for name in (*difference.a.record.backends, *difference.b.record.backends)
    }
    subtitle = f"a: {name_of(difference.a)}. b: {name_of(difference.b)}."
    return made | {
        "summary": {
            "subtitle": subtitle,
            "tone": _TONES[difference.outcome],
            "verdict": difference.verdict(),
            "stats": [],
            "findings": [],
        }
    }
