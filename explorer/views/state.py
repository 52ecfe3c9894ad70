"""The tabs of a model with state: its steps, and what it keeps between them."""

import json

from explorer.analysis.index import Index
from explorer.analysis.tables.state import StateRow, StepRow, state_rows, step_rows
from explorer.util import units
from explorer.views.blocks import Column, note, tab, table
from explorer.views.schema import Tab
from explorer.views.words import file_and_line, has_several_methods, match_or_wrong, yes_no


def steps_tab(index: Index) -> Tab | None:
    if (calls := index.record.calls) is None:
        return None
    columns: list[Column[StepRow]] = [
        Column("step", "int", lambda row: row.step),
        Column("method", "text", lambda row: row.method, shown=has_several_methods(index)),
        Column("label", "text", lambda row: row.label),
        Column("result", "status", lambda row: match_or_wrong(row.ok) or "not compared", key=True),
        Column("largest error", "number", lambda row: row.max_abs_error, key=True),
        Column("next token", "code", lambda row: _quoted(row.token)),
        Column("eager's", "code", lambda row: _quoted(row.eager_token)),
        Column("same token", "status", lambda row: yes_no(row.same_token)),
        Column("inputs", "code", lambda row: row.inputs),
    ]
    text = "The steps ran in order, on one loaded program and on one copy of the model."
    if not calls.given:
        text += " They are the example, with its floats scaled; `calls=` takes your own."
    if calls.steps[0].token:
        text += " Each was given the token that the float model chose in eager."
    return tab("Steps", note(text), table(step_rows(index), columns))


def _quoted(token: str | None) -> str | None:
    """A token's spaces are part of it."""
    return None if token is None else json.dumps(token, ensure_ascii=False)


def state_tab(index: Index) -> Tab | None:
    rows = sorted(state_rows(index), key=lambda row: (not row.at_fault, -(row.bytes or 0)))
    several = has_several_methods(index)
    columns: list[Column[StateRow]] = [
        Column("name", "path", lambda row: row.name),
        Column("kind", "status", lambda row: row.kind),
        Column("at fault", "status", lambda row: "wrong" if row.at_fault else None, key=True),
        Column("size", "bytes", lambda row: row.bytes, key=True),
        Column("copied on a call", "bytes", lambda row: row.copied_bytes, key=True),
        Column("written at", "path", lambda row: file_and_line(row.file, row.line)),
        Column("written by", "text", lambda row: ", ".join(row.written_by)),
        Column("read by", "text", lambda row: ", ".join(row.read_by), shown=several),
        Column("one copy", "status", lambda row: yes_no(row.shared)),
    ]
    return tab("State", note(_totals(rows)), table(rows, columns, ops=lambda row: row.op_ids))


def _totals(rows: list[StateRow]) -> str:
    sizes = [row.bytes for row in rows if row.bytes is not None]
    sentences = []
    if sizes:
        sentences.append(
            f"The state is {units.size(sum(sizes))}, in {units.count(len(sizes), 'buffer')}."
        )
    if copied := sum(row.copied_bytes or 0 for row in rows):
        sentences.append(f"Up to {units.size(copied)} is copied on each call to keep it.")
    if len(sizes) < len(rows):
        sentences.append("The program keeps a frozen attribute's first value for good.")
    return " ".join(sentences)
