"""Keeps the stages' statuses, times and log in the record while a lowering is under way."""

import contextlib
import copy
import dataclasses
import time
from collections.abc import Callable, Iterator

from explorer.capture import failures
from explorer.capture.hooks import gap_from
from explorer.capture.log_capture import Log, logged
from explorer.record.run import Failure, Record, Status


class Clock:
    """Charges elapsed time to the innermost running stage, by calling `charge(name, seconds)`."""

    def __init__(self, charge: Callable[[str, float], None]) -> None:
        self._charge = charge
        self._names: list[str] = []
        self._since = 0.0

    @property
    def current(self) -> str | None:
        """The name that time is being charged to, if any."""
        return self._names[-1] if self._names else None

    @contextlib.contextmanager
    def running(self, name: str) -> Iterator[None]:
        """Charge the block's time to `name`, and not to any enclosing block."""
        self.settle()
        self._names.append(name)
        try:
            yield
        finally:
            self.settle()
            self._names.pop()

    def switch(self, name: str) -> None:
        """Charge the rest of the innermost `running` block to another name."""
        self.settle()
        self._names[-1] = name

    def settle(self) -> None:
        """Charge the time that has passed since the last charge."""
        now = time.perf_counter()
        if self._names:
            self._charge(self._names[-1], now - self._since)
        self._since = now


# Called with the record and what is being done now, whenever either changes.
Progress = Callable[[Record, str], None]


def no_progress(record: Record, activity: str) -> None:
    """A `Progress` callback that shows nothing."""


@dataclasses.dataclass(frozen=True)
class Position:
    """The stage, step and partition that are under way, to which an error is attributed."""

    stage: str
    step: str
    partition: str | None = None


class StageReporter:
    """Writes a lowering's progress and failure to its record. It never alters the lowering."""

    def __init__(self, record: Record, progress: Progress = no_progress) -> None:
        self.record, self.progress = record, progress
        self.clock = Clock(record.add_seconds)
        self.position = Position("export", "")
        self._log = Log()
        self._foreseen: Failure | None = None
        self._charged: BaseException | None = None

    def for_copy(self, record: Record) -> "StageReporter":
        """A reporter that carries on in a copy of the record."""
        duplicate = StageReporter(record, self.progress)
        duplicate._log = copy.deepcopy(self._log)
        return duplicate

    @property
    def logged_count(self) -> int:
        """How many messages have been logged."""
        return len(self._log)

    def move_to(self, stage: str, step: str, partition: str | None = None) -> None:
        """Set the step to which an error would be attributed, without changing any status."""
        self.position = Position(stage, step, partition)

    def begin(self, stage: str, step: str, partition: str | None = None) -> None:
        """Mark a stage as running. `step` is shown as progress, and is named if it fails."""
        self.move_to(stage, step, partition)
        self._set(stage, "running", step)
        self.progress(self.record, step)

    def end(self, stage: str, detail: str, status: Status = "ok") -> None:
        """Give a stage its final status and detail, unless it has already failed."""
        self._set(stage, status, detail)
        self.progress(self.record, "")

    def _set(self, stage: str, status: Status, detail: str) -> None:
        if self.record.stage(stage).status != "failed":
            self.record.set_stage(stage, status, detail)
        self.clock.settle()

    def close_running(self, status: Status, detail: str) -> None:
        """Give every stage that is still running this status and detail."""
        for stage in self.record.stages_that_are("running"):
            self.record.set_stage(stage.stage, status, detail)

    def foresee(self, failure: Failure) -> None:
        """Record a failure that upstream will raise for only later, if it gets that far."""
        self.record.fail(failure)
        self._foreseen = self._foreseen or failure

    @contextlib.contextmanager
    def working(self, stage: str, step: str, *, hide_output: bool = True) -> Iterator[None]:
        """Charge the block's time to a stage and keep its log. A Ctrl-C is noted and re-raised."""
        self.move_to(stage, step)
        try:
            with self.clock.running(stage), logged(self._log, hide=hide_output):
                yield
        except KeyboardInterrupt:
            self.close_running("interrupted", f"interrupted during {self.position.step}")
            raise
        finally:
            self.record.log = self._log.lines()

    @contextlib.contextmanager
    def attempting(self) -> Iterator[None]:
        """Run upstream's or the model's code. An error becomes the run's failure, and is re-raised.

        An error that the machine caused is a gap instead.
        """
        try:
            yield
        except (Exception, SystemExit) as error:
            if not self.is_failure(error):
                self._charged = error
                self._fail(error)
            raise

    def is_failure(self, error: BaseException) -> bool:
        """Whether `attempting` recorded this error. Any other is the explorer's own."""
        return error is self._charged

    def give_up(self, stage: str, error: BaseException) -> None:
        """Mark a stage unavailable, for an error that is the machine's or the explorer's own."""
        gap = gap_from(stage, f"The rest of {stage}", error)
        why = failures.machine_fault(error) or failures.lost_import(error)
        self.record.note_gap(dataclasses.replace(gap, detail=why or gap.detail))
        self.end(stage, why or f"the explorer itself failed: {error!r}", "unavailable")
        self.close_running("unavailable", f"not finished, because {stage} was not")

    def _fail(self, error: BaseException) -> None:
        record, at = self.record, self.position
        if failures.machine_fault(error) or failures.lost_import(error):
            self.give_up(at.stage, error)
            return
        failure = failures.describe(record, at.stage, at.step, error, at.partition)
        if self._foreseen and self._foreseen is record.failure:
            failure = dataclasses.replace(self._foreseen, traceback=failure.traceback)
            record.failure = failure
        else:
            record.fail(failure)
        # Codegen runs inside a backend's preprocess, after its passes.
        if failure.stage == "codegen" and record.stage("preprocess").status == "running":
            record.set_stage("preprocess", "ok", "its passes ran; codegen then failed")
        self.close_running("skipped", f"not finished, because {failure.stage} failed")
