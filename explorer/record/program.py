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
    """A range of bytes in a `.pte` or a `.ptd`. The parts of a file add up to its size.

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
    """A tensor's place in an arena. It is live from step `first` to step `last`.

    `symbols` are the dynamic sizes that `bytes` depends on, and `example_bytes` is its size on the
    example.
    """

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
    """One buffer of a method's memory plan.

    `shared` marks the one that holds the state of all methods, and is allocated once.
    """

    method: str
    arena: int
    bytes: int
    device: str = "cpu"
    shared: bool = False


@dataclass(frozen=True, slots=True)
class Instruction:
    """One instruction. `name` is the kernel (`aten::mm.out`) or the delegate's backend class.

    For a copy that `writes_back` a buffer or an input, `op_ids` holds the op that produced the new
    value, if that op is on the source line that does the write.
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
    """The contents of the emitted files: their parts, memory plans and instructions.

    Attributes:
        stored_state: The method and the name of each planned buffer whose starting value the files
            hold. None in a run that was saved without it.
        unplanned_outputs: The method and the position of each output that an app must give memory.
        lacks_weights: Whether a bare `.pte` reads weights from a `.ptd` that was not found.
    """

    parts: tuple[FilePart, ...]
    tensors: tuple[PlannedTensor, ...]
    arenas: tuple[Arena, ...]
    instructions: tuple[Instruction, ...]
    unplanned: tuple[tuple[str, str], ...] = ()
    methods: tuple[Method, ...] = ()
    stored_state: tuple[tuple[str, str], ...] | None = None
    unplanned_outputs: tuple[tuple[str, int], ...] = ()
    lacks_weights: bool = False

    def duplicate_of(self, part: FilePart) -> str | None:
        """The name and section of the earlier part that this one repeats, if any."""
        if part.same_as is None:
            return None
        first = self.parts[part.same_as]
        return f"{first.names[0]} in {first.section}"

    @property
    def shares_state(self) -> bool:
        """Whether the methods keep their mutable buffers in one arena."""
        return any(arena.shared for arena in self.arenas)

    @property
    def file_bytes(self) -> int:
        """The size of the `.pte` and any `.ptd` files together."""
        return sum(part.bytes for part in self.parts)

    @property
    def arena_bytes(self) -> int:
        """The planned memory on the host, over all methods."""
        return self.bytes_by_device.get("cpu", 0)

    @property
    def bytes_by_device(self) -> dict[str, int]:
        """The planned memory on each device. A shared arena counts once."""
        held = {(None if each.shared else each.method, each.arena): each for each in self.arenas}
        totals: dict[str, int] = {}
        for arena in held.values():
            totals[arena.device] = totals.get(arena.device, 0) + arena.bytes
        return totals

    def describe_arenas(self) -> str:
        """The planned memory in words, such as `4 kB arena`, followed by any other device's."""
        others = (item for item in self.bytes_by_device.items() if item[0] != "cpu")
        on_devices = (f"{units.size(size)} on {device}" for device, size in others)
        return ", ".join((f"{units.size(self.arena_bytes)} arena", *on_devices))
