"""A stage as a step of the page: its status, any failure or gap, and then its panel."""

from msgspec.structs import replace

from explorer.analysis.gaps import gaps
from explorer.analysis.index import Index
from explorer.analysis.reduction import reduction_sentence
from explorer.analysis.tables.outcome import ReductionRow, reduction_rows
from explorer.record.run import Failure, Record, Stage
from explorer.views.blocks import code, folded, note, present
from explorer.views.schema import Block, FailureBlock, Step, Tone
from explorer.views.source import line_text
from explorer.views.stages import PANELS
from explorer.views.table import Column, table
from explorer.views.words import file_and_line, location, op_label

_MOST_GAPS = 5
_TONES: dict[str, Tone] = {"failed": "error", "unavailable": "warning", "interrupted": "warning"}


def status_step(stage: Stage) -> Step:
    """A step with no panel."""
    return Step(
        name=stage.stage,
        stage=stage.stage,
        status=stage.status,
        seconds=stage.seconds,
        detail=stage.description,
        reached=stage.reached,
    )


def stage_step(index: Index, stage: Stage) -> Step:
    panel = PANELS[stage.stage]
    lead = [*_result(index, stage), *_gaps(index, stage)]
    if panel.lead:
        lead.append(panel.lead(index))
    return replace(status_step(stage), lead=present(lead), tabs=present(panel.tabs(index)))


def _result(index: Index, stage: Stage) -> list[Block | None]:
    failure = index.record.failure
    if failure and failure.stage == stage.stage:
        traceback = code(failure.traceback.strip(), "text", copy=True)
        raised = code(failure.as_raised if _is_folded(failure) else "", "text", copy=True)
        return [
            _failure(index.record, failure),
            *_fewest_ops(index),
            folded("The error as it was raised", raised),
            folded("Full traceback", traceback),
        ]
    if not stage.reached:
        return [note("This stage was not reached.")]
    return [note(_status_sentence(stage), _tone(index, stage))]


def _fewest_ops(index: Index) -> list[Block | None]:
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
    """Upstream's words give way to plain ones. Those for wrong numbers are our own, and stay."""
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
    return FailureBlock(
        message=failure.explanation
        if _is_folded(failure)
        else "\n".join(filter(None, (failure.explanation, failure.as_raised))),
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
