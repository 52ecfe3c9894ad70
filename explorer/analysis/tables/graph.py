"""The tables of the graph: its inputs, ops, decompositions and partitions."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import Struct

from explorer.analysis.causes import causes
from explorer.analysis.decomposition import decompositions
from explorer.analysis.index import Index
from explorer.analysis.quantization import precisions
from explorer.analysis.tables.rows import Inferred, Int64, Private, run_table
from explorer.record.graph import Shape, Site


@dataclass(frozen=True, kw_only=True)
class InputRow:
    """A dynamic axis of an input, or the input itself where it has none."""

    method: str
    name: str
    shape: Shape | None
    dtype: str
    axis: Inferred[int | None] = None
    symbol: str | None = None
    example: Inferred[int | None] = None
    bound: Inferred[int | None] = None
    minimum: Private[int | None] = None
    declared_maximum: Private[int | None] = None


@run_table("inputs", InputRow)
def input_rows(index: Index) -> Iterator[InputRow]:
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
    """An op of the edge graph. `place` is its backend, or `cpu`, or None before tagging."""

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
    site: Private[Site]
    place: Private[str | None]


@run_table("ops", OpRow)
def op_rows(index: Index) -> Iterator[OpRow]:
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
            site=op.site,
            place=index.place(op.id),
        )


class DecompositionRow(Struct, frozen=True, kw_only=True):
    origin_op: str
    decision: str
    decided_by: str | None
    into: list[str]
    file: str | None
    line: int | None
    origin: Int64
    method: str
    module: str
    op_ids: list[int]
    note: str | None
    backend_into: list[str]
    inductor_into: list[str]
    site: Private[Site]


@run_table("decompositions", DecompositionRow)
def decomposition_rows(index: Index) -> Iterator[DecompositionRow]:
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


@dataclass(frozen=True, kw_only=True)
class RefusalRow:
    """A partitioner's refusal of an op. `place` is where the op runs in the end."""

    op_id: Int64
    partitioner: str
    reason: str
    reason_kind: str
    cause_op_id: int | None
    op: Private[str]
    place: Private[str | None]


@run_table("refusals", RefusalRow)
def refusal_rows(index: Index) -> Iterator[RefusalRow]:
    for refusal in index.record.refusals:
        yield RefusalRow(
            op_id=refusal.op_id,
            partitioner=refusal.partitioner,
            reason=refusal.reason,
            reason_kind=refusal.kind,
            cause_op_id=refusal.cause_op_id,
            op=index.record.ops[refusal.op_id].op,
            place=index.place(refusal.op_id),
        )


@dataclass(frozen=True, kw_only=True)
class CauseRow:
    """Why some ops stay on the CPU. `file` and `line` are those of the lead op."""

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
    for cause in causes(index):
        op_ids = [op.id for op in cause.ops]
        yield CauseRow(
            kind=cause.kind,
            message=cause.message,
            op_ids=op_ids,
            file=cause.lead.site.file,
            line=cause.lead.site.line,
            time_ms=index.ms(op_ids),
            evidence=cause.evidence,
            named_op_id=cause.named.id,
        )


@dataclass(frozen=True, kw_only=True)
class PartitionRow:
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
    for partition in index.record.partitions:
        yield PartitionRow(
            partition=partition.id,
            method=partition.method,
            backend=partition.backend,
            ops=len(partition.op_ids),
            input_bytes=partition.input_bytes,
            output_bytes=partition.output_bytes,
            time_ms=index.partition_ms.get(partition.id),
            constant_bytes=partition.constant_bytes,
            op_ids=list(partition.op_ids),
        )


@dataclass(frozen=True, kw_only=True)
class ConstantRow:
    method: str
    name: str
    kind: str
    bytes: int
    partition: str | None
    op_ids: list[int]


@run_table("constants", ConstantRow)
def constant_rows(index: Index) -> Iterator[ConstantRow]:
    for constant in index.record.constants:
        yield ConstantRow(
            method=constant.method,
            name=constant.name,
            kind=constant.kind,
            bytes=constant.bytes,
            partition=constant.partition,
            op_ids=list(constant.op_ids),
        )
