"""What a search for a quicker program tried."""

from dataclasses import dataclass
from typing import Literal

from explorer.record.measurements import Timing
from explorer.record.run import Record

TrialOutcome = Literal[
    "baseline", "kept", "no gain", "too noisy", "slower", "wrong", "inaccurate", "not judged",
    "failed", "interrupted",
]  # fmt: skip
Ending = Literal["finished", "budget", "interrupted"]


@dataclass(frozen=True)
class InTurn:
    """Two programs, timed in alternate calls. Each timing's rounds pair with the other's."""

    before: Timing
    after: Timing


@dataclass(frozen=True)
class Trial:
    """One set of fixes, lowered and measured.

    Attributes:
        added: The fixes that it has and the best before it had not.
        against_baseline, against_best: None where it was not timed.
    """

    added: tuple[str, ...]
    record: Record
    outcome: TrialOutcome
    against_baseline: InTurn | None = None
    against_best: InTurn | None = None


@dataclass(frozen=True)
class Search:
    """The baseline comes first. `best` is a position in `trials`, or None if none is right."""

    trials: tuple[Trial, ...]
    best: int | None
    ending: Ending
    seconds: float
