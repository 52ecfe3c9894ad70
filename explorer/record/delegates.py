"""What is known of a delegate's runtime: the driver under it, and the calls that it fails on."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from explorer.record.graph import Suggestion

# A `missing_op` stops the program from loading too. An `approximation` is often within tolerance.
FaultEffect = Literal["missing_op", "load", "execute", "wrong_numbers", "approximation"]
KEEP = "keep_on_cpu:"


@dataclass(frozen=True)
class Driver:
    """The driver that a backend ran on. A software one does a GPU's work on the CPU."""

    backend: str
    name: str
    is_software: bool = False

    def __str__(self) -> str:
        return f"the {'software ' if self.is_software else ''}driver {self.name}"


@dataclass(frozen=True)
class DelegateFault:
    """A call in a delegate's serialised graph, of a kind on which its runtime is known to fail.

    Attributes:
        rule: The name of the kind of fault.
        call: The name of the serialised call. Empty for a fault of the whole graph.
        reason: What the runtime does wrong, as a clause with no full stop.
        seen_on: The runtime and the driver on which such a call failed.
        is_this_release: Whether that runtime stands for the release that lowered the program.
        error: A regular expression for the runtime's error. Empty where it gives none.
    """

    rule: str
    effect: FaultEffect
    call: str
    reason: str
    seen_on: str
    is_this_release: bool
    suggestion: Suggestion
    error: str = ""
    partition: str = ""
    op_ids: tuple[int, ...] = ()

    @property
    def changes_numbers(self) -> bool:
        """Whether the program runs in spite of it, and only its outputs show it."""
        return self.effect in ("wrong_numbers", "approximation")

    @property
    def outcome(self) -> str:
        """What the program then does, such as `does not load`."""
        if self.changes_numbers:
            return "gives wrong numbers"
        return "does not run" if self.effect == "execute" else "does not load"

    @property
    def stops_the_program(self) -> bool:
        """Whether the program is expected not to run, on its own release's runtime."""
        return self.is_this_release and not self.changes_numbers

    def suggestion_among(self, faults: Iterable["DelegateFault"]) -> Suggestion:
        """The fault's advice, with a `keep_on_cpu` widened to cover all of these faults.

        An approximation is left for the user to choose.
        """
        others = (each for each in faults if each.effect != "approximation")
        fixes = [each.suggestion.fix or "" for each in (self, *others)]
        ops = sorted({fix.removeprefix(KEEP) for fix in fixes if fix.startswith(KEEP)})
        if not fixes[0].startswith(KEEP) or len(ops) == 1:
            return self.suggestion
        advice = "The fix stops it, and the other ops with known faults, from being delegated."
        return replace(self.suggestion, fix=KEEP + ",".join(ops), advice=advice)
