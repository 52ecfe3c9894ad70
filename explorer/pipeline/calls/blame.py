"""Finds by experiment why a step is wrong, when the same call is right from a fresh load."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from explorer.fx import buffers, cutting
from explorer.measure.reference import EagerModel
from explorer.pipeline.calls.frozen import those_that_matter
from explorer.pipeline.calls.plans import PlannedCall
from explorer.pipeline.calls.playing import InEager, Result, StepJudge, played
from explorer.pipeline.divergence import Search
from explorer.pipeline.harness import Harness
from explorer.record import units
from explorer.record.graph import Constant, short_path
from explorer.record.run import FailureCause, Record


@dataclass(frozen=True)
class _Blame:
    cause: FailureCause
    message: str
    state: tuple[str, ...] = ()
    op_id: int | None = None
    file: str | None = None
    line: int | None = None
    partition: str | None = None


@dataclass(frozen=True)
class WrongStep:
    """The first step that is wrong. `actual` is None if it did not run."""

    number: int
    inputs: list[Any]
    judge: StepJudge
    expected: Result
    actual: Result | None

    def blame(self, harness: Harness, steps: Sequence[PlannedCall]) -> None:
        """Add the cause to the run's failure."""
        record, steps = harness.record, steps[: self.number + 1]
        experiments = [self._frozen, self._unshared, self._reset_by_a_load]
        # The others lower the program again.
        experiments += [self._wrong_buffer, self._wrong_op] if harness.budget.has_time() else []
        found = next(filter(None, (each(harness, steps) for each in experiments)), None)
        if not (found and record.failure and record.calls):
            return
        message = f"{found.message} {record.failure.message}"
        failure = dataclasses.replace(record.failure, message=message, cause=found.cause)
        if found.file:
            failure = dataclasses.replace(
                failure,
                file=found.file,
                line=found.line,
                op=None,
                op_id=None,
                partition=found.partition,
            )
        record.failure = record.failure_at(failure, found.op_id)
        record.calls = dataclasses.replace(record.calls, at_fault=found.state)

    def _is_right(self, result: Result) -> bool:
        return self.judge.is_right(result, self.expected)

    def _graphs_are_right(
        self, harness: Harness, steps: Sequence[PlannedCall], *, shared: bool
    ) -> bool:
        with EagerModel(None, harness.eager.programs).in_sequence(shared=shared) as models:
            try:
                return self._is_right(InEager(harness, models, steps).up_to(self.number))
            except Exception:
                return False

    def _frozen(self, harness: Harness, steps: Sequence[PlannedCall]) -> _Blame | None:
        if harness.eager.module is None or self._graphs_are_right(harness, steps, shared=True):
            return None
        if not (found := list(those_that_matter(harness, steps, self._is_right))):
            return _Blame(
                "frozen_attribute",
                "The exported graph goes wrong in the same way, so export froze something that "
                "changes between calls and is no buffer, such as a global.",
            )
        first, names = found[0], tuple(each.name for each in found)
        where = f" at {short_path(first.file)}:{first.line}" if first.file else ""
        message = (
            f"`self.{first.name}` changes{where}, and export freezes it, since it is no buffer."
        )
        if others := [f"`self.{name}`" for name in names[1:]]:
            message += f" It freezes {units.listing(others)} too."
        return _Blame("frozen_attribute", message, names, None, first.file, first.line)

    def _unshared(self, harness: Harness, steps: Sequence[PlannedCall]) -> _Blame | None:
        record, method = harness.record, steps[-1].method
        earlier = {step.method for step in steps[:-1]} - {method}
        own = {each.state: each for each in _state_of(record, {method})}
        writes = [
            each
            for each in _state_of(record, earlier)
            if each.state in own and each.kind == "mutated buffer"
            if not record.shares(own[each.state], each)
        ]
        if not writes or self._graphs_are_right(harness, steps, shared=False):
            return None
        first, names = writes[0], tuple(dict.fromkeys(each.name for each in writes))
        site = record.site_of_writers((first, own[first.state]))
        message = (
            f"{first.method} writes to {units.listing(list(names), 3)}{_at(record, first)}, and "
            f"{method} does not see that: in the program each has its own copy."
        )
        return _Blame("unshared_state", message, names, None, site.file, site.line)

    def _reset_by_a_load(self, harness: Harness, steps: Sequence[PlannedCall]) -> _Blame | None:
        record, methods = harness.record, list(dict.fromkeys(step.method for step in steps))
        if (
            self.actual is None
            or len(methods) < 2
            or not (record.program and record.program.shares_state)
        ):
            return None
        if not self._is_right(list(played(harness, harness.program, steps, lazily=False))[-1]):
            return None
        state = _state_of(record, set(methods[1:]))
        names, site = tuple(dict.fromkeys(e.name for e in state)), record.site_of_writers(state)
        message = (
            f"Loading {units.listing(methods[1:])} sets {units.listing(list(names), 3)} back to "
            "the starting value, and an app loads each method at its first call."
        )
        return _Blame("state_reset", message, names, None, site.file, site.line)

    def _wrong_buffer(self, harness: Harness, steps: Sequence[PlannedCall]) -> _Blame | None:
        """Has each method return its buffers too, and compares them after each earlier step."""
        record, edge = harness.record, harness.edge.programs
        written = {method: buffers.new_values(program) for method, program in edge.items()}
        if len(steps) == 1 or not any(written.values()):
            return None
        exposed = {
            method: cutting.also_returning_copies(program, list(written[method].values()))
            for method, program in edge.items()
        }
        results = played(harness, harness.relowered(exposed), steps)
        with harness.eager.in_sequence() as models:
            eager = InEager(harness, models, steps)
            for number, (step, result) in enumerate(zip(steps[:-1], results, strict=False)):
                outputs = len(eager.step(number).outputs)
                wanted = eager.state(step.method)
                for name, value in zip(written[step.method], result.outputs[outputs:], strict=True):
                    if not self.judge.loosest.judge(value, wanted[name]).ok:
                        own = _state_of(record, {step.method})
                        buffer = next(each for each in own if each.name == name)
                        return _wrong_after(record, buffer, number)
        return None

    def _wrong_op(self, harness: Harness, steps: Sequence[PlannedCall]) -> _Blame | None:
        """The state is right, so the step is tried alone, in a program that starts from it."""
        if self.actual is None:
            return None
        search = Search(harness, steps[-1].method, self.inputs, self.judge, self.judge.edge)
        found = search.first_wrong(self.expected.outputs, None)
        if found.op_id is None:
            return None
        harness.record.divergence = found
        message = f"{found.note} It shows only with the state that the earlier steps leave."
        return _Blame("wrong_state", message, op_id=found.op_id)


def _wrong_after(record: Record, buffer: Constant, number: int) -> _Blame:
    message = (
        f"The write to {buffer.name}{_at(record, buffer)} leaves it wrong after step {number}."
    )
    site = record.site_of_writers([buffer])
    return _Blame(
        "wrong_state", message, (buffer.name,), None, site.file, site.line, buffer.partition
    )


def _state_of(record: Record, methods: set[str]) -> list[Constant]:
    return [each for each in record.constants if each.state is not None and each.method in methods]


def _at(record: Record, buffer: Constant) -> str:
    site = record.site_of_writers([buffer])
    return f" at {site.describe()}" if site.file else ""
