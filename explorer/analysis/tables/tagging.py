"""The tables of what the partitioners took, and what they left."""

from collections.abc import Iterator
from dataclasses import dataclass

from explorer.analysis.causes import causes
from explorer.analysis.index import Index
from explorer.analysis.tables.columns import Int64, Private
from explorer.analysis.tables.registry import run_table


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
