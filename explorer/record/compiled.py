"""What a backend's own compiler made of a partition, and what it estimates that to cost."""

from dataclasses import dataclass

from explorer.record.graph import Suggestion
from explorer.record.passes import Line


@dataclass(frozen=True)
class Listing:
    """A partition in the backend's own `language`, such as MIL, with a line for each node."""

    partition: str
    language: str
    lines: tuple[Line, ...]


@dataclass(frozen=True, slots=True)
class EstimatedLayer:
    """One operation that the accelerator runs, with the edge ops that it works for.

    Attributes:
        sram_bytes: The SRAM that is in use while it runs.
        flash_bytes: Its weights, as they are stored.
        spilled_bytes: Its output, where that is written to slower memory for lack of SRAM.
        moves_data: Whether it only rearranges values.
    """

    kind: str
    op_ids: tuple[int, ...]
    cycles: int
    sram_bytes: int = 0
    flash_bytes: int = 0
    macs: int = 0
    spilled_bytes: int = 0
    moves_data: bool = False


@dataclass(frozen=True)
class SramShortage:
    """A partition needs more SRAM than there is.

    Attributes:
        assumed: Where the limit comes from, if the user did not set it.
        lost_cycles: What spilling to slower memory costs. None where it cannot spill.
    """

    needed_bytes: int
    limit_bytes: int
    suggestion: Suggestion
    assumed: str = ""
    lost_cycles: int | None = None

    @property
    def is_fatal(self) -> bool:
        """Whether the program cannot run in the SRAM that the user said there is."""
        return self.lost_cycles is None and not self.assumed


@dataclass(frozen=True)
class Estimate:
    """A compiler's estimate for one call of a partition.

    Attributes:
        tool, target: The compiler, and the hardware that it assumed.
        sram_bytes: The peak.
        flash_bytes: All of its read-only data, of which the layers' weights are most.
    """

    tool: str
    target: str
    clock_hz: float
    sram_bytes: int
    flash_bytes: int
    layers: tuple[EstimatedLayer, ...]
    shortage: SramShortage | None = None
    partition: str = ""

    @property
    def cycles(self) -> int:
        """The cycles of all its layers."""
        return sum(layer.cycles for layer in self.layers)


@dataclass(frozen=True)
class DelegateNeed:
    """Something that a delegate needs of the app or the device.

    Attributes:
        name: A few words for it, such as `iOS 17`.
        need: What the app must do, in a sentence with no full stop.
        subject, amount: Of the needs with one subject, the one with the largest amount holds.
    """

    name: str
    need: str
    detail: str = ""
    subject: str = ""
    amount: int = 0
    partition: str = ""
