"""The pages for a run: the whole of it, one stage, or its outline."""

from msgspec.structs import replace

from explorer.analysis.index import Index
from explorer.plots.palette import Palette
from explorer.record.bulk import without_collections
from explorer.record.run import Record, Stage
from explorer.views.blocks import code, folded, present
from explorer.views.lineage import with_ops
from explorer.views.page import backend_names, page_colours
from explorer.views.schema import Block, Page, Step, TableBlock
from explorer.views.step import stage_step, status_step
from explorer.views.summary import run_summary
from explorer.views.table import Column, NamedValue, named_values, table

_MOST_LOG_LINES = 20_000
# A page with no failure opens on the first of these that has something to show.
_MOST_TELLING = ("quantize", "codegen", "tag")


@without_collections()
def run_page(index: Index) -> Page:
    """The summary, every stage's panel and the footer."""
    record = index.record
    steps = [stage_step(index, stage) for stage in record.stages.values()]
    return replace(
        with_ops(_page(record, steps), index),
        summary=run_summary(index),
        start=_opening_step(record, steps),
        footer=_footer(record),
    )


def stage_page(index: Index, stage: str) -> Page:
    """One stage's panel, with no summary."""
    absent = Stage(stage, detail="the model is not quantised", reached=True)
    step = stage_step(index, index.record.stages.get(stage, absent))
    return with_ops(_page(index.record, [step]), index)


def run_outline(index: Index) -> Page:
    """The summary and the stages' statuses, without their panels."""
    steps = [status_step(stage) for stage in index.record.stages.values()]
    return replace(_page(index.record, steps), summary=run_summary(index))


def _page(record: Record, steps: list[Step]) -> Page:
    colours = page_colours(Palette(record), backend_names(record))
    return Page(title=record.title, steps=steps, start=steps[0].name, colours=colours)


def _opening_step(record: Record, steps: list[Step]) -> str:
    if record.failure:
        return record.failure.stage
    if record.is_bare:
        return "emit"
    with_tabs = [step.name for step in steps if step.tabs]
    for name in _MOST_TELLING:
        if name in with_tabs:
            return name
    return with_tabs[-1] if with_tabs else steps[0].name


def _footer(record: Record) -> list[Block]:
    script = code(record.scripts.get("", "").strip(), "python", copy=True)
    lines = "\n".join(record.log).split("\n", _MOST_LOG_LINES)
    if len(lines) > _MOST_LOG_LINES:
        lines[-1] = "… `run.log` has the rest."
    log = code("\n".join(lines), "text")
    return present(
        [
            folded("Options, versions and machine", _set_up(record)),
            folded("This lowering as plain ExecuTorch code", script),
            folded(f"Upstream's log ({len(record.log):,} entries)", log),
        ]
    )


def _set_up(record: Record) -> TableBlock | None:
    facts = {
        "created": record.created,
        **record.options,
        **record.versions,
        **{f"machine {name}": value for name, value in record.machine.items()},
    }
    columns: list[Column[NamedValue]] = [
        Column("name", "text", lambda row: row.name),
        Column("value", "code", lambda row: row.value),
    ]
    return table([row for row in named_values(facts.items()) if row.value], columns)
