"""The pages for a comparison. Selecting a row selects its ops in run b, or else in run a."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from explorer.analysis.differences import (
    ByteChangeRow,
    KindChangeRow,
    byte_change_rows,
    kind_change_rows,
)
from explorer.analysis.index import Index
from explorer.analysis.judgement import Judgement, SummaryRow
from explorer.analysis.pairing import Pairing
from explorer.analysis.tables.comparison import (
    NOT_REACHED,
    CallChangeRow,
    KernelChangeRow,
    OpChangeRow,
    OptionChangeRow,
    PartitionChangeRow,
    TimingChangeRow,
    call_change_rows,
    kernel_change_rows,
    op_change_rows,
    option_change_rows,
    partition_change_rows,
    timing_change_rows,
)
from explorer.analysis.tables.requirements import RequirementChangeRow, requirement_change_rows
from explorer.plots.figures.times import time_changes_figure
from explorer.plots.style import Palette, place_label
from explorer.util import units
from explorer.views.blocks import (
    Column,
    backend_names,
    choice,
    folded,
    merged_steps,
    note,
    page_colours,
    plot,
    tab,
    tabbed_page,
    table,
)
from explorer.views.facts import changed_need_facts, device_facts
from explorer.views.lineage import with_earlier_ops, with_ops
from explorer.views.schema import Fact, Ops, Page, Stat, Summary, Tab, TableBlock, Tone
from explorer.views.words import (
    count_by_place,
    file_and_line,
    has_several_methods,
    op_label,
    places_text,
    recipe_name,
    sqnr_legend,
)

_TONES: dict[str, Tone] = {
    "better": "good",
    "worse": "error",
    "mixed": "warning",
    "same": "plain",
    "unknown": "warning",
}
_NOT_KNOWN = "not known"
_NO_OP_TIMES = "The times per op are from different devices, so they are left out."
_FIGURE_NAMES = {
    "median_ms": "latency",
    "cpu_ops": "ops not delegated",
    "file_bytes": "file size",
    "arena_bytes": "arena",
    "cycles": "cycles (estimated)",
    "sram_bytes": "SRAM (estimated)",
    "max_abs_error": "largest error",
    "sqnr_db": "SQNR against float",
}


def comparison_page(judgement: Judgement) -> Page:
    """Every table of a comparison, with run b's ops in the detail pane."""

    def with_times_of(step: Pairing) -> list[Tab | None]:
        ops = list(op_change_rows(step))
        return [
            _changed_ops(step, ops, short=False),
            tab("All ops", _ops_table(step, ops, short=False)),
            _requirements(step),
            _bytes(step),
            _kinds(step),
            _partitions(step),
            _calls(step),
            _kernels(step),
            _time(step, ops),
        ]

    pairing = judgement.pairing
    tabs = [_summary_tab(judgement), *merged_steps(list(map(with_times_of, pairing.by_step)))]
    page = with_ops(_page("Comparison", judgement, tabs), pairing.b)
    return with_earlier_ops(page, pairing.a, _only_in_a(pairing))


def brief_comparison_page(judgement: Judgement) -> Page:
    """A compact before-and-after page, which stands above run b's and uses its detail pane."""

    def with_times_of(step: Pairing) -> list[Tab | None]:
        changed = _changed_ops(step, list(op_change_rows(step)), short=True)
        return [changed, _calls(step), _kernels(step, short=True), _requirements(step)]

    pairing = judgement.pairing
    details = choice("What changed", *merged_steps(list(map(with_times_of, pairing.by_step))))
    # With nothing timed, what matters is which ops moved.
    shown = folded("What changed", details) if pairing.b.record.timings else details
    page = _page(_what_was_changed(pairing), judgement, [tab("Before and after", shown)])
    summary = Summary(
        subtitle="before and after",
        tone=_tone(judgement),
        verdict=judgement.verdict(),
        stats=list(_changed_figures(judgement)),
        facts=list(changed_need_facts(pairing.a, pairing.b, "the app")),
    )
    page = replace(
        page,
        summary=summary,
        compact=True,
        op_count=len(pairing.b.record.ops),
        timed_steps=list(pairing.b.by_label),
    )
    return with_earlier_ops(page, pairing.a, _only_in_a(pairing))


def _only_in_a(pairing: Pairing) -> dict[int, int]:
    """The ops of run a whose calls have none in run b, each with its id on the page."""
    gone = (e.a for e in pairing.pairs if e.a and not (e.b and pairing.b.pieces_of[e.b.id]))
    op_ids = (op.id for call in gone for op in pairing.a.pieces_of[call.id])
    return {op_id: at for at, op_id in enumerate(op_ids, len(pairing.b.record.ops))}


def _what_was_changed(pairing: Pairing) -> str:
    a, b = pairing.a.record, pairing.b.record
    fixes = [f"With {fix}" for fix in b.fixes if fix not in a.fixes]
    options = [
        f"{name}: {a.options.get(name, 'default')} → {b.options.get(name, 'default')}"
        for name in a.options | b.options
        if a.options.get(name) != b.options.get(name)
    ]
    return "; ".join((*fixes, *options)) or "The same set-up"


def _changed_figures(judgement: Judgement) -> Iterator[Stat]:
    for row in judgement.summary_rows():
        a, b = _figure_texts(judgement.pairing, row)
        if row.figure.startswith("median_ms") and not judgement.pairing.same_device:
            continue
        if a != b and _NOT_KNOWN not in (a, b) and not isinstance(row.a, str):
            yield Stat(label=_figure_name(row), value=f"{a} → {b}", note="")


def _page(title: str, judgement: Judgement, tabs: list[Tab | None]) -> Page:
    a, b = judgement.pairing.a.record, judgement.pairing.b.record
    summary = Summary(
        subtitle=f"a: {a.title} on {recipe_name(a)}. b: {b.title} on {recipe_name(b)}.",
        tone=_tone(judgement),
        verdict=judgement.verdict(),
        facts=list(_facts(judgement.pairing)),
    )
    colours = page_colours(Palette(a, b), {*a.backends, *backend_names(b)})
    return tabbed_page(title=title, name="comparison", summary=summary, tabs=tabs, colours=colours)


def _facts(pairing: Pairing) -> Iterator[Fact]:
    if pairing.same_device:
        yield from device_facts(pairing.b.record)
    else:
        for name, index in (("a", pairing.a), ("b", pairing.b)):
            device = index.record.device or "the host's Python runtime"
            yield Fact(label=f"Device of run {name}", text=str(device))
    yield from changed_need_facts(pairing.a, pairing.b, "an app that runs b")


def _tone(judgement: Judgement) -> Tone:
    """The verdict's colour. A program that was not run is never green."""
    tone = _TONES[judgement.outcome]
    return "plain" if tone == "good" and not judgement.b_was_run else tone


def _summary_tab(judgement: Judgement) -> Tab | None:
    pairing = judgement.pairing
    figures: list[Column[SummaryRow]] = [
        Column("figure", "text", _figure_name, exact=lambda row: row.figure),
        Column("a", "text", lambda row: _figure_texts(pairing, row)[0], exact=lambda row: row.a),
        Column("b", "text", lambda row: _figure_texts(pairing, row)[1], exact=lambda row: row.b),
        Column("change", "text", lambda row: row.note),
        Column("b is", "status", lambda row: row.change),
    ]
    options: list[Column[OptionChangeRow]] = [
        Column("option", "code", lambda row: row.option),
        Column("a", "code", lambda row: row.a),
        Column("b", "code", lambda row: row.b),
    ]
    known = [row for row in judgement.summary_rows() if row.a is not None or row.b is not None]
    return tab(
        "Summary",
        *map(note, judgement.reasons()),
        note("" if pairing.compares_op_times else _NO_OP_TIMES),
        table(known, figures),
        note(sqnr_legend()) if any(row.figure == "sqnr_db" for row in known) else None,
        table(option_change_rows(pairing), options, title="What differs in the set-up"),
    )


def _figure_name(row: SummaryRow) -> str:
    figure, of, subject = row.figure.partition(" of ")
    return f"{_FIGURE_NAMES.get(figure, figure)}{of}{subject}"


def _figure_texts(pairing: Pairing, row: SummaryRow) -> list[str]:
    """The figure in run a and in run b. A float model has no SQNR, since it is the reference."""
    return [
        "float"
        if row.figure == "sqnr_db" and not index.record.quantization
        else _figure_text(row.figure, value)
        for index, value in ((pairing.a, row.a), (pairing.b, row.b))
    ]


def _figure_text(figure: str, value: float | str | None) -> str:
    if value is None:
        return _NOT_KNOWN
    if isinstance(value, str):
        return value
    if figure.startswith("median_ms"):
        return units.duration(value)
    if figure in ("file_bytes", "arena_bytes", "sram_bytes"):
        return units.size(value)
    if figure == "sqnr_db":
        return units.decibels(value)
    return units.number(value) if figure == "max_abs_error" else f"{value:,}"


def _changed_ops(pairing: Pairing, ops: list[OpChangeRow], *, short: bool) -> Tab | None:
    changed = [row for row in ops if row.change not in ("same", NOT_REACHED)]
    return tab(f"Changed ops ({len(changed):,})", _ops_table(pairing, changed, short=short))


def _ops_table(pairing: Pairing, rows: list[OpChangeRow], *, short: bool) -> TableBlock | None:
    columns: list[Column[OpChangeRow]] = [
        Column("ATen op", "code", lambda row: op_label(row.origin_op)),
        Column("time (a)", "ms", lambda row: row.a_time_ms),
        Column("time (b)", "ms", lambda row: row.b_time_ms),
        Column("change", "status", lambda row: row.change, key=True),
        _backend_column("backend (a)", pairing.a, lambda row: row.a_op_ids),
        _backend_column("backend (b)", pairing.b, lambda row: row.b_op_ids),
        Column("module", "path", lambda row: row.module),
        Column("line", "path", lambda row: file_and_line(row.file, row.line)),
        Column(
            "edge ops (a)", "text", lambda row: row.a_into if row.a_into != row.b_into else None
        ),
        Column(
            "edge ops (b)", "text", lambda row: row.b_into if row.a_into != row.b_into else None
        ),
    ]
    earlier = _only_in_a(pairing)
    return table(
        rows,
        columns,
        ops=lambda row: row.b_op_ids or [earlier[e] for e in row.a_op_ids],
        short=short,
    )


def _backend_column(
    heading: str, index: Index, ops: Callable[[OpChangeRow], Ops]
) -> Column[OpChangeRow]:
    def places(row: OpChangeRow) -> dict[str, int]:
        counts = sorted(count_by_place(index, ops(row)).items())
        return dict(counts) or ({"not tagged": len(ops(row))} if ops(row) else {})

    return Column(
        heading, "backend", lambda row: places_text(places(row)), tags=lambda row: list(places(row))
    )


def _requirements(pairing: Pairing) -> Tab | None:
    columns: list[Column[RequirementChangeRow]] = [
        Column("change", "status", lambda row: row.change),
        Column("what", "text", lambda row: row.name),
        Column("method", "text", lambda row: row.method, shown=has_several_methods(pairing.b)),
        Column("for a, the app must", "text", lambda row: row.a, key=True),
        Column("for b, the app must", "text", lambda row: row.b, key=True),
        Column("added by", "code", lambda row: row.fix),
    ]
    return tab("Requirements", table(requirement_change_rows(pairing.a, pairing.b), columns))


def _bytes(pairing: Pairing) -> Tab | None:
    columns: list[Column[ByteChangeRow]] = [
        Column("section", "status", lambda row: row.section),
        Column("read by", "text", lambda row: row.read_by),
        Column("in a", "bytes", lambda row: row.a_bytes),
        Column("in b", "bytes", lambda row: row.b_bytes),
        Column("growth", "bytes", lambda row: row.growth, key=True),
    ]
    return tab("Bytes", table(byte_change_rows(pairing), columns))


def _kinds(pairing: Pairing) -> Tab | None:
    columns: list[Column[KindChangeRow]] = [
        Column("op", "code", lambda row: row.op),
        Column("backend", "backend", lambda row: place_label(row.runs_on)),
        Column("time (a)", "ms", lambda row: row.a_time_ms if row.a_ops else None),
        Column("time (b)", "ms", lambda row: row.b_time_ms if row.b_ops else None),
        Column("ops in a", "int", lambda row: row.a_ops),
        Column("ops in b", "int", lambda row: row.b_ops),
    ]
    return tab("By kind of op", table(kind_change_rows(pairing), columns))


def _partitions(pairing: Pairing) -> Tab | None:
    columns: list[Column[PartitionChangeRow]] = [
        Column("change", "status", lambda row: row.change),
        Column("time (a)", "ms", lambda row: row.a_time_ms),
        Column("time (b)", "ms", lambda row: row.b_time_ms),
        Column("backend", "backend", lambda row: row.backend),
        Column("a", "text", lambda row: row.a),
        Column("b", "text", lambda row: row.b),
        Column("ATen ops", "text", lambda row: row.origins),
    ]
    return tab(
        "Partitions",
        note("Two partitions count as the same if their ops come from the same ATen calls."),
        table(partition_change_rows(pairing), columns, ops=lambda row: row.b_op_ids),
    )


def _calls(pairing: Pairing) -> Tab | None:
    columns: list[Column[CallChangeRow]] = [
        Column("call", "code", lambda row: row.call),
        Column("in a", "int", lambda row: row.a),
        Column("in b", "int", lambda row: row.b),
    ]
    changed = [row for row in call_change_rows(pairing) if row.a != row.b]
    return tab(
        "Calls in delegates", table(changed, columns, ops=lambda row: row.b_op_ids, short=True)
    )


def _kernels(pairing: Pairing, *, short: bool = False) -> Tab | None:
    columns: list[Column[KernelChangeRow]] = [
        Column("change", "status", lambda row: row.change),
        Column("kind", "status", lambda row: row.kind),
        Column("computes", "text", lambda row: row.origins),
        Column("time (a)", "ms", lambda row: row.a_time_ms),
        Column("time (b)", "ms", lambda row: row.b_time_ms),
        Column("a", "code", lambda row: row.a),
        Column("b", "code", lambda row: row.b),
    ]
    return tab("Kernels", table(kernel_change_rows(pairing), columns, short=short))


def _time(pairing: Pairing, ops: list[OpChangeRow]) -> Tab | None:
    columns: list[Column[TimingChangeRow]] = [
        Column("method", "text", lambda row: row.method),
        Column("step", "text", lambda row: row.label),
        Column("median (a)", "ms", lambda row: row.a_median_ms),
        Column("median (b)", "ms", lambda row: row.b_median_ms),
        Column(
            "b against a",
            "text",
            lambda row: str(row.ratio) if row.ratio else None,
            key=True,
            exact=lambda row: row.speedup,
        ),
        Column("note", "text", lambda row: row.note),
    ]
    return tab(
        "Time", table(timing_change_rows(pairing), columns), plot(time_changes_figure(pairing, ops))
    )
