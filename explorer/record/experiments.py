"""What experiments on a lowering showed: the fewest ops that fail, and what changes do."""

from dataclasses import dataclass
from typing import Literal

from explorer.record.graph import Suggestion
from explorer.record.measurements import Check

# The name of a change that is no fix.
FIXED_SIZES = "fixed sizes"
DelegationOutcome = Literal["delegated", "still not delegated", "no quicker", "fails"]


@dataclass(frozen=True)
class Reduction:
    """The smallest set of ATen calls found that reproduces the run's failure.

    Attributes:
        aten_ids: Empty where the failure came back in no part of the graph that was tried.
        finished: False where the time ran out, so that a smaller set may exist.
    """

    aten_ids: tuple[int, ...]
    attempts: int
    seconds: float
    finished: bool


@dataclass(frozen=True)
class LineCost:
    """The profiled time of some source lines, and its share of the call."""

    ms: float
    share: float


@dataclass(frozen=True)
class DelegationTry:
    """A change that was tried on a costly op, to have it delegated.

    Attributes:
        change: A fix, or else a change in words.
        shown: What it shows of the op, such as "It is delegated once it computes in float32."
        suggestion: The advice, in the last try of a change that helped.
    """

    op_id: int
    change: str
    on_whole: bool
    outcome: DelegationOutcome
    shown: str = ""
    suggestion: Suggestion | None = None


@dataclass(frozen=True)
class ReplayedPass:
    """A partition's results in eager after one pass, compared with those before any pass.

    Attributes:
        turn: How often a pass of this name had already run on the partition.
        ok: None where the step could not be checked. `detail` then says why.
    """

    partition: str
    name: str
    turn: int
    ok: bool | None
    relative_error: float | None = None
    detail: str = ""


@dataclass(frozen=True)
class Overflow:
    """An op with a value beyond float16's range. `size` is its largest magnitude in float32."""

    op_id: int
    size: float


@dataclass(frozen=True)
class Replay:
    """The results of running the delegates' graphs in eager, which tests passes but not kernels.

    Attributes:
        checks: The whole program's outputs, simulated that way where no runtime could run it.
        precision: The narrower dtype that values were rounded to, if the delegates compute in one.
        overflow: The op whose overflow in that dtype first makes the outputs wrong.
        in_float32: How to have the backend compute in float32 instead.
        reference_model: The name of what ran the delegates in place of eager, if anything did.
    """

    passes: tuple[ReplayedPass, ...] = ()
    checks: tuple[Check, ...] = ()
    precision: str | None = None
    overflow: Overflow | None = None
    in_float32: Suggestion | None = None
    reference_model: str = ""
