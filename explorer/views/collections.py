"""The pages for a sweep and for the eager kernel cache."""

from typing import Any

from explorer.plots import across_runs, style
from explorer.record import units
from explorer.record.eager import Entry, Trial
from explorer.views import blocks, page
from explorer.views.blocks import Block, plot, tab, table

SWEEP_PLOTS = {"file_bytes": "file size, bytes", "size": "input size"}


def _page(title: str, verdict: str, bad: bool, tabs: list[Block | None]) -> Block:
    summary: Block = {
        "subtitle": "",
        "tone": "warning" if bad else "plain",
        "verdict": verdict,
        "stats": [],
        "findings": [],
    }
    return page.frame(title, [page.lone_step(title, [], tabs)]) | {"summary": summary}


def sweep(rows: list[dict[str, Any]]) -> Block:
    names = (
        "model",
        "backend",
        "options",
        "size",
        "status",
        "cpu_ops",
        "partitions",
        "file_bytes",
        "max_abs_error",
        "median_ms",
        "eager_ms",
        "detail",
    )
    columns = (
        "model, backend:backend, options:code, size:number, status:status, CPU ops:int, "
        "partitions:int, file:bytes, largest error:number, median:ms, eager:ms, detail"
    )
    tabs = [
        tab("Points", table(columns, (([row[name] for name in names], ()) for row in rows))),
        *(
            tab(
                f"Latency against {title.partition(',')[0]}",
                plot(across_runs.latency_against(rows, column, title)),
            )
            for column, title in SWEEP_PLOTS.items()
        ),
    ]
    failed = sum(row["status"] != "ok" for row in rows)
    made = _page(
        "Sweep",
        f"{units.count(len(rows), 'point')}; {failed or 'none'} failed or did not finish.",
        bool(failed),
        tabs,
    )
    made["colours"] |= {row["backend"]: style.colour(row["backend"]) for row in rows}
    return made


def eager_cache(entries: list[Entry], trials: list[Trial]) -> Block:
    rows = (
        ((e.op, e.device, "; ".join(e.arguments), e.status, e.library_bytes, e.detail), ())
        for e in entries
    )
    sources = [
        {"ops": [], "blocks": blocks.present([blocks.code(e.source, "cpp", f"Source of {e.op}")])}
        for e in entries
    ]
    results = {True: "matches", False: "wrong", None: None}
    tried = (
        (
            (
                t.op,
                t.arguments,
                t.status,
                results[t.ok],
                t.max_abs_error,
                t.kernel_ms,
                t.eager_ms,
                t.detail,
            ),
            (),
        )
        for t in trials
    )
    tabs = [
        tab(
            "Kernels",
            table(
                "op:code, device, arguments, status:status, library:bytes, note",
                rows,
                keys="entry",
                short=True,
            ),
            {"type": "follow", "keys": "entry", "items": sources},
        )
        if entries
        else None,
        tab(
            "Compiled here",
            table(
                "op:code, arguments, status:status, against eager:status, largest error:number, "
                "kernel:ms, eager:ms, note",
                tried,
            ),
        ),
    ]
    bad = sum(entry.status != "ok" for entry in entries)
    verdict = (
        f"{units.count(len(entries), 'kernel')} of "
        f"{units.count(len({e.op for e in entries}), 'op')}"
        + (f"; {bad} cannot be loaded." if bad else ".")
    )
    return _page(
        "Eager kernel cache", verdict if entries else "The cache is empty.", bool(bad), tabs
    )
