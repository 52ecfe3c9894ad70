"""What `verify` saw of the run's failure, which `diagnose` needs to search for its place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from explorer.devices.device import Result
from explorer.measure.judge import Judge
from explorer.record.measurements import Check
from explorer.sources.calls import PlannedCall

if TYPE_CHECKING:
    from explorer.measure.steps import EagerSteps, StepJudge


@dataclass(frozen=True)
class CallFails:
    """A call that does not run, with an error that names no op. `inputs` are flat."""

    method: str
    inputs: list[Any]


@dataclass(frozen=True)
class OutputIsWrong:
    """A call from a fresh load whose outputs differ from eager's.

    Attributes:
        compare: Checks another program's outputs for the same call. None where no program runs
            here, and the difference was seen in simulation.
    """

    method: str
    inputs: list[Any]
    judge: Judge
    expected: list[Any]
    compare: Callable[[list[Any]], tuple[Check, ...]] | None


@dataclass(frozen=True)
class StepIsWrong:
    """A step of a sequence that is wrong or does not run, though it is right from a fresh load.

    Attributes:
        steps: The sequence, which ends with that step.
        inputs: That step's flat inputs, as the earlier steps left them.
        ran: Whether the program ran that step.
        in_eager: Makes a runner of these steps, given an eager model for each method.
    """

    steps: Sequence[PlannedCall]
    inputs: list[Any]
    judge: "StepJudge"
    expected: Result
    ran: bool
    in_eager: "Callable[[Mapping[str, Any]], EagerSteps]"

    @property
    def number(self) -> int:
        """The wrong step's position in the sequence."""
        return len(self.steps) - 1


Symptom = CallFails | OutputIsWrong | StepIsWrong
