"""One lowering under observation: the parts that the hooks report to."""

import dataclasses
from typing import Any

from explorer.capture.artefacts import Artefacts
from explorer.capture.passes import PassRecorder
from explorer.capture.stages import StageReporter


class Stop(BaseException):
    """Ends a lowering early from inside upstream's call, which catches only `Exception`."""


class Driver:
    """Whoever runs the lowering, told of each point at which it could end.

    This one is a user's own script, which is never stopped or silenced. The pipeline's raises
    `Stop`.
    """

    hides_output = False

    def exported(self, observation: "Observation") -> None:
        """A script has handed its exported programs to ExecuTorch."""

    def decomposed(self, observation: "Observation") -> None:
        """The edge ops have their ids, and no partitioner has tagged them."""

    def tagged(self, observation: "Observation") -> None:
        """A round of tagging has ended, and its backends are next."""

    def emitted(self, observation: "Observation") -> None:
        """The program has been made."""

    def last_stage(self, observation: "Observation") -> str | None:
        """The stage after which the present round's backends may stop; None if they may not."""
        return None


class Observation:
    """A record being written, with its stage reporter, its pass recorder and its artefacts."""

    def __init__(self, stages: StageReporter, driver: Driver) -> None:
        self.stages, self.driver = stages, driver
        self.record = stages.record
        self.passes = PassRecorder(stages)
        self.artefacts = Artefacts()

    def keep(self, **artefacts: Any) -> None:
        self.artefacts = dataclasses.replace(self.artefacts, **artefacts)

    def fork(self) -> "Observation":
        """A copy that can go another way from here."""
        twin = Observation(self.stages.for_copy(self.record.copy()), self.driver)
        twin.artefacts = self.artefacts
        return twin
