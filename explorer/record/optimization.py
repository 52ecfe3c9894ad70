"""The trials that `optimize` made in its search for a faster program."""

from dataclasses import dataclass
from typing import Literal

from explorer.record.measurements import Timing
from explorer.record.run import Record

TrialOutcome = Literal[
    "baseline", "kept", "no gain", "too noisy", "slower", "wrong", "inaccurate", "not judged",
    "failed", "interrupted",
]  # fmt: skip
Ending = Literal["finished", "budget", "interrupted", "device fault"]


@dataclass(frozen=True)
class InTurn:
    """The timings of two programs that were timed in turn, so that their rounds pair up."""

    before: Timing
    after: Timing


@dataclass(frozen=True)
class Trial:
    """One set of fixes, lowered and measured.

    Attributes:
        added: The fixes that it adds to the best trial so far.
        dropped: Those of the best trial's fixes that it leaves out.
        against_baseline, against_best: Its timings in turn with those trials; None if not timed.
    """

    added: tuple[str, ...]
    record: Record
    outcome: TrialOutcome
    against_baseline: InTurn | None = None
    against_best: InTurn | None = None
    dropped: tuple[str, ...] = ()


@dataclass(frozen=True)
class Search:
    """The trials of one search, starting with the baseline.

    `best` is a position in `trials`, or None if no program is correct. `fault` says what
    became of the device, if that ended the search.
    """

    trials: tuple[Trial, ...]
    best: int | None
    ending: Ending
    seconds: float
    fault: str = ""
