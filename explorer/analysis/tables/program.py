"""The tables of the emitted program: its memory plan and its bytes."""

from collections.abc import Iterator
from dataclasses import dataclass

from explorer.analysis.index import Index
from explorer.analysis.tables.columns import Private
from explorer.analysis.tables.registry import run_table
from explorer.record.graph import Shape
from explorer.record.program import PlannedTensor


@dataclass(frozen=True, kw_only=True)
class MemoryRow:
    op_id: int | None
    method: str
    arena: int
    offset: int
    bytes: int
    first: int
    last: int
    name: str
    shape: Shape
    dtype: str
    example_bytes: int | None
    tensor: Private[PlannedTensor]


@run_table("memory", MemoryRow)
def memory_rows(index: Index) -> Iterator[MemoryRow]:
    program = index.record.program
    if program is None:
        return
    for tensor in program.tensors:
        yield MemoryRow(
            op_id=tensor.op_id,
            method=tensor.method,
            arena=tensor.arena,
            offset=tensor.offset,
            bytes=tensor.bytes,
            first=tensor.first,
            last=tensor.last,
            name=tensor.name,
            shape=tensor.shape,
            dtype=tensor.dtype,
            example_bytes=tensor.example_bytes,
            tensor=tensor,
        )


@dataclass(frozen=True, kw_only=True)
class FilePartRow:
    """A run of bytes in a file. `share` is of all the program's files together."""

    file: str
    section: str
    names: list[str]
    bytes: int
    op_ids: list[int]
    duplicate_of: str | None
    share: Private[float]


@run_table("file_parts", FilePartRow)
def file_part_rows(index: Index) -> Iterator[FilePartRow]:
    program = index.record.program
    if program is None:
        return
    total_bytes = program.file_bytes or 1
    for part in program.parts:
        yield FilePartRow(
            file=part.file,
            section=part.section,
            names=list(part.names),
            bytes=part.bytes,
            op_ids=list(part.op_ids),
            duplicate_of=program.duplicate_of(part),
            share=part.bytes / total_bytes,
        )
