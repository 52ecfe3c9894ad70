"""The tables of the graph: its inputs, ops, decompositions and partitions."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import Struct

from explorer.analysis.causes import causes
from explorer.analysis.decomposition import decompositions
from explorer.analysis.estimates import op_cycles
from explorer.analysis.index import Index
from explorer.analysis.quantization import precisions
from explorer.analysis.tables.rows import Private, row_from, run_table
from explorer.record.graph import Shape, Site


@dataclass(frozen=True, kw_only=True)
class InputRow:
    """A dynamic axis of an input, or the input itself where it has none.

    For a dynamic axis, `example` is its size in the example, and `bound` its largest size.
    """

    method: str
    name: str
    shape: Shape | None
    dtype: str
    axis: int | None = None
    symbol: str | None = None
    example: int | None = None
    bound: int | None = None
    minimum: Private[int | None] = None
    declared_maximum: Private[int | None] = None


@run_table("inputs", InputRow)
def input_rows(index: Index) -> Iterator[InputRow]:
    """The rows of `run.inputs`."""
    for each in index.record.inputs:
        row = InputRow(method=each.method, name=each.name, shape=each.shape, dtype=each.dtype)
        if not each.axes:
            yield row
        for axis in each.axes:
            yield dataclasses.replace(
                row,
                axis=axis.index,
                symbol=axis.symbol,
                example=axis.example,
                bound=axis.bound,
                minimum=axis.lower,
                declared_maximum=axis.declared_upper,
            )


class OpRow(Struct, frozen=True, kw_only=True):
    """An op of the edge graph.

    `op` is spelled like `aten.mm.default`. `origin_op` is the ATen op that it came from, and
    `origin` is that call's id in `decompositions`. The `op_ids` of other tables are values of `id`.

    `backend` and `partition` are null for an op that is not delegated, and `reason` then says why.
    `time_kind` is `measured`, or `shared` where the op has a part of the time of a fused kernel.
    """

    id: int
    method: str
    op: str
    origin_op: str | None
    module: str
    file: str | None
    line: int | None
    out_shape: Shape | None
    out_dtype: str | None
    backend: str | None
    partition: str | None
    reason: str | None
    reason_kind: str | None
    time_ms: float | None
    time_kind: str | None
    name: str
    origin: int | None
    branch: str | None
    precision: str | None
    cycles: int | None
    site: Private[Site]
    # Its backend, or `cpu`, or None before tagging.
    place: Private[str | None]


@run_table("ops", OpRow)
def op_rows(index: Index) -> Iterator[OpRow]:
    """The rows of `run.ops`, in order of op id."""
    cycles = op_cycles(index)
    for op, precision in zip(index.record.ops, precisions(index), strict=True):
        partition = index.partition_of.get(op.id)
        yield OpRow(
            id=op.id,
            method=op.method,
            op=op.op,
            origin_op=index.origin_op(op),
            module=op.site.module,
            file=op.site.file,
            line=op.site.line,
            out_shape=op.out_shape,
            out_dtype=op.out_dtype,
            backend=partition.backend if partition else None,
            partition=partition.id if partition else None,
            reason=index.reason(op.id),
            reason_kind=index.reason_kind(op.id),
            time_ms=index.op_ms.get(op.id),
            time_kind=index.time_kind(op.id),
            name=op.name,
            origin=op.origin,
            branch=op.branch,
            precision=precision,
            cycles=cycles.get(op.id),
            site=op.site,
            place=index.place(op.id),
        )


class DecompositionRow(Struct, frozen=True, kw_only=True):
    """An ATen call, and the ops that it became.

    `into` names the edge ops that the call became. For an AOTI backend, `backend_into` names its
    ops after the backend's own decompositions and passes, and `inductor_into` after Inductor's.
    """

    origin_op: str
    decision: str
    decided_by: str | None
    into: list[str]
    file: str | None
    line: int | None
    origin: int
    method: str
    module: str
    op_ids: list[int]
    note: str | None
    backend_into: list[str]
    inductor_into: list[str]
    site: Private[Site]


@run_table("decompositions", DecompositionRow)
def decomposition_rows(index: Index) -> Iterator[DecompositionRow]:
    """The rows of `run.decompositions`."""
    for each in decompositions(index):
        call = each.call
        yield DecompositionRow(
            origin_op=call.op,
            decision=each.decision,
            decided_by=each.decided_by,
            into=[op.op for op in each.pieces],
            file=call.site.file,
            line=call.site.line,
            origin=call.id,
            method=call.method,
            module=call.site.module,
            op_ids=[op.id for op in each.pieces],
            note=each.note,
            backend_into=each.by_backend,
            inductor_into=each.by_inductor,
            site=call.site,
        )


class RefusalRow(Struct, frozen=True, kw_only=True):
    """A partitioner's refusal of an op.

    An op that a later partitioner took is listed too. `reason_kind` is `reported` by the
    partitioner, `derived` by the explorer, or `unknown`. `cause_op_id` is another op that the
    reason points to.
    """

    op_id: int
    partitioner: str
    reason: str
    reason_kind: str
    cause_op_id: int | None
    op: Private[str]
    # Where the op runs in the end.
    place: Private[str | None]


@run_table("refusals", RefusalRow)
def refusal_rows(index: Index) -> Iterator[RefusalRow]:
    """The rows of `run.refusals`, including ops that a later partitioner took."""
    for refusal in index.record.refusals:
        yield row_from(
            RefusalRow,
            refusal,
            reason_kind=refusal.kind,
            op=index.record.ops[refusal.op_id].op,
            place=index.place(refusal.op_id),
        )


class CauseRow(Struct, frozen=True, kw_only=True):
    """Why some ops are not delegated.

    `file` and `line` are those of the op to look at first.
    """

    kind: str
    message: str
    op_ids: list[int]
    file: str | None
    line: int | None
    time_ms: float | None
    evidence: str
    named_op_id: Private[int]


@run_table("causes", CauseRow)
def cause_rows(index: Index) -> Iterator[CauseRow]:
    """The rows of `run.causes`."""
    for cause in causes(index):
        op_ids = [op.id for op in cause.ops]
        yield row_from(
            CauseRow,
            cause,
            op_ids=op_ids,
            file=cause.lead.site.file,
            line=cause.lead.site.line,
            time_ms=index.ms(op_ids),
            named_op_id=cause.named.id,
        )


class PartitionRow(Struct, frozen=True, kw_only=True):
    """One delegate, with the bytes that go in and out of it.

    `ops` is the number of its ops.
    """

    partition: str
    method: str
    backend: str
    ops: int
    input_bytes: int
    output_bytes: int
    time_ms: float | None
    constant_bytes: int
    op_ids: list[int]


@run_table("partitions", PartitionRow)
def partition_rows(index: Index) -> Iterator[PartitionRow]:
    """The rows of `run.partitions`."""
    for partition in index.record.partitions:
        yield row_from(
            PartitionRow,
            partition,
            partition=partition.id,
            ops=len(partition.op_ids),
            time_ms=index.partition_ms.get(partition.id),
            op_ids=list(partition.op_ids),
        )


class ConstantRow(Struct, frozen=True, kw_only=True):
    """A parameter, a buffer or a constant tensor, with the ops that read it."""

    method: str
    name: str
    kind: str
    bytes: int
    partition: str | None
    op_ids: list[int]


@run_table("constants", ConstantRow)
def constant_rows(index: Index) -> Iterator[ConstantRow]:
    """The rows of `run.constants`."""
    for constant in index.record.constants:
        yield row_from(ConstantRow, constant, op_ids=list(constant.op_ids))
