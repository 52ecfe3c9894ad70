"""The page for the eager kernel cache."""

from explorer.analysis.tables.compiling import EntryRow
from explorer.plots.style import Palette
from explorer.record.eager import CompileResult
from explorer.util import units
from explorer.views.blocks import Column, code, page_colours, present, tab, tabbed_page, table
from explorer.views.schema import FollowBlock, FollowItem, Page, Summary, Tab
from explorer.views.words import match_or_wrong

_TITLE = "Eager kernel cache"


def eager_cache_page(entries: list[EntryRow], trials: list[CompileResult]) -> Page:
    """The page of the cached kernels, and of the attempts to compile more."""
    return tabbed_page(
        title=_TITLE,
        name=_TITLE,
        summary=_summary(entries),
        tabs=[_trials(trials), _kernels(entries)],
        colours=page_colours(Palette()),
    )


def _summary(entries: list[EntryRow]) -> Summary:
    if not entries:
        return Summary(tone="plain", verdict="The cache is empty.")
    ops = {entry.op for entry in entries}
    held = f"{units.count(len(entries), 'kernel')} for {units.count(len(ops), 'op')}"
    if broken := sum(entry.status != "ok" for entry in entries):
        return Summary(tone="warning", verdict=f"{held}; {broken} cannot be used.")
    return Summary(tone="plain", verdict=f"{held}.")


def _kernels(entries: list[EntryRow]) -> Tab | None:
    if not entries:
        return None
    columns: list[Column[EntryRow]] = [
        Column("op", "code", lambda row: row.op),
        Column("status", "status", lambda row: row.status, key=True),
        Column("device", "text", lambda row: row.device),
        Column("arguments", "text", lambda row: "; ".join(row.arguments)),
        Column("library size", "bytes", lambda row: row.library_bytes),
        Column("note", "text", lambda row: row.detail),
    ]
    sources = [
        FollowItem(ops=(), blocks=present([code(row.source, "cpp", title=f"Source of {row.op}")]))
        for row in entries
    ]
    return tab(
        "Kernels",
        table(entries, columns, keys="kernel", short=True),
        FollowBlock(
            keys="kernel", items=sources, first=0, first_label="The first kernel", unrelated=""
        ),
    )


def _trials(trials: list[CompileResult]) -> Tab | None:
    columns: list[Column[CompileResult]] = [
        Column("op", "code", lambda row: row.op),
        Column("status", "status", lambda row: row.status, key=True),
        Column("kernel time", "ms", lambda row: row.kernel_ms),
        Column("eager time", "ms", lambda row: row.eager_ms),
        Column("against eager", "status", lambda row: match_or_wrong(row.ok)),
        Column("arguments", "text", lambda row: row.arguments),
        Column("options", "code", lambda row: row.options),
        Column("largest error", "number", lambda row: row.max_abs_error),
        Column("note", "text", lambda row: row.detail),
    ]
    return tab("Compile attempts", table(trials, columns))
