"""The `emit` panel: the file's bytes, the memory plan, the instructions and what an app needs."""

from collections import defaultdict

from explorer.analysis.index import Index, once_for_each_run
from explorer.analysis.memory import Peak, bounding_axes, peaks
from explorer.analysis.requirements import Requirement, requirements
from explorer.analysis.selective_build import selective_build
from explorer.analysis.tables.program import (
    FilePartRow,
    MemoryRow,
    MethodRow,
    OperatorRow,
    file_part_rows,
    memory_rows,
    method_rows,
    operator_rows,
)
from explorer.analysis.timing import instruction_ms
from explorer.plots.figures.breakdown import MEASURES, breakdown_figure
from explorer.plots.figures.program import arena_figure, file_size_figure
from explorer.record.program import Instruction, Program
from explorer.util import units
from explorer.views.blocks import (
    Column,
    NamedValue,
    choice,
    code,
    in_each_step,
    named_values,
    note,
    plot,
    tab,
    table,
)
from explorer.views.pass_list import pass_list
from explorer.views.schema import Block, Ops, Tab, TableBlock
from explorer.views.stages.verify import state_tab
from explorer.views.words import file_and_line, first_location, has_several_methods, location

# A cell shows three lines, so a longer remark goes under its table.
_LONGEST_REMARK = 110
_BREAKDOWN_NOTE = (
    "Cells are ops in their backend's colour; orange ones are not delegated. Fused ops share one "
    "cell."
)


def tabs(index: Index) -> list[Tab | None]:
    """The tabs of the `emit` stage. Only its passes are shown if no program was emitted."""
    passes = tab("Passes", pass_list(index, "emit"))
    program = index.record.program
    if program is None:
        return [passes]
    return [
        _file(index, program),
        _requirements(index),
        _memory(index, program),
        state_tab(index),
        *in_each_step(index, lambda step: [breakdown_tab(step, "file")]),
        _methods(index),
        *in_each_step(index, lambda step: [_instructions(step, program)]),
        _operators(index),
        passes,
    ]


def _file(index: Index, program: Program) -> Tab | None:
    rows = sorted(file_part_rows(index), key=lambda row: -row.bytes)
    several_files = len({row.file for row in rows}) > 1
    columns: list[Column[FilePartRow]] = [
        Column("file", "status", lambda row: row.file, shown=several_files),
        Column("section", "status", lambda row: row.section),
        Column("contents", "path", lambda row: units.listing(row.names, 3)),
        Column("size", "bytes", lambda row: row.bytes, key=True),
        Column("share", "percent", lambda row: row.share),
        Column("duplicate of", "text", lambda row: row.duplicate_of),
        Column("line", "path", lambda row: _sole_location(index, row.op_ids)),
    ]
    return tab(
        "File",
        note(f"The parts add up to {program.file_bytes:,} B."),
        plot(file_size_figure(index)),
        table(rows, columns, ops=lambda row: row.op_ids, short=True),
    )


def _sole_location(index: Index, op_ids: Ops) -> str | None:
    """The location of these ops, if they all have the same one."""
    locations = {location(index.record.ops[op_id].site) for op_id in op_ids}
    return locations.pop() if len(locations) == 1 else None


def _memory(index: Index, program: Program) -> Tab | None:
    rows = defaultdict(list)
    for row in memory_rows(index):
        rows[row.method, row.arena].append(row)
    blocks: list[Block | None] = []
    for peak in peaks(index):
        arena = peak.arena
        in_arena = rows[arena.method, arena.arena]
        blocks.append(note(_arena_summary(index, peak, named=len(program.arenas) > 1)))
        if in_arena:
            blocks += [plot(arena_figure(index, peak)), _tensors(index, peak, in_arena)]
    return tab("Memory", *blocks, _unplanned(program))


def _arena_summary(index: Index, peak: Peak, *, named: bool) -> str:
    arena = peak.arena
    name = f"Arena {arena.arena} of {arena.method}" if named else "The arena"
    if arena.device != "cpu":
        name += f", on {arena.device},"
    if arena.shared:
        name += ", which the methods share,"
    live = f"{units.size(peak.bytes)} are live in {units.count(len(peak.live), 'tensor')}"
    text = f"{name} is {arena.bytes:,} B. At its peak, step {peak.step}, {live}."
    if bounds := _planned_bounds(index, peak):
        text += f" It is planned for {units.listing(bounds)}."
    return text


def _planned_bounds(index: Index, peak: Peak) -> list[str]:
    """The dynamic axes that this arena's size depends on, each at its bound."""
    axes = bounding_axes(index.record, peak.arena.method, peak.tensors)
    return [f"axis {axis.index} of {name} at {axis.bound}" for name, axis in axes]


def _tensors(index: Index, peak: Peak, rows: list[MemoryRow]) -> TableBlock | None:
    live = set(peak.live)
    columns: list[Column[MemoryRow]] = [
        Column("tensor", "code", lambda row: row.name),
        Column("planned type", "code", lambda row: units.tensor(row.dtype, row.shape)),
        Column("size", "bytes", lambda row: row.bytes, key=True),
        Column("size for the example", "bytes", lambda row: row.example_bytes),
        Column("offset", "int", lambda row: row.offset),
        Column("live steps", "text", lambda row: f"{row.first} to {row.last}"),
        Column("at the peak", "status", lambda row: "live" if row.tensor in live else None),
        Column("line", "path", lambda row: first_location(index, _writer(row))),
    ]
    live_first = sorted(rows, key=lambda row: (row.tensor not in live, -row.bytes))
    return table(live_first, columns, ops=_writer, short=True)


def _writer(row: MemoryRow) -> Ops:
    return () if row.op_id is None else (row.op_id,)


def _unplanned(program: Program) -> TableBlock | None:
    columns: list[Column[NamedValue]] = [
        Column("what", "text", lambda row: row.name),
        Column("why", "text", lambda row: row.value),
    ]
    return table(named_values(program.unplanned), columns, title="Not in the memory plan")


def _requirements(index: Index) -> Tab | None:
    rows, several = list(requirements(index)), has_several_methods(index)
    at_length = [row for row in rows if len(row.detail) > _LONGEST_REMARK]

    def subject(row: Requirement) -> str:
        name = row.name
        if row.kind == "input" and name != (place := f"input {row.position}"):
            name = f"{place}, {name}"
        return f"{row.method}: {name}" if several and row.method else name

    def remarks(row: Requirement) -> str:
        detail = "See below." if row in at_length else row.detail
        return " ".join(filter(None, (row.fix and f"Added by {row.fix}.", detail)))

    columns: list[Column[Requirement]] = [
        Column("kind", "status", lambda row: row.kind),
        Column("what", "text", subject),
        Column("what the app must do", "text", lambda row: row.need, key=True),
        Column("note", "text", remarks, key=True),
    ]
    below = (note(f"{subject(row)}: {row.detail}") for row in at_length)
    flags = dict.fromkeys(flag for row in rows for flag in (row.cmake or "").split())
    build = code("\n".join(flags), "text", title="CMake flags that build these", copy=True)
    return tab("Requirements", table(rows, columns, ops=lambda row: row.op_ids), *below, build)


def _methods(index: Index) -> Tab | None:
    columns: list[Column[MethodRow]] = [
        Column("method", "code", lambda row: row.method),
        Column("takes", "text", lambda row: "; ".join(row.inputs)),
        Column("returns", "text", lambda row: "; ".join(row.outputs)),
        Column("instructions", "int", lambda row: row.instructions),
    ]
    return tab("Methods", table(method_rows(index), columns))


def _operators(index: Index) -> Tab | None:
    columns: list[Column[OperatorRow]] = [
        Column("kernel", "code", lambda row: row.name),
        Column("calls", "int", lambda row: row.calls),
    ]
    build, title = selective_build(index), "CMake flags for a runtime with only these kernels"
    return tab(
        "Operators",
        code(build.flags, "text", title=title, copy=True),
        note(" ".join(build.notes)),
        table(operator_rows(index), columns, ops=lambda row: row.op_ids),
    )


def _instructions(index: Index, program: Program) -> Tab | None:
    several_methods = len({row.method for row in program.instructions}) > 1
    columns: list[Column[Instruction]] = [
        Column("method", "status", lambda row: row.method, shown=several_methods),
        Column("#", "int", lambda row: row.index),
        Column("calls", "code", lambda row: row.name),
        Column("time", "ms", lambda row: instruction_ms(index).get((row.method, row.index))),
        Column("writes back", "path", lambda row: row.writes_back),
        Column("partition", "text", lambda row: row.partition),
        Column("ops", "int", lambda row: len(row.op_ids)),
        Column("line", "path", lambda row: _line_of(index, row), shown=not index.record.is_bare),
    ]
    return tab("Instructions", table(program.instructions, columns, ops=lambda row: row.op_ids))


def _line_of(index: Index, row: Instruction) -> str | None:
    site = index.site_of(row.method, row)
    return first_location(index, row.op_ids) or file_and_line(site.file, site.line)


@once_for_each_run
def _breakdowns(index: Index) -> dict[str, Tab | None]:
    return {
        name: tab(measure.title, plot(breakdown_figure(index, measure)))
        for name, measure in MEASURES.items()
    }


def breakdown_tab(index: Index, first: str) -> Tab | None:
    """The tab of treemaps by module, opening on the measure `first`; None if that is missing."""
    tabs = _breakdowns(index)
    if tabs[first] is None:
        return None
    others = (each for name, each in tabs.items() if name != first)
    frames = "" if index.record.is_bare else "Grey frames are modules. "
    treemaps = choice("What to break down", tabs[first], *others)
    return tab("Breakdown", treemaps, note(frames + _BREAKDOWN_NOTE))
