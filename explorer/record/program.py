"""The emitted program: its bytes, its memory plan and its instructions."""

from dataclasses import dataclass
from typing import Literal

from explorer.record.graph import Shape
from explorer.util import units

# How the program file is named in `FilePart.file`, wherever it was written.
PTE = "model.pte"
InstructionKind = Literal["kernel", "delegate", "other"]


@dataclass(frozen=True, slots=True)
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


@dataclass(frozen=True, slots=True)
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
    """`shared` marks the one that holds the state of all methods, and is allocated once."""

    method: str
    arena: int
    bytes: int
    device: str = "cpu"
    shared: bool = False


@dataclass(frozen=True, slots=True)
class Instruction:
    """`name` is the kernel (`aten::mm.out`) or the delegate's backend class.

    A copy that `writes_back` a buffer or an input has the op that gave the new value, if that is
    on the line that writes.
    """

    method: str
    index: int
    name: str
    op_ids: tuple[int, ...]
    partition: str | None = None
    kind: InstructionKind = "other"
    writes_back: str | None = None


@dataclass(frozen=True)
class Method:
    """A method's signature in the file. A dynamic tensor has its largest sizes, as in `≤32`."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Program:
    parts: tuple[FilePart, ...]
    tensors: tuple[PlannedTensor, ...]
    arenas: tuple[Arena, ...]
    instructions: tuple[Instruction, ...]
    unplanned: tuple[tuple[str, str], ...] = ()
    methods: tuple[Method, ...] = ()

    def duplicate_of(self, part: FilePart) -> str | None:
        """Words for the earlier part that this one repeats."""
        if part.same_as is None:
            return None
        first = self.parts[part.same_as]
        return f"{first.names[0]} in {first.section}"

    @property
    def shares_state(self) -> bool:
        return any(arena.shared for arena in self.arenas)

    @property
    def file_bytes(self) -> int:
        return sum(part.bytes for part in self.parts)

    @property
    def arena_bytes(self) -> int:
        """In the host's memory."""
        return self.bytes_by_device.get("cpu", 0)

    @property
    def bytes_by_device(self) -> dict[str, int]:
        held = {(None if each.shared else each.method, each.arena): each for each in self.arenas}
        totals: dict[str, int] = {}
        for arena in held.values():
            totals[arena.device] = totals.get(arena.device, 0) + arena.bytes
        return totals

    def describe_arenas(self) -> str:
        """`4 kB arena`, with that of any other device."""
        others = (item for item in self.bytes_by_device.items() if item[0] != "cpu")
        on_devices = (f"{units.size(size)} on {device}" for device, size in others)
        return ", ".join((f"{units.size(self.arena_bytes)} arena", *on_devices))
