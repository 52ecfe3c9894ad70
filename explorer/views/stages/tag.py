"""The `tag` panel: the partitions, and why each other op is not delegated."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from explorer.analysis import outline
from explorer.analysis.index import CPU, Index
from explorer.analysis.tables.graph import (
    CauseRow,
    ConstantRow,
    OpRow,
    PartitionRow,
    RefusalRow,
    cause_rows,
    constant_rows,
    op_rows,
    partition_rows,
    refusal_rows,
)
from explorer.analysis.tables.outcome import ExperimentRow, experiment_rows
from explorer.plots.style import place_label
from explorer.util import units
from explorer.views.blocks import Column, in_each_step, note, tab, table
from explorer.views.schema import (
    Folding,
    GraphBlock,
    GraphGroup,
    StripBlock,
    StripRun,
    Tab,
    TableBlock,
)
from explorer.views.source import source_listing
from explorer.views.words import has_several_methods, location, module_name, op_label, op_tally

_BASIS_OF_REASONS = (
    "Reasons in quotes are the partitioner's own words (basis: reported). The explorer worked "
    "out the others from the partitioner's registry and checks (basis: derived)."
)


@dataclass(frozen=True, kw_only=True)
class _OpGroup:
    name: str | None
    op_ids: list[int]
    not_delegated: int
    time_ms: float | None


def tabs(index: Index) -> list[Tab | None]:
    """The tabs of the `tag` stage. There are none before any op has been tagged."""
    if not index.record.partitions and not index.record.refusals:
        return []
    graph, source, constants = _graph(index), source_listing(index), _constants(index)

    def with_times_of(step: Index) -> list[Tab | None]:
        every_op = list(op_rows(step))
        converts = [op.converts for op in step.record.ops]
        ops = [row for row in every_op if not converts[row.id]]
        converting = [row for row in every_op if converts[row.id]]
        return [
            _causes(step),
            _ops(step, "Ops", ops),
            _partitions(step),
            _refusals(step),
            _experiments(step),
            None if step.record.is_bare else _by_module(step, ops),
            _by_op(step, every_op),
            None if step.record.is_bare else _by_reason(step, every_op),
            tab("Source", source),
            tab("Graph", graph),
            constants,
            _ops(step, "Quantise ops", converting) if converting else None,
        ]

    return in_each_step(index, with_times_of)


def _experiments(index: Index) -> Tab | None:
    ops = index.record.ops
    columns: list[Column[ExperimentRow]] = [
        Column("op", "code", lambda row: op_label(ops[row.op_id or 0].op)),
        Column("line", "path", lambda row: location(ops[row.op_id or 0].site)),
        Column("change", "code", lambda row: row.change),
        Column("tried on", "text", lambda row: row.tried_on),
        Column("outcome", "text", lambda row: row.outcome),
    ]
    if not (rows := [row for row in experiment_rows(index) if row.op_id is not None]):
        return None
    lead = note("These changes were tried on costly ops, to have them delegated.")
    return tab("Experiments", lead, table(rows, columns, ops=lambda row: [row.op_id or 0]))


def _graph(index: Index) -> GraphBlock:
    plain = "op" if index.record.is_bare else "module"
    roots = {plain: outline.by_module(index), "partition": outline.by_partition(index)}
    return GraphBlock(foldings=[_folding(index, name, root) for name, root in roots.items()])


def _folding(index: Index, name: str, root: outline.Group) -> Folding:
    places = {group: at for at, group in enumerate(root.descendants())}
    parents: dict[outline.Group | int, int] = {}
    for group in (root, *places):
        parents.update(dict.fromkeys(group.parts, places.get(group, -1)))
    return Folding(
        name=name,
        groups=[GraphGroup(label=g.label, note=g.note, parent=parents[g]) for g in places],
        parents=[parents[op.id] for op in index.record.ops],
        opened=[places[group] for group in outline.opened_at_first(root, index.record.ops)],
    )


def strip(index: Index) -> StripBlock | None:
    """The bar of all ops in order, coloured by backend; None if nothing is delegated."""
    record = index.record
    if not record.partitions:
        return None
    # The emitted program gives the true order; until then the graph's order stands in.
    instructions = record.program.instructions if record.program else ()
    executed = list(dict.fromkeys(op_id for each in instructions for op_id in each.op_ids))
    op_ids = executed or [op.id for op in record.ops]

    def place_and_name(op_id: int) -> tuple[str | None, str]:
        partition = index.partition_of.get(op_id)
        place = place_label(index.place(op_id))
        return place, partition.id if partition else place or "not tagged"

    runs = [
        StripRun(place=place, name=name, ops=list(run))
        for (place, name), run in itertools.groupby(op_ids, place_and_name)
    ]
    return StripBlock(title="Execution order" if executed else "Graph order", runs=runs)


def _causes(index: Index) -> Tab | None:
    rows = sorted(cause_rows(index), key=lambda row: (-(row.time_ms or 0), -len(row.op_ids)))
    columns: list[Column[CauseRow]] = [
        Column("why ops are not delegated", "text", lambda row: row.message, key=True),
        Column("ops", "int", lambda row: len(row.op_ids)),
        Column("time", "ms", lambda row: row.time_ms),
    ]
    return tab("Causes", table(rows, columns, ops=_named_op_first))


def _named_op_first(row: CauseRow) -> list[int]:
    return sorted(row.op_ids, key=lambda op_id: op_id != row.named_op_id)


def _ops(index: Index, name: str, ops: list[OpRow]) -> Tab | None:
    has_reasons = not index.record.is_bare
    is_mixed = any(row.precision != row.out_dtype for row in ops)
    columns: list[Column[OpRow]] = [
        Column("#", "int", lambda row: row.id),
        Column("method", "status", lambda row: row.method, shown=has_several_methods(index)),
        Column("op", "code", lambda row: op_label(row.op)),
        Column("time", "ms", lambda row: row.time_ms),
        Column("backend", "backend", lambda row: place_label(row.place), key=True),
        Column("reason", "text", lambda row: row.reason, key=True, shown=has_reasons),
        Column("precision", "status", lambda row: row.precision, shown=is_mixed),
        Column("module", "path", lambda row: row.module),
        Column("line", "path", lambda row: location(row.site)),
        Column("output", "code", lambda row: units.tensor(row.out_dtype, row.out_shape)),
        Column("branch", "text", lambda row: row.branch),
        Column("partition", "text", lambda row: row.partition),
        Column("basis", "status", lambda row: row.reason_kind, shown=has_reasons),
    ]
    return tab(
        name,
        note(_BASIS_OF_REASONS) if index.cpu_ops and has_reasons else None,
        table(ops, columns, ops=lambda row: (row.id,)),
    )


def _partitions(index: Index) -> Tab | None:
    columns: list[Column[PartitionRow]] = [
        Column("partition", "text", lambda row: row.partition),
        Column("method", "status", lambda row: row.method, shown=has_several_methods(index)),
        Column("backend", "backend", lambda row: row.backend),
        Column("ops", "int", lambda row: row.ops),
        Column("time", "ms", lambda row: row.time_ms),
        Column(
            "contents",
            "text",
            lambda row: op_tally(index, _without_quantise_ops(index, row.op_ids)),
        ),
        Column("bytes in", "bytes", lambda row: row.input_bytes),
        Column("bytes out", "bytes", lambda row: row.output_bytes),
        Column("constants", "bytes", lambda row: row.constant_bytes),
    ]
    return tab("Partitions", table(partition_rows(index), columns, ops=lambda row: row.op_ids))


def _without_quantise_ops(index: Index, op_ids: list[int]) -> list[int]:
    """These ops without the quantise ops, unless there is nothing else."""
    return [op_id for op_id in op_ids if not index.record.ops[op_id].converts] or op_ids


def _refusals(index: Index) -> Tab | None:
    """Each partitioner's refusals. With only one partitioner, the Ops tab has them all."""
    partitioners = {refusal.partitioner for refusal in index.record.refusals}
    if len(partitioners) <= 1 and len(index.record.backends) <= 1:
        return None
    columns: list[Column[RefusalRow]] = [
        Column("#", "int", lambda row: row.op_id),
        Column("op", "code", lambda row: op_label(row.op)),
        Column("declined by", "status", lambda row: row.partitioner),
        Column("backend", "backend", lambda row: place_label(row.place)),
        Column("reason", "text", lambda row: row.reason),
        Column("basis", "status", lambda row: row.reason_kind),
    ]
    return tab("Refusals", table(refusal_rows(index), columns, ops=lambda row: (row.op_id,)))


def _grouped(
    index: Index, ops: Iterable[OpRow], name_of: Callable[[OpRow], str | None]
) -> list[_OpGroup]:
    """The ops grouped by `name_of`. The group with most non-delegated ops comes first."""
    members = defaultdict(list)
    for row in ops:
        members[name_of(row)].append(row)
    groups = []
    for name, rows in members.items():
        op_ids = [row.id for row in rows]
        not_delegated = sum(row.place == CPU for row in rows)
        groups.append(
            _OpGroup(
                name=name, op_ids=op_ids, not_delegated=not_delegated, time_ms=index.ms(op_ids)
            )
        )
    return sorted(groups, key=lambda group: -group.not_delegated)


def _delegation_table(groups: list[_OpGroup], name: Column[_OpGroup]) -> TableBlock | None:
    columns: list[Column[_OpGroup]] = [
        name,
        Column("ops", "int", lambda group: len(group.op_ids)),
        Column("not delegated", "int", lambda group: group.not_delegated),
        Column("delegated", "percent", lambda group: 1 - group.not_delegated / len(group.op_ids)),
        Column("time", "ms", lambda group: group.time_ms),
    ]
    return table(groups, columns, ops=lambda group: group.op_ids)


def _by_module(index: Index, ops: list[OpRow]) -> Tab | None:
    groups = _grouped(index, ops, lambda row: module_name(row.module))
    name: Column[_OpGroup] = Column("module", "path", lambda group: group.name)
    return tab("By module", _delegation_table(groups, name))


def _by_op(index: Index, ops: list[OpRow]) -> Tab | None:
    groups = _grouped(index, ops, lambda row: op_label(row.op))
    name: Column[_OpGroup] = Column("op", "code", lambda group: group.name)
    return tab("By op", _delegation_table(groups, name))


def _by_reason(index: Index, ops: list[OpRow]) -> Tab | None:
    groups = _grouped(index, (row for row in ops if row.place == CPU), lambda row: row.reason)
    columns: list[Column[_OpGroup]] = [
        Column("reason", "text", lambda group: group.name),
        Column("ops", "int", lambda group: len(group.op_ids)),
        Column("time", "ms", lambda group: group.time_ms),
    ]
    return tab("By reason", table(groups, columns, ops=lambda group: group.op_ids))


def _constants(index: Index) -> Tab | None:
    columns: list[Column[ConstantRow]] = [
        Column("name", "path", lambda row: row.name),
        Column("method", "status", lambda row: row.method, shown=has_several_methods(index)),
        Column("kind", "status", lambda row: row.kind),
        Column("size", "bytes", lambda row: row.bytes, key=True),
        Column("tagged for", "text", lambda row: row.partition or "not tagged"),
        Column("ops that read it", "int", lambda row: len(row.op_ids)),
        Column("note", "text", lambda row: None if row.op_ids else "unused"),
    ]
    return tab("Constants", table(constant_rows(index), columns, ops=lambda row: row.op_ids))
