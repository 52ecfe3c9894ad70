"""The panels of `export`, `decompose` and `tag`."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from explorer.analysis.causes import causes
from explorer.analysis.decomposition import decompositions, tally
from explorer.analysis.index import CPU, Index
from explorer.plots import lowering
from explorer.record import units
from explorer.record.graph import Op
from explorer.views import blocks, passes, source
from explorer.views.blocks import Block, Row, note, op_label, tab, table, where

Tabs = list[Block | None]


def _method(index: Index, name: str) -> str | None:
    """Worth a column only where there are several."""
    calls = index.record.aten
    return name if calls and calls[0].method != calls[-1].method else None


def export(index: Index) -> Tabs:
    record = index.record
    pieces = {call: [op.id for op in ops] for call, ops in index.pieces_of.items()}
    calls = (
        (
            (
                c.id,
                _method(index, c.method),
                op_label(c.op),
                units.tensor(c.out_dtype, c.out_shape),
                c.site.module,
                where(c.site),
                index.source_text(c.site),
            ),
            pieces[c.id],
        )
        for c in record.aten
    )
    inputs: list[Row] = []
    for each in record.inputs:
        start = (_method(index, each.method), each.name, units.tensor(each.dtype, each.shape))
        axes: list[tuple[object, ...]] = [
            (
                a.index,
                a.symbol,
                a.example,
                a.lower,
                a.bound,
                "its declared maximum" if a.declared_upper else "the example: no maximum was given",
            )
            for a in each.axes
        ]
        inputs += [((*start, *axis), ()) for axis in axes or [(None,) * 6]]
    modules = defaultdict(list)
    for call in record.aten:
        modules[call.site.module or "(top module)", call.site.module_type].append(call)
    by_module = (
        ((*key, len(each), tally(c.op for c in each)), [op for c in each for op in pieces[c.id]])
        for key, each in modules.items()
    )
    return [
        tab(
            "ATen graph",
            table("#:int, method:status, op:code, output:code, module, line, source:code", calls),
        ),
        tab(
            "Inputs",
            table(
                "method, input:code, type:code, dynamic axis:int, symbol:code, example:int, "
                "minimum:int, effective bound:int, bound set by",
                inputs,
            ),
        ),
        tab("Modules", table("module, type, calls:int, ops", by_module)),
        tab("Source", source.listing(index)),
    ]


def _fate(index: Index, ops: list[Op]) -> str:
    places = Counter(place for op in ops if (place := index.place(op.id)))
    return ", ".join(
        name if len(places) == 1 else f"{name} {count}" for name, count in places.items()
    )


def decompose(index: Index) -> Tabs:
    found = list(decompositions(index))
    kinds = defaultdict(list)
    for each in found:
        hops = [tally(op.op for op in each.pieces), tally(each.by_backend), tally(each.by_inductor)]
        kinds[
            op_label(each.call.op),
            each.decision,
            each.note or each.decided_by,
            hops[0],
            hops[1] if hops[1] != hops[0] else "",
            hops[2],
        ].append(each)
    columns = (
        "decision:status, decided by, into, after the backend's table, after Inductor, runs "
        "on:backend"
    )
    by_op = (
        (
            (op, len(each), *rest, _fate(index, ops := [p for e in each for p in e.pieces])),
            [p.id for p in ops],
        )
        for (op, *rest), each in sorted(kinds.items(), key=lambda item: -len(item[1][0].pieces))
    )
    calls = (
        (
            (
                e.call.id,
                op,
                blocks.place(e.call.site),
                *rest,
                _fate(index, e.pieces),
            ),
            [p.id for p in e.pieces],
        )
        for e, (op, *rest) in sorted(
            ((e, key) for key, each in kinds.items() for e in each),
            key=lambda pair: pair[0].call.id,
        )
    )
    return [
        tab("By op", table(f"ATen op:code, calls:int, {columns}", by_op)),
        tab(
            "Flow",
            note("The decomposed ops with the most pieces, and where each piece runs."),
            blocks.plot(lowering.flow(index)),
        ),
        tab("Every call", table(f"#:int, ATen op:code, line, {columns}", calls)),
        tab("Edge passes", passes.explorer(index, "decompose")),
    ]


def strip(index: Index) -> Block | None:
    def place(op: Op) -> tuple[str | None, str]:
        partition = index.partition_of.get(op.id)
        return index.place(op.id), partition.id if partition else "CPU"

    ops = index.record.ops
    if not index.record.partitions:
        return None
    # The emitted program gives the true order; until then the graph's order stands in.
    rows = index.record.program.instructions if index.record.program else ()
    ordered = [ops[op_id] for op_id in dict.fromkeys(op_id for row in rows for op_id in row.op_ids)]
    title = "Execution order" if ordered else "Graph order"
    runs = [(*key, [op.id for op in run]) for key, run in itertools.groupby(ordered or ops, place)]
    return {"type": "strip", "title": title, "runs": runs}


def _rolled_up(
    index: Index, key: Callable[[Op], str | None], ops: list[Op] | tuple[Op, ...]
) -> Iterator[Row]:
    groups = defaultdict(list)
    for op in ops:
        groups[key(op)].append(op.id)
    counted = [(name, ids, sum(index.place(i) == CPU for i in ids)) for name, ids in groups.items()]
    for name, ids, on_cpu in sorted(counted, key=lambda row: -row[2]):
        yield (name, len(ids), on_cpu, 1 - on_cpu / len(ids), index.ms(ids)), ids


def tag(index: Index) -> Tabs:
    record = index.record
    if not record.partitions and not record.refusals:
        return []
    ops = (
        (
            (
                op.id,
                _method(index, op.method),
                op_label(op.op),
                op.branch,
                blocks.place(op.site),
                index.place(op.id),
                held.id if (held := index.partition_of.get(op.id)) else None,
                index.reason(op.id),
                index.reason_kind(op.id),
            ),
            (op.id,),
        )
        for op in record.ops
    )
    found = sorted(
        causes(index), key=lambda c: (-(index.ms(op.id for op in c.ops) or 0), -len(c.ops))
    )
    why = (
        (
            (c.message, len(c.ops), index.ms(op.id for op in c.ops)),
            [op.id for op in sorted(c.ops, key=lambda op: op is not c.lead)],
        )
        for c in found
    )
    partitions = (
        (
            (
                p.id,
                _method(index, p.method),
                p.backend,
                len(p.op_ids),
                tally(record.ops[i].op for i in p.op_ids),
                p.input_bytes,
                p.output_bytes,
                p.constant_bytes,
                index.partition_ms.get(p.id),
            ),
            p.op_ids,
        )
        for p in record.partitions
    )
    constants = (
        (
            (
                c.name,
                _method(index, c.method),
                c.kind,
                c.bytes,
                c.partition or "not tagged",
                len(c.op_ids) or 0,
                None if c.op_ids else "unused",
            ),
            c.op_ids,
        )
        for c in record.constants
    )
    refusals = (
        (
            (
                r.op_id,
                op_label(record.ops[r.op_id].op),
                r.partitioner,
                index.place(r.op_id),
                r.reason,
                r.kind,
            ),
            (r.op_id,),
        )
        for r in record.refusals
    )
    reasons = (
        ((row[0], row[1], row[4]), ids)
        for row, ids in _rolled_up(index, lambda op: index.reason(op.id), index.cpu_ops)
    )
    counts = "ops:int, on the CPU:int, delegated:percent, time:ms"
    several = (
        len({refusal.partitioner for refusal in record.refusals}) > 1 or len(record.backends) > 1
    )
    return [
        tab("Causes", table("why ops stay on the CPU, ops:int, time:ms", why)),
        tab(
            "Ops",
            note(
                "Words in quotes are the partitioner's own (reported). The rest was established "
                "from its registry and checks (derived)."
                if index.cpu_ops
                else None
            ),
            table(
                "#:int, method:status, op:code, branch, line, runs on:backend, partition, "
                "reason, basis:status",
                ops,
            ),
        ),
        tab(
            "Partitions",
            table(
                "partition, method:status, backend:backend, ops:int, holds, bytes in:bytes, "
                "bytes out:bytes, constants:bytes, time:ms",
                partitions,
            ),
        ),
        tab(
            "Refusals",
            table(
                "#:int, op:code, declined by:status, runs on:backend, reason, basis:status",
                refusals,
            ),
        )
        if several
        else None,
        tab(
            "By module",
            table(
                f"module, {counts}",
                _rolled_up(index, lambda op: op.site.module or "(top module)", record.ops),
            ),
        ),
        tab(
            "By op",
            table(f"op:code, {counts}", _rolled_up(index, lambda op: op_label(op.op), record.ops)),
        ),
        tab("By reason", table("reason, ops:int, time:ms", reasons)),
        tab("Source", source.listing(index)),
        tab("Graph", {"type": "graph"}),
        tab(
            "Constants",
            table(
                "name, method:status, kind:status, size:bytes, tagged for, readers:int, note",
                constants,
            ),
        ),
    ]
