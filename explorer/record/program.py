"""The emitted program: its bytes, its memory plan and its instructions."""

from dataclasses import dataclass
from typing import Literal

from explorer.record.graph import Shape

# How the program file is named in `FilePart.file`, wherever it was written.
PTE = "model.pte"
InstructionKind = Literal["kernel", "delegate", "other"]


@dataclass(frozen=True)
class FilePart:
    """A run of bytes in a file. The parts of a file add up to its size.

    `names` has several entries when equal tensors are stored once. `same_as` is the position
    of an earlier part that holds the same weight.
    """

    file: str
    section: str
    names: tuple[str, ...]
    bytes: int
    op_ids: tuple[int, ...] = ()
    same_as: int | None = None


@dataclass(frozen=True)
class PlannedTensor:
    method: str
    name: str
    op_id: int | None
    arena: int
    offset: int
    bytes: int
    first: int
    last: int
    shape: Shape
    dtype: str
    example_bytes: int | None = None
    symbols: tuple[str, ...] = ()


@dataclass(frozen=True)
class Arena:
    method: str
    arena: int
    bytes: int


@dataclass(frozen=True)
class Instruction:
    """`name` is the kernel (`aten::mm.out`) or the delegate's backend class."""

    method: str
    index: int
    name: str
    op_ids: tuple[int, ...]
    partition: str | None = None
    kind: InstructionKind = "other"


@dataclass(frozen=True)
class Program:
    parts: tuple[FilePart, ...]
    tensors: tuple[PlannedTensor, ...]
    arenas: tuple[Arena, ...]
    instructions: tuple[Instruction, ...]
    unplanned: tuple[tuple[str, str], ...] = ()

    def duplicate_of(self, part: FilePart) -> str | None:
        """Words for the earlier part that this one repeats."""
        if part.same_as is None:
            return None
        first = self.parts[part.same_as]
        return f"{first.names[0]} in {first.section}"

    @property
    def file_bytes(self) -> int:
        return sum(part.bytes for part in self.parts)

    @property
    def arena_bytes(self) -> int:
        return sum(arena.bytes for arena in self.arenas)
