"""The pages for a run: the whole of it, one stage, or its outline."""

from msgspec.structs import replace

from explorer.analysis.findings.errors import reduction_sentence
from explorer.analysis.gaps import gaps
from explorer.analysis.index import Index
from explorer.analysis.tables.outcome import (
    ExperimentRow,
    ReductionRow,
    experiment_rows,
    reduction_rows,
)
from explorer.plots.style import Palette
from explorer.record.run import Failure, Record, Stage
from explorer.util.collector import without_collections
from explorer.views.blocks import (
    Column,
    NamedValue,
    backend_names,
    code,
    folded,
    named_values,
    note,
    page_colours,
    present,
    table,
)
from explorer.views.lineage import with_ops
from explorer.views.schema import Block, FailureBlock, Page, StageView, TableBlock, Tone
from explorer.views.source import line_text
from explorer.views.stages import PANELS
from explorer.views.summary import finding_cards, run_summary
from explorer.views.words import file_and_line, location, op_label

_MOST_GAPS = 5
_TONES: dict[str, Tone] = {"failed": "error", "unavailable": "warning", "interrupted": "warning"}
_MOST_LOG_LINES = 20_000
# A page with no failure opens on the first of these that has something to show.
_OPENING_STAGES = ("quantize", "codegen", "tag")


def _status_view(stage: Stage) -> StageView:
    """A stage's status, without its panel."""
    return StageView(
        name=stage.stage,
        stage=stage.stage,
        status=stage.status,
        seconds=stage.seconds,
        detail=stage.description,
        reached=stage.reached,
    )


def _stage_view(index: Index, stage: Stage) -> StageView:
    panel = PANELS[stage.stage]
    lead = [*_result(index, stage), *_gaps(index, stage)]
    if panel.lead:
        lead.append(panel.lead(index))
    return replace(_status_view(stage), lead=present(lead), tabs=present(panel.tabs(index)))


def _result(index: Index, stage: Stage) -> list[Block | None]:
    failure = index.record.failure
    if failure and failure.stage == stage.stage:
        traceback = code(failure.traceback.strip(), "text", copy=True)
        raised = code(failure.message if _is_folded(failure) else "", "text", copy=True)
        return [
            _failure(index.record, failure),
            *_reduced_ops(index),
            *_experiments(index),
            folded("The error as it was raised", raised),
            folded("Full traceback", traceback),
        ]
    if not stage.reached:
        why = f", since {failure.stage} failed: {failure.headline}" if failure else "."
        return [note(f"This stage was not reached{why}")]
    return [note(_status_sentence(stage), _tone(index, stage))]


def _reduced_ops(index: Index) -> list[Block | None]:
    record = index.record
    columns: list[Column[ReductionRow]] = [
        Column("op", "code", lambda row: op_label(row.op)),
        Column("line", "path", lambda row: location(row.site)),
        Column("code", "code", lambda row: line_text(record, row.file, row.line)),
    ]
    return [
        note(reduction_sentence(record, names_ops=False)),
        table(reduction_rows(index), columns, ops=lambda row: row.op_ids, short=True),
    ]


def _experiments(index: Index) -> list[Block | None]:
    columns: list[Column[ExperimentRow]] = [
        Column("change", "code", lambda row: row.change),
        Column("tried on", "text", lambda row: row.tried_on),
        Column("outcome", "text", lambda row: row.outcome),
    ]
    rows = list(experiment_rows(index))
    lead = "These changes were tried on the failure." if rows else ""
    return [note(lead), table(rows, columns, short=True)]


def _status_sentence(stage: Stage) -> str:
    text = stage.description
    if stage.status != "ok":
        text = f"{stage.status.capitalize()}: {text}"
    return f"{text.rstrip('.')}." if text else ""


def _tone(index: Index, stage: Stage) -> Tone:
    if stage.stage == "benchmark" and index.timed_wrong_outputs:
        return "warning"
    return _TONES.get(stage.status, "plain")


def _is_folded(failure: Failure) -> bool:
    """Whether the raised error is folded away, with our explanation shown in its place.

    The message for wrong numbers is our own, so it is never folded.
    """
    return bool(failure.explanation) and failure.kind == "error"


def _failure(record: Record, failure: Failure) -> FailureBlock:
    facts = {
        "step": failure.step,
        "partition": failure.partition,
        "op": failure.op,
        "module": failure.module,
    }
    if line := file_and_line(failure.file, failure.line):
        facts["line"] = f"{line}   {line_text(record, failure.file, failure.line)}"
    for name, at in (("raised at", failure.raised_at), ("called from", failure.called_from)):
        if at:
            facts[name] = f"{at.describe()}   {line_text(record, at.file, at.line)}"
    return FailureBlock(
        message=failure.explanation
        if _is_folded(failure)
        else "\n".join(filter(None, (failure.explanation, failure.message))),
        facts=[(name, value) for name, value in facts.items() if value],
        ops=[] if failure.op_id is None else [failure.op_id],
    )


def _gaps(index: Index, stage: Stage) -> list[Block | None]:
    own = [gap for gap in gaps(index) if gap.stage == stage.stage]
    tracebacks = "\n".join(gap.traceback for gap in own[:_MOST_GAPS]).strip()
    return [
        *(note(str(gap), "warning") for gap in own[:_MOST_GAPS]),
        folded("The explorer's own traceback", code(tracebacks, "text", copy=True)),
    ]


@without_collections()
def run_page(index: Index) -> Page:
    """The summary, every stage's panel and the footer."""
    record = index.record
    views = [_stage_view(index, stage) for stage in record.stages.values()]
    return replace(
        with_ops(_page(record, views), index),
        summary=run_summary(index),
        start=_opening_stage(record, views),
        footer=_footer(record),
    )


def stage_page(index: Index, stage: str) -> Page:
    """One stage's panel, with no summary."""
    absent = Stage(stage, detail="the model is not quantised", reached=True)
    view = _stage_view(index, index.record.stages.get(stage, absent))
    return replace(with_ops(_page(index.record, [view]), index), findings=finding_cards(index))


def run_outline(index: Index) -> Page:
    """The summary and the stages' statuses, without their panels."""
    views = [_status_view(stage) for stage in index.record.stages.values()]
    return replace(_page(index.record, views), summary=run_summary(index))


def _page(record: Record, views: list[StageView]) -> Page:
    colours = page_colours(Palette(record), backend_names(record))
    return Page(title=record.title, steps=views, start=views[0].name, colours=colours)


def _opening_stage(record: Record, views: list[StageView]) -> str:
    if record.failure:
        return record.failure.stage
    if record.is_bare:
        return "emit"
    with_tabs = [view.name for view in views if view.tabs]
    for name in _OPENING_STAGES:
        if name in with_tabs:
            return name
    return with_tabs[-1] if with_tabs else views[0].name


def _footer(record: Record) -> list[Block]:
    script = code(record.scripts.get("", "").strip(), "python", copy=True)
    lines = "\n".join(record.log).split("\n", _MOST_LOG_LINES)
    if len(lines) > _MOST_LOG_LINES:
        lines[-1] = "… `run.log` has the rest."
    log = code("\n".join(lines), "text")
    where = ", machine and device" if record.device else " and machine"
    return present(
        [
            folded(f"Options, versions{where}", _environment(record)),
            folded("This lowering as plain ExecuTorch code", script),
            folded(f"Log of torch and ExecuTorch ({len(record.log):,} entries)", log),
        ]
    )


def _environment(record: Record) -> TableBlock | None:
    facts = {
        "created": record.created,
        **record.options,
        "shortcuts": record.shortcuts_text,
        **record.environment,
    }
    columns: list[Column[NamedValue]] = [
        Column("name", "text", lambda row: row.name),
        Column("value", "code", lambda row: row.value),
    ]
    return table([row for row in named_values(facts.items()) if row.value], columns)
