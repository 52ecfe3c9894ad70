"""The pass list with its diffs, and the `preprocess` panel."""

from collections import defaultdict
from typing import Any

from explorer.analysis import passes
from explorer.analysis.decomposition import tally
from explorer.analysis.index import Index
from explorer.plots import lowering
from explorer.record.passes import Line, PassHistory, Sheet
from explorer.views import blocks
from explorer.views.blocks import Block, Row, note, tab, table


def explorer(index: Index, stage: str) -> Block | None:
    record = index.record
    histories = [
        history for history in record.histories if history.stage == stage and history.passes
    ]
    groups = [
        {"label": _group_label(group), "members": [_member(index, history) for history in group]}
        for group in (
            passes.alike(histories) if stage == "preprocess" else [[each] for each in histories]
        )
    ]
    used = {run.definition for history in histories for run in history.passes}
    info = {
        name: (each.doc, each.location) for name, each in record.pass_info.items() if name in used
    }
    return {"type": "passes", "groups": groups, "info": info} if groups else None


def _group_label(group: list[PassHistory]) -> str:
    first = group[0]
    if not first.partition:
        return first.method
    more = f" and {len(group) - 1} alike" if len(group) > 1 else ""
    return f"{first.partition}{more}: {tally(line.target for line in first.start if line.is_op)}"[
        :110
    ]


def _member(index: Index, history: PassHistory) -> Block:
    def ops(*lines: Line | None) -> list[int]:
        return passes.ops_of(
            index, history, dict.fromkeys(i for line in lines if line for i in line.ids)
        )

    def encoded(row: passes.Row) -> list[Any]:
        before, after = (line and passes.text(line) for line in (row.before, row.after))
        if row.left_out:
            return ["…", f"{row.left_out} unchanged", []]
        if before == after and row.before == row.after:
            return ["=", before, ops(row.after)]
        if before and after and before != after:
            return ["~", before, ops(row.before, row.after), after]
        return [
            "=" if before == after else "-" if before else "+",
            before or after,
            ops(row.before, row.after),
        ]

    listed = []
    for run, before, after in passes.replay(history):
        shown = passes.changes_graph(run) or run.status in ("failed", "interrupted")
        listed.append(
            {
                "name": run.name,
                "status": run.status,
                "ms": run.seconds * 1000,
                "definition": run.definition,
                "counts": (len(run.added), len(run.removed), len(run.changed)),
                "reordered": bool(run.order),
                "rows": [encoded(row) for row in passes.diff(before, after)] if shown else [],
            }
        )
    start = [["=", passes.text(line), ops(line)] for line in history.start]
    return {
        "name": history.partition or history.method,
        "ops": ops(*history.start),
        "start": start,
        "passes": listed,
    }


def _sheet(sheets: list[Sheet]) -> Block | None:
    """One table for all partitions. Where every partition has the same rows, they stand once."""
    first = sheets[0]
    sheets = [sheet for sheet in sheets if sheet.columns == first.columns]
    same = not any(first.op_ids) and all(sheet.rows == first.rows for sheet in sheets)
    rows: list[Row] = [
        ((None if same or len(sheets) == 1 else sheet.partition, *row), op_ids)
        for sheet in (sheets[:1] if same else sheets)
        for row, op_ids in zip(sheet.rows, sheet.op_ids or [()] * len(sheet.rows), strict=False)
    ]
    columns = ["partition"]
    for at, name in enumerate(first.columns, 1):
        numeric = all(isinstance(row[at], int | float | None) for row, _ in rows)
        plain = name.replace(":", " ").replace(", ", " ")
        columns.append(
            f"{plain}:{'bytes' if name == 'bytes' and numeric else 'number' if numeric else 'code'}"
        )
    return tab(first.title, note(first.note), table(", ".join(columns), rows))


def preprocess(index: Index) -> list[Block | None]:
    record = index.record
    sheets = defaultdict(list)
    for sheet in record.sheets:
        sheets[sheet.title].append(sheet)
    conversions = (
        (
            (
                c.partition,
                c.kind,
                c.description,
                c.bytes,
                tally(record.ops[i].op for i in c.op_ids),
            ),
            c.op_ids,
        )
        for c in record.conversions
    )
    return [
        tab("Passes", explorer(index, "preprocess")),
        tab(
            "Time by pass",
            note("Summed over the partitions."),
            blocks.plot(lowering.passes(index, "preprocess")),
        ),
        tab("Inserted copies", table("partition, kind:status, what, size:bytes, for", conversions)),
        *map(_sheet, sheets.values()),
    ]
