"""Lowers a search's candidates: in this process, or ahead of time on an executor."""

import concurrent.futures
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from explorer.capture.stages import Progress
from explorer.errors import MachineFault
from explorer.optimizer.interleaved import KeptProgram, last_program
from explorer.optimizer.points import Batch, Point, PointResult
from explorer.pipeline.experiment import Experiment
from explorer.recipe import fixes
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record

# A candidate's fixes, besides any that the caller gave.
Fixes = tuple[str, ...]


@dataclass(frozen=True)
class Attempt:
    """A candidate that has been lowered: its fixes, its run, and its program if one was emitted."""

    fixes: Fixes
    record: Record
    program: KeptProgram | None


class Lowerer:
    """Lowers candidates in this process, each as `recipe` with further fixes."""

    def __init__(self, experiment: Experiment, recipe: Recipe, progress: Progress) -> None:
        self.experiment, self.recipe, self.progress = experiment, recipe, progress

    def expect(self, candidates: Sequence[Fixes]) -> None:
        """Announce the candidates that may be asked for next, so that they can be begun early."""

    def lower(self, candidate: Fixes, until: str = "benchmark") -> Attempt:
        """Run a candidate up to the stage `until`."""
        recipe = fixes.applied(self.recipe, candidate)
        record = self.experiment.run(recipe, until, self.progress)
        return Attempt(candidate, record, last_program(self.experiment))

    def close(self) -> None:
        """Stop any lowering that was begun early."""


class OnExecutor(Lowerer):
    """Lowers the expected candidates on an executor. `point` describes the baseline."""

    def __init__(self, local: Lowerer, executor: concurrent.futures.Executor, point: Point) -> None:
        super().__init__(local.experiment, local.recipe, local.progress)
        self._batch, self._point = Batch(executor), point
        self._futures: dict[Fixes, concurrent.futures.Future[PointResult]] = {}

    def expect(self, candidates: Sequence[Fixes]) -> None:
        for outdated in self._futures.keys() - set(candidates):
            self._futures.pop(outdated).cancel()
        for candidate in (each for each in candidates if each not in self._futures):
            arguments: dict[str, Any] = {
                **self._point.arguments,
                "fixes": (*self.recipe.fixes, *candidate),
            }
            point = dataclasses.replace(self._point, arguments=arguments, keeps_program=True)
            self._futures[candidate] = self._batch.submit(point)

    def lower(self, candidate: Fixes, until: str = "benchmark") -> Attempt:
        """Wait for a candidate that was sent, and lower any other in this process.

        The baseline is never sent, since timing needs its export here.
        """
        if until != "benchmark" or candidate not in self._futures:
            return super().lower(candidate, until)
        result = self._futures.pop(candidate).result()
        if result.record is None:
            raise MachineFault(result.error)
        return Attempt(candidate, result.record, result.program)

    def close(self) -> None:
        self.expect([])
        self._batch.kill()
