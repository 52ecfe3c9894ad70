"""The tables of the emitted program: its memory plan and its bytes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import Struct

from explorer.analysis.index import Index
from explorer.analysis.selective_build import kernel_calls
from explorer.analysis.tables.rows import Private, row_from, run_table
from explorer.record.graph import Shape
from explorer.record.program import Instruction, PlannedTensor


class MemoryRow(Struct, frozen=True, kw_only=True):
    """A tensor in the memory plan.

    The tensor is live from step `first` to step `last`. With dynamic shapes, `bytes` is what is
    planned, and `example_bytes` is what the example needs.
    """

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
    """The rows of `run.memory`."""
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


class FilePartRow(Struct, frozen=True, kw_only=True):
    """A range of bytes in a file.

    The parts of a file add up to its size. `names` has several entries where equal tensors are
    stored once.
    """

    file: str
    section: str
    names: list[str]
    bytes: int
    op_ids: list[int]
    duplicate_of: str | None
    # Of all the program's files together.
    share: Private[float]


@run_table("file_parts", FilePartRow)
def file_part_rows(index: Index) -> Iterator[FilePartRow]:
    """The rows of `run.file_parts`."""
    program = index.record.program
    if program is None:
        return
    total_bytes = program.file_bytes or 1
    for part in program.parts:
        yield row_from(
            FilePartRow,
            part,
            names=list(part.names),
            op_ids=list(part.op_ids),
            duplicate_of=program.duplicate_of(part),
            share=part.bytes / total_bytes,
        )


class InstructionRow(Struct, frozen=True, kw_only=True):
    """One instruction of a method, such as a kernel call or a delegate call."""

    method: str
    index: int
    kind: str
    name: str
    partition: str | None
    op_ids: list[int]


@run_table("instructions", InstructionRow)
def instruction_rows(index: Index) -> Iterator[InstructionRow]:
    """The rows of `run.instructions`."""
    for row in _instructions(index):
        yield row_from(InstructionRow, row, op_ids=list(row.op_ids))


@dataclass(frozen=True, kw_only=True)
class MethodRow:
    """A method's signature in the file, and its number of instructions."""

    method: str
    inputs: list[str]
    outputs: list[str]
    instructions: int


@run_table("methods", MethodRow)
def method_rows(index: Index) -> Iterator[MethodRow]:
    """The rows of `run.methods`."""
    counts = Counter(row.method for row in _instructions(index))
    for each in index.record.program.methods if index.record.program else ():
        yield MethodRow(
            method=each.name,
            inputs=list(each.inputs),
            outputs=list(each.outputs),
            instructions=counts[each.name],
        )


@dataclass(frozen=True, kw_only=True)
class OperatorRow:
    """A kernel that the runtime must have.

    `name` is spelled as a selective build takes it.
    """

    name: str
    calls: int
    op_ids: list[int]


@run_table("operators", OperatorRow)
def operator_rows(index: Index) -> Iterator[OperatorRow]:
    """The rows of `run.operators`, by name."""
    for name, own in kernel_calls(index).items():
        op_ids = [op_id for row in own for op_id in row.op_ids]
        yield OperatorRow(name=name, calls=len(own), op_ids=op_ids)


def _instructions(index: Index) -> tuple[Instruction, ...]:
    return index.record.program.instructions if index.record.program else ()
