"""One call from a fresh load: whether it runs and matches eager, and where it does not."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from explorer.capture.hooks import observing
from explorer.fx.programs import user_outputs
from explorer.measure import inputs, runtime_errors
from explorer.measure.judge import Judge
from explorer.measure.reference import Inputs
from explorer.measure.worker import ChildFailed, ChildHung
from explorer.measure.written import WrittenProgram
from explorer.pipeline.divergence import Search
from explorer.pipeline.harness import Harness
from explorer.pipeline.replaying.method import MethodReplay, can_replay
from explorer.record import units
from explorer.record.measurements import Check, InputMismatch, input_name
from explorer.record.run import Failure, Record

_RIGHT_IN_ORDER = "The same values in the exported order give the right result."


class Trial:
    """One method on one input, which may be that of a `step`."""

    def __init__(
        self, harness: Harness, method: str, number: int, given: Inputs, step: int | None = None
    ) -> None:
        self.harness, self.record = harness, harness.record
        self.method, self.number, self.given, self.step = method, number, given, step
        self.values = harness.eager.flat(method, given)
        self.edge = harness.edge.programs[method]
        self.judge = Judge(self.record, self.edge, self.values, harness.settings.tolerance)
        self.mismatches = list(inputs.mismatches(self.record, method, number, self.values))
        self.name = input_name(number, step)

    def run(self) -> list[Any] | None:
        """Returns the program's outputs, if it gave any."""
        harness = self.harness
        try:
            actual = harness.run(harness.program, self.method, self.values)
        except ChildFailed as error:
            self._refused(error)
            return None
        if self.number == 0:
            harness.methods_that_ran.append(self.method)
        self._check_against_eager(actual)
        return actual

    def would_fail(self) -> bool:
        """It leaves nothing in the record."""
        if self.why_eager_fails():
            return False
        try:
            return bool(first_wrong(self._rerun(self.harness.program, self.values)))
        except ChildFailed:
            return True

    @functools.cached_property
    def _expected(self) -> list[Any]:
        outputs = self.harness.eager.outputs(self.method, self.given)
        return self.harness.as_emitted(self.method, outputs)

    def why_eager_fails(self) -> str | None:
        try:
            self._expected  # noqa: B018
        except (Exception, SystemExit) as error:
            return f"eager mode raised {type(error).__name__}: {error}"
        return None

    def _check_against_eager(self, actual: list[Any]) -> None:
        record = self.record
        if why := self.why_eager_fails():
            record.checks += tuple(self.unchecked(why, at) for at in range(len(actual)))
            return
        record.reference = self.harness.eager.reference
        checks = self.compared(actual)
        record.checks += checks
        if wrong := first_wrong(checks):
            self._wrong(wrong)

    def _check(self, output: int, ok: bool | None, **rest: Any) -> Check:
        return Check(
            self.method, self.number, self.record.contender, output, ok, step=self.step, **rest
        )

    def unchecked(self, why: str, output: int = 0) -> Check:
        return self._check(output, None, detail=why)

    def compared(self, actual: list[Any]) -> tuple[Check, ...]:
        expected = self._expected
        if len(actual) != len(expected):
            detail = f"{units.count(len(actual), 'output')} where eager gives {len(expected)}"
            return (self._check(0, False, detail=detail),)
        outputs = zip(user_outputs(self.edge), actual, expected, strict=True)
        return tuple(self._compared_output(at, *each) for at, each in enumerate(outputs))

    def _compared_output(self, at: int, node: Any, actual: Any, expected: Any) -> Check:
        if why := self.judge.cannot_compare(node):
            return self.unchecked(why, at)
        verdict = self.judge.compare(node, actual, expected)
        tolerance = str(self.judge.tolerance(node))
        return self._check(at, verdict.ok, tolerance=tolerance, **verdict.figures)

    def _rerun(self, program: WrittenProgram, values: list[Any]) -> tuple[Check, ...]:
        return self.compared(self.harness.run(program, self.method, values))

    @property
    def _searches(self) -> bool:
        """Only the run's first failure is looked into."""
        return not self.record.failure and self.harness.settings.search_seconds > 0

    def _search(self) -> Search:
        return Search(self.harness, self.method, self.values, self.judge)

    def _blame_input(self, mismatch: InputMismatch, failure: Failure) -> None:
        blame_input(self.record, mismatch, failure, self.name)

    def _refused(self, error: ChildFailed) -> None:
        record = self.record
        failure = runtime_errors.describe(record, "verify", "execute", self.method, error)
        record.checks += (self._check(0, False, detail=failure.headline, ran=False),)
        if self.mismatches:
            self._blame_input(self.mismatches[0], failure)
            return
        unusual = next(inputs.unusual_orders(record, self.method), None)
        if unusual and self.number == 0 and not error.died:
            self._blame_input(unusual, failure)
            return
        if failure.op_id is None and self._searches and not isinstance(error, ChildHung):
            self.harness.stages.begin("verify", "finding the op that fails")
            with observing(record, "verify", "The search for the failing op"):
                failure = record.failure_at(failure, self._search().first_failing())
        record.fail(failure)

    def _wrong(self, check: Check) -> None:
        failure = symptom(check, "compare with eager")
        # A runtime that does not check its inputs reads such a one as if it were the exported one.
        if unfit := next((m for m in self.mismatches if m.kind != "memory_order"), None):
            unnoticed = f"{failure.message} The runtime did not check the input, and ran."
            self._blame_input(unfit, dataclasses.replace(failure, message=unnoticed))
            return
        if self.mismatches:
            values = inputs.in_exported_order(self.record, self.method, self.values)
            if not first_wrong(self._rerun(self.harness.program, values)):
                cured = f"{failure.message} {_RIGHT_IN_ORDER}"
                self._blame_input(self.mismatches[0], dataclasses.replace(failure, message=cured))
                return
        if self._searches:
            self.harness.stages.begin("verify", "finding the first wrong op")
            wrong_undelegated = self._wrong_undelegated()
            failure = self.at_first_wrong_op(failure, wrong_undelegated)
            if not wrong_undelegated:
                failure = self._at_first_wrong_pass(failure)
        self.record.fail(failure)

    def at_first_wrong_op(self, failure: Failure, wrong_undelegated: bool | None) -> Failure:
        record = self.record
        with observing(record, "verify", "The search for the first wrong op"):
            found = self._search().first_wrong(self._expected, wrong_undelegated)
            record.divergence = found
            partition = next((p.id for p in record.partitions if found.op_id in p.op_ids), None)
            message = f"{found.note} {failure.message}"
            failure = dataclasses.replace(failure, message=message, partition=partition)
            failure = record.failure_at(failure, found.op_id)
        return failure

    def _at_first_wrong_pass(self, failure: Failure) -> Failure:
        with observing(self.record, "verify", "The replay of the passes"):
            if can_replay(self.harness, self.method):
                replay = MethodReplay(self.harness, self.method)
                replay.outputs(self.values)
                self.record.add_replayed(passes=replay.passes)
                return replay.blaming(failure) or failure
        return failure

    def _wrong_undelegated(self) -> bool | None:
        record = self.record
        if not record.partitions:
            return True
        # The runtime has kernels for quantise ops only once a library has been loaded for good.
        if any(op.quantisation for op in record.ops):
            return None
        with observing(record, "verify", "The run without the delegate"):
            checks = self._rerun(self.harness.undelegated, self.values)
            record.checks += tuple(dataclasses.replace(c, contender="portable") for c in checks)
            return bool(first_wrong(checks))
        return None


def first_wrong(checks: Iterable[Check]) -> Check | None:
    return next((check for check in checks if check.ok is False), None)


def symptom(check: Check, step: str) -> Failure:
    error = check.detail or f"off by up to {units.number(check.max_abs_error or 0)}"
    name = input_name(check.input, check.step)
    words = f"Output {check.output} of {check.method} is wrong on {name}: {error}."
    return Failure("verify", step, words, kind="wrong_numbers")


def blame_input(record: Record, mismatch: InputMismatch, failure: Failure, name: str) -> None:
    record.mismatches += (mismatch,)
    message = f"In {name}, {mismatch.message}.\n{failure.message}"
    record.fail(dataclasses.replace(failure, message=message, kind="input"))
