"""A run to look into, with the two functions that its experiments use: to lower, and to run."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch.fx import Node

from explorer.arguments import Settings
from explorer.capture.exported import aten_ids
from explorer.capture.observation import Artefacts, Observation
from explorer.capture.stages import StageReporter
from explorer.devices.device import MethodCall, Result
from explorer.lower.variants import AS_EMITTED, Variant
from explorer.recipe.recipe import Recipe
from explorer.record.run import Failure, Record
from explorer.sources.eager import EagerModel
from explorer.sources.workload import Workload


class OutOfTime(Exception):
    """A search was about to make another lowering, and `search_seconds` had run out."""


class Budget:
    """The time limit that a run's searches share. It starts when a search first checks it."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._deadline: float | None = None

    def has_time(self, seconds: float = 0.0) -> bool:
        """Whether more than so many seconds are left."""
        if self._deadline is None:
            self._deadline = time.monotonic() + self.seconds
        return time.monotonic() + seconds < self._deadline

    def check(self, seconds: float = 0.0) -> None:
        """Raise `OutOfTime` unless more than so many seconds are left."""
        if not self.has_time(seconds):
            raise OutOfTime


class Lower(Protocol):
    """Takes any model through the pipeline as far as `until`, and returns a record of its own."""

    def __call__(
        self, workload: Workload, recipe: Recipe, until: str, settings: Settings
    ) -> Record: ...


class Run(Protocol):
    """Makes calls on one fresh load of the run's program, or of a variant of it.

    It raises `DidNotLower` for the variant, and `RunFailed` for a call.
    """

    def __call__(
        self, calls: Sequence[MethodCall], variant: Variant = AS_EMITTED, *, lazily: bool = True
    ) -> list[Result]: ...


@dataclass(frozen=True)
class Case:
    """The run that is being diagnosed.

    Attributes:
        model: The eager model that the program's outputs must match.
        budget: The time that all of the run's searches share.
        until: The last stage that the run was asked for.
    """

    observation: Observation
    recipe: Recipe
    workload: Workload
    settings: Settings
    model: EagerModel
    budget: Budget
    lower: Lower
    run: Run
    until: str = "verify"

    @property
    def record(self) -> Record:
        """The run's record, to which the diagnosis is added."""
        return self.observation.record

    @property
    def stages(self) -> StageReporter:
        """Where progress is reported."""
        return self.observation.stages

    @property
    def artefacts(self) -> Artefacts:
        """The graphs that the lowering made."""
        return self.observation.artefacts

    def call_at(self, failure: Failure) -> Node | None:
        """The exported graph's call at which a failure is placed."""
        if failure.op_id is not None:
            return self.call_of(self.record.ops[failure.op_id].origin)
        here = (failure.op, failure.file, failure.line)
        calls = (e.id for e in self.record.aten if (e.op, e.site.file, e.site.line) == here)
        return self.call_of(next(calls, None))

    def call_of(self, aten_id: int | None) -> Node | None:
        """The exported graph's node for an ATen call."""
        ids = aten_ids(self.artefacts.programs)
        return next((node for node, at in ids.items() if at == aten_id), None)
