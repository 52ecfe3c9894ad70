"""The `verify` panel: outputs and state against eager, and the search for the first wrong op."""

import json
import textwrap

from explorer.analysis.index import Index
from explorer.analysis.tables.measurements import (
    GeneratedRow,
    NumericsRow,
    generated_rows,
    numerics_rows,
)
from explorer.analysis.tables.state import StateRow, StepRow, state_rows, step_rows, text_rows
from explorer.plots.figures.errors import errors_figure
from explorer.plots.style import place_label
from explorer.record.measurements import Probe
from explorer.record.run import STATE_CAUSES, Record
from explorer.util import units
from explorer.views.blocks import Column, code, note, plot, present, tab, table
from explorer.views.schema import Block, CodeBlock, NoteBlock, PanesBlock, Tab
from explorer.views.stages.quantize import accuracy_tab
from explorer.views.words import (
    file_and_line,
    has_several_methods,
    location,
    match_or_wrong,
    op_label,
    sqnr_legend,
    yes_no,
)

_TEXT_WIDTH = 44
_HOW_SEARCHED = {
    "probe": "Each op's output was made an output of the program, and compared with eager.",
    "bisect": "The graph was cut off after each of these ops, run, and compared with eager.",
}
_SIMULATED = (
    "Simulated rows come from running each delegate's graph in eager, after its backend's passes. "
    "They do not check shaders or serialisation. The preprocess stage shows the error after each "
    "pass."
)
_ROUNDED = (
    "Simulated rows come from running the model's own ops in eager, with values rounded to float16 "
    "where the backend computes in that. They estimate the loss, and do not check the backend."
)
_GENERATED = (
    "The explorer generated these inputs, to test values and sizes that the example does not. "
    "In Python, run.generated_input(number) returns one."
)
_TWO_REFERENCES = (
    " Outputs are checked against the quantised model in eager, which tests the lowering. Tokens "
    "are checked against the float model's, which shows what quantising changed."
)
_SQNR = (
    f"{sqnr_legend()} Here the noise is any difference from eager. The tolerance decides whether "
    "an output matches."
)


def tabs(index: Index) -> list[Tab | None]:
    """The tabs of the `verify` stage. A sequence of calls leads, unless a single call is wrong."""
    single = [_outputs(index), accuracy_tab(index), _generated(index)]
    steps, failure = _steps(index), index.record.failure
    across = [_text(index), steps, state_tab(index)]
    is_one_call_wrong = failure and failure.cause not in STATE_CAUSES
    ordered = [*single, *across] if is_one_call_wrong or not steps else [*across, *single]
    return [*ordered, _error_along_the_graph(index)]


def _outputs(index: Index) -> Tab | None:
    columns: list[Column[NumericsRow]] = [
        Column("method", "text", lambda row: row.method, shown=has_several_methods(index)),
        Column("input", "text", _input),
        Column(
            "program", "backend", lambda row: row.contender, key=bool(index.record.simulated_checks)
        ),
        Column("output", "int", lambda row: None if row.mutated_input else row.output),
        Column("mutated input", "code", lambda row: row.mutated_input),
        Column("result", "status", _result, key=True),
        Column("largest error", "number", lambda row: row.max_abs_error, key=True),
        Column("SQNR (dB)", "number", lambda row: row.sqnr_db),
        Column("NaN mismatches", "int", lambda row: row.nan_mismatches or None),
        Column("tolerance", "text", lambda row: row.tolerance),
        Column("note", "text", _note),
    ]
    rows = list(numerics_rows(index))
    return tab(
        "Outputs",
        note(_how_simulated(index.record)),
        _sqnr_note(rows),
        table(rows, columns),
    )


def _how_simulated(record: Record) -> str:
    if not (record.replay and record.replay.checks):
        return ""
    if model := record.replay.reference_model:
        return (
            f"Simulated rows come from running each delegate in {model}, and the other ops in "
            "eager. They check the backend's passes, but not the code that is compiled from them."
        )
    return _SIMULATED if record.replay.passes else _ROUNDED


def _sqnr_note(rows: list[NumericsRow] | list[GeneratedRow]) -> NoteBlock | None:
    return note(_SQNR) if any(row.sqnr_db is not None for row in rows) else None


def _note(row: NumericsRow) -> str:
    proves_nothing = row.vacuous and f"{row.vacuous}, which proves nothing"
    return "; ".join(filter(None, (row.detail, proves_nothing)))


def _generated(index: Index) -> Tab | None:
    columns: list[Column[GeneratedRow]] = [
        Column("method", "text", lambda row: row.method, shown=has_several_methods(index)),
        Column("input", "int", lambda row: row.input),
        Column("what it tests", "code", lambda row: row.purpose, key=True),
        Column("result", "status", lambda row: match_or_wrong(row.ok) or "skipped", key=True),
        Column("SQNR (dB)", "number", lambda row: row.sqnr_db),
        Column("values", "text", lambda row: row.values),
        Column("note", "text", lambda row: row.detail),
    ]
    rows = list(generated_rows(index))
    return tab("Generated inputs", note(_GENERATED), _sqnr_note(rows), table(rows, columns))


def _input(row: NumericsRow) -> str:
    if row.step is not None:
        return f"step {row.step}"
    if row.generated:
        return f"generated {row.input}"
    return f"check input {row.input}" if row.input else "example"


def _result(row: NumericsRow) -> str:
    if not row.ran:
        return "not run" if row.ok is None else "failed"
    return match_or_wrong(row.ok) or "not compared"


def _error_along_the_graph(index: Index) -> Tab | None:
    divergence, ops = index.record.divergence, index.record.ops
    if divergence is None:
        return None
    columns: list[Column[Probe]] = [
        Column("#", "int", lambda probe: probe.op_id),
        Column("op", "code", lambda probe: op_label(ops[probe.op_id].op)),
        Column("line", "path", lambda probe: location(ops[probe.op_id].site)),
        Column("backend", "backend", lambda probe: place_label(index.place(probe.op_id))),
        Column("result", "status", lambda probe: match_or_wrong(probe.ok)),
        Column("largest error", "number", lambda probe: probe.max_abs_error),
    ]
    return tab(
        "Error along the graph",
        note(_HOW_SEARCHED.get(divergence.how, "")),
        plot(errors_figure(index)),
        table(divergence.probes, columns, ops=lambda probe: (probe.op_id,), short=True),
    )


def _steps(index: Index) -> Tab | None:
    if (calls := index.record.calls) is None:
        return None
    is_quantized = index.record.quantization is not None
    outputs = "against quantised eager" if is_quantized else "against eager"
    chooser = "float model's" if is_quantized else "eager's"
    columns: list[Column[StepRow]] = [
        Column("step", "int", lambda row: row.step),
        Column("method", "text", lambda row: row.method, shown=has_several_methods(index)),
        Column("label", "text", lambda row: row.label),
        Column(outputs, "status", lambda row: match_or_wrong(row.ok) or "not compared", key=True),
        Column("largest error", "number", lambda row: row.max_abs_error, key=True),
        Column("next token", "code", lambda row: _quoted(row.token)),
        Column(f"{chooser} token", "code", lambda row: _quoted(row.eager_token)),
        Column(f"same as {chooser}", "status", lambda row: yes_no(row.same_token)),
        Column("inputs", "code", lambda row: row.inputs),
    ]
    text = "The steps ran in order, on one loaded program and on one copy of the model."
    if not calls.given:
        text += " Their inputs are the example with its floats scaled; pass calls= to use your own."
    if calls.steps[-1].token:
        text += " Each step was given the token that the float model chose in eager."
        text += _TWO_REFERENCES if is_quantized else ""
    return tab("Steps", note(text), table(step_rows(index), columns))


def _text(index: Index) -> Tab | None:
    if (found := index.record.text) is None:
        return None
    how = "The program's text is from the steps, so it ends at its first token that is not eager's."
    if found.by_runner:
        how = (
            "ExecuTorch's TextLLMRunner continued the prompt greedily, with the model's tokenizer. "
            "Once one token differs from the float model's, so does the rest."
        )
    texts: list[Block] = present(_listing(row.text, row.writer) for row in text_rows(index))
    return tab(
        "Text",
        note(how if found.text is not None else ""),
        note(found.detail and f"{found.detail[0].upper()}{found.detail[1:]}.", "warning"),
        _listing(found.prompt, "prompt", 2 * _TEXT_WIDTH),
        PanesBlock(blocks=texts) if texts else None,
    )


def _listing(text: str, title: str, width: int = _TEXT_WIDTH) -> CodeBlock | None:
    lines = (textwrap.fill(line, width) for line in text.strip().splitlines())
    return code("\n".join(lines), "text", title=title[0].upper() + title[1:])


def _quoted(token: str | None) -> str | None:
    """A token in quotes, so that its spaces show."""
    return None if token is None else json.dumps(token, ensure_ascii=False)


def state_tab(index: Index) -> Tab | None:
    """The tab of the buffers and attributes that the model keeps between calls."""
    rows = sorted(state_rows(index), key=lambda row: (not row.at_fault, -(row.bytes or 0)))
    several = has_several_methods(index)
    columns: list[Column[StateRow]] = [
        Column("name", "path", lambda row: row.name),
        Column("kind", "status", lambda row: row.kind),
        Column("at fault", "status", lambda row: "wrong" if row.at_fault else None, key=True),
        Column("size", "bytes", lambda row: row.bytes, key=True),
        Column("copied per call", "bytes", lambda row: row.copied_bytes, key=True),
        Column("written at", "path", lambda row: file_and_line(row.file, row.line)),
        Column("written by", "text", lambda row: ", ".join(row.written_by)),
        Column("read by", "text", lambda row: ", ".join(row.read_by), shown=several),
        Column("shared by methods", "status", lambda row: yes_no(row.shared)),
    ]
    return tab("State", note(_state_totals(rows)), table(rows, columns, ops=lambda row: row.op_ids))


def _state_totals(rows: list[StateRow]) -> str:
    sizes = [row.bytes for row in rows if row.bytes is not None]
    sentences = []
    if sizes:
        sentences.append(
            f"The state is {units.size(sum(sizes))}, in {units.count(len(sizes), 'buffer')}."
        )
    if copied := sum(row.copied_bytes or 0 for row in rows):
        sentences.append(f"Up to {units.size(copied)} is copied on each call to update it.")
    if len(sizes) < len(rows):
        sentences.append(
            "A frozen attribute never changes in the program: it keeps its first value."
        )
    return " ".join(sentences)
