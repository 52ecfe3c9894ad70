"""The pages for results that hold many runs: a sweep, and the search of `optimize`."""

from collections.abc import Callable, Iterator

from explorer.analysis.index import Index
from explorer.analysis.optimization import TrialRow, change_of, trial_rows, verdict
from explorer.analysis.tables.sweep import SweepRow
from explorer.plots.figures.many_runs import SWEEP_AXES, sweep_figure, sweep_palette, trials_figure
from explorer.plots.style import Palette
from explorer.record.optimization import Search
from explorer.util import units
from explorer.views.blocks import Column, code, note, page_colours, plot, tab, tabbed_page, table
from explorer.views.facts import changed_need_facts, device_facts
from explorer.views.schema import Fact, Page, Stat, Summary, Tab
from explorer.views.words import recipe_name, sqnr_legend

_TRIALS_NOTE = (
    "Each trial adds fixes to the best earlier trial. Gain is its speed-up over that trial, and "
    "speed-up is over the baseline. The programs were timed in turn, with their calls interleaved."
)


def sweep_page(rows: list[SweepRow]) -> Page:
    """The page of a sweep: a table of its points, and plots of their latency."""
    plots = [
        tab(f"Latency against {axis.name}", plot(sweep_figure(rows, axis)))
        for axis in SWEEP_AXES.values()
    ]
    return tabbed_page(
        title="Sweep",
        name="Sweep",
        summary=_sweep_summary(rows),
        tabs=[_points(rows), *plots],
        colours=page_colours(sweep_palette(rows), (row.backend for row in rows)),
    )


def _sweep_summary(rows: list[SweepRow]) -> Summary:
    failed = sum(row.status != "ok" for row in rows)
    points = units.count(len(rows), "point")
    verdict = f"{failed} of {points} failed or did not finish." if failed else f"{points} finished."
    devices = dict.fromkeys(str(e.record.device) for e in rows if e.record and e.record.device)
    facts = [Fact(label="Device", text=each) for each in devices]
    return Summary(tone="warning" if failed else "plain", verdict=verdict, facts=facts)


def _points(rows: list[SweepRow]) -> Tab | None:
    columns: list[Column[SweepRow]] = [
        Column("model", "text", lambda row: row.model),
        Column("backend", "backend", lambda row: row.backend),
        Column("options", "code", lambda row: row.options),
        Column("input size", "number", lambda row: row.size),
        Column("status", "status", lambda row: row.status),
        Column("median", "ms", lambda row: row.median_ms),
        Column("eager", "ms", lambda row: row.eager_ms),
        Column("cycles (est.)", "int", lambda row: row.cycles, key=True),
        Column("SRAM (est.)", "bytes", lambda row: row.sram_bytes),
        Column("device", "text", lambda row: row.device),
        Column("ops not delegated", "int", lambda row: row.cpu_ops),
        Column("partitions", "int", lambda row: row.partitions),
        Column("file size", "bytes", lambda row: row.file_bytes),
        Column("largest error", "number", lambda row: row.max_abs_error),
        Column("detail", "text", lambda row: row.detail),
    ]
    return tab("Points", table(rows, columns))


def search_page(search: Search) -> Page:
    """The page of a search: its trials, what each fix gained, and the best lowering's code."""
    rows, said, baseline = list(trial_rows(search)), verdict(search), search.trials[0].record
    script = "" if search.best is None else search.trials[search.best].record.scripts.get("", "")
    trials = f"{units.count(len(rows) - 1, 'trial')} in {units.duration(search.seconds * 1000)}"
    summary = Summary(
        subtitle=f"{recipe_name(baseline)}; {trials}",
        tone=said.tone,
        verdict=said.text,
        stats=list(_search_stats(rows[0], rows[search.best])) if search.best else [],
        facts=list(_search_facts(search)),
    )
    tabs = [
        _trials(rows),
        tab("Latency against size", plot(trials_figure(rows, "file_bytes"))),
        tab("Latency against accuracy", plot(trials_figure(rows, "sqnr_db"))),
        tab("Code", code(script.strip(), "python", title="The best lowering", copy=True)),
    ]
    colours = page_colours(Palette(baseline))
    return tabbed_page(
        title=baseline.title, name="Search", summary=summary, tabs=tabs, colours=colours
    )


def _search_facts(search: Search) -> Iterator[Fact]:
    baseline = search.trials[0].record
    yield from device_facts(baseline)
    if search.best:
        best = Index(search.trials[search.best].record)
        yield from changed_need_facts(Index(baseline), best, "the app")


def _search_stats(before: TrialRow, after: TrialRow) -> Iterator[Stat]:
    latency = f"Latency on {'device' if before.on_device else 'host'}"
    figures = (
        (latency, before.median_ms, after.median_ms, units.duration),
        ("Cycles (estimated)", before.cycles, after.cycles, units.number),
        ("File size", before.file_bytes, after.file_bytes, units.size),
        ("Arena", before.arena_bytes, after.arena_bytes, units.size),
        ("Ops not delegated", before.cpu_ops, after.cpu_ops, units.number),
    )
    for label, old, new, written in figures:
        if new is not None:
            was = "" if old is None else f"was {written(old)}"
            yield Stat(label=label, value=written(new), note=was)


def _interval(row: TrialRow, written: Callable[[float], str] = units.number) -> str | None:
    if row.speedup_low is None or row.speedup_high is None or row.speedup_low == row.speedup_high:
        return None
    return f"{written(row.speedup_low)} to {written(row.speedup_high)}"


def _trials(rows: list[TrialRow]) -> Tab | None:
    columns: list[Column[TrialRow]] = [
        Column("fixes added", "code", lambda row: change_of(row) or "nothing"),
        Column("outcome", "status", lambda row: row.outcome, key=True),
        Column("median", "ms", lambda row: row.median_ms),
        Column("cycles (est.)", "int", lambda row: row.cycles, key=True),
        Column("gain", "number", lambda row: row.gain, key=True),
        Column("speed-up", "number", lambda row: row.speedup, key=True),
        Column("95% interval", "text", _interval, exact=lambda row: _interval(row, str)),
        Column("SQNR (dB)", "number", lambda row: row.sqnr_db),
        Column("file size", "bytes", lambda row: row.file_bytes),
        Column("arena", "bytes", lambda row: row.arena_bytes),
        Column("ops not delegated", "int", lambda row: row.cpu_ops),
        Column("note", "text", lambda row: row.detail),
    ]
    was_timed = any(row.gain for row in rows)
    has_sqnr = any(row.sqnr_db is not None for row in rows)
    return tab(
        "Trials",
        table(rows, columns),
        note(_TRIALS_NOTE) if was_timed else None,
        note(sqnr_legend()) if has_sqnr else None,
    )
