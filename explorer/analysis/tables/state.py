"""The tables of a model with state: what it keeps, each step of a sequence, and its text."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import Struct

from explorer.analysis.index import Index
from explorer.analysis.state import buffers
from explorer.analysis.tables.rows import row_from, run_table


@dataclass(frozen=True, kw_only=True)
class StateRow:
    """A mutated buffer or a frozen attribute.

    `shared` is null unless several methods have the buffer. See docs/state.md.
    """

    name: str
    kind: str
    bytes: int | None
    written_by: list[str]
    read_by: list[str]
    shared: bool | None
    copied_bytes: int | None
    op_ids: list[int]
    file: str | None
    line: int | None
    at_fault: bool


@run_table("state", StateRow)
def state_rows(index: Index) -> Iterator[StateRow]:
    """The rows of `run.state`."""
    record = index.record
    at_fault = record.calls.at_fault if record.calls else ()
    apart = {holders[0].state for holders in record.unshared_state()}
    for buffer in buffers(index):
        site = record.site_of_writers(buffer.writers)
        is_in_several = len({each.method for each in buffer.holders}) > 1 and record.program
        yield StateRow(
            name=buffer.name,
            kind="buffer",
            bytes=buffer.bytes,
            written_by=[each.method for each in buffer.writers],
            read_by=[each.method for each in buffer.holders if each.op_ids],
            shared=buffer.holders[0].state not in apart if is_in_several else None,
            copied_bytes=buffer.most_copied,
            op_ids=list(buffer.op_ids),
            file=site.file,
            line=site.line,
            at_fault=buffer.name in at_fault,
        )
    methods = sorted({each.method for each in record.calls.steps}) if record.calls else []
    for attribute in record.calls.attributes if record.calls else ():
        yield StateRow(
            name=attribute.name,
            kind="frozen attribute",
            bytes=None,
            written_by=methods if len(methods) == 1 else [],
            read_by=[],
            shared=None,
            copied_bytes=None,
            op_ids=[],
            file=attribute.file,
            line=attribute.line,
            at_fault=attribute.name in at_fault,
        )


class StepRow(Struct, frozen=True, kw_only=True):
    """One step of a sequence.

    `ok` is null if the step was not compared, as after a wrong step. See docs/state.md.
    """

    step: int
    method: str
    label: str | None
    inputs: str
    ok: bool | None
    max_abs_error: float | None
    token: str | None
    eager_token: str | None
    same_token: bool | None


@run_table("steps", StepRow)
def step_rows(index: Index) -> Iterator[StepRow]:
    """The rows of `run.steps`."""
    calls = index.record.calls
    for number, step in enumerate(calls.steps if calls else ()):
        checks = [each for each in (*index.step_checks, *index.own_checks) if each.step == number]
        verdicts = {check.ok for check in checks}
        errors = [check.max_abs_error for check in checks if check.max_abs_error is not None]
        ours, eagers = step.token, step.eager_token
        yield row_from(
            StepRow,
            step,
            step=number,
            ok=False if False in verdicts else verdicts == {True} or None,
            max_abs_error=max(errors, default=None),
            token=ours.text if ours else None,
            eager_token=eagers.text if eagers else None,
            same_token=ours.id == eagers.id if ours and eagers else None,
        )


class TextRow(Struct, frozen=True, kw_only=True):
    """A text that follows the prompt, and what wrote it.

    `writer` is `TextLLMRunner`, `the program` or `the float model`. See docs/hugging-face.md.
    """

    writer: str
    prompt: str
    text: str


@run_table("texts", TextRow)
def text_rows(index: Index) -> Iterator[TextRow]:
    """The rows of `run.texts`."""
    if (found := index.record.text) is None:
        return
    if found.text is not None:
        writer = "TextLLMRunner" if found.by_runner else "the program"
        yield TextRow(writer=writer, prompt=found.prompt, text=found.text)
    yield TextRow(writer="the float model", prompt=found.prompt, text=found.eager_text)


class TokenTimeRow(Struct, frozen=True, kw_only=True):
    """The time of one decode step, at a position in the cache."""

    position: int
    median_ms: float
    tokens_per_second: float


@run_table("token_times", TokenTimeRow)
def token_time_rows(index: Index) -> Iterator[TokenTimeRow]:
    """The rows of `run.token_times`."""
    for each in (each for each in index.record.token_times if each.ms > 0):
        yield TokenTimeRow(
            position=each.position, median_ms=each.ms, tokens_per_second=1000 / each.ms
        )
