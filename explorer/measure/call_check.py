"""Checks one call from a fresh load: whether it runs, and whether it matches eager."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from explorer.capture.hooks import observing
from explorer.devices.device import RunFailed, RunTimedOut
from explorer.measure import inputs, runtime_errors, size_guards
from explorer.measure.harness import Harness
from explorer.measure.judge import Judge
from explorer.measure.symptoms import CallFails, OutputIsWrong
from explorer.measure.undefined import has_undefined_values, is_finite
from explorer.record.generated import GeneratedInput
from explorer.record.measurements import Check, InputMismatch
from explorer.record.run import Failure
from explorer.sources.eager import Inputs
from explorer.util import units

_RIGHT_IN_ORDER = "The same values in the exported order give the right result."
_TOO_SENSITIVE = "eager's own result moves as far when its arithmetic is slightly inexact"
_UNDEFINED = "the outputs depend on a NaN, or on an integer that overflows"


class CallCheck:
    """One method on one input, which may be that of a `step`, or a `generated` one."""

    compares_with = "eager"

    def __init__(
        self,
        harness: Harness,
        method: str,
        number: int,
        given: Inputs,
        step: int | None = None,
        generated: GeneratedInput | None = None,
    ) -> None:
        self.harness, self.record = harness, harness.record
        self.method, self.number, self.given, self.generated = method, number, given, generated
        self.values = harness.eager.flat(method, given)
        self.mismatches = list(inputs.mismatches(self.record, method, number, self.values))
        self._blank = Check(
            method, number, self.record.contender, 0, None, step=step, generated=bool(generated)
        )

    @property
    def edge(self) -> Any:
        return self.harness.edge.programs[self.method]

    @functools.cached_property
    def judge(self) -> Judge:
        return Judge(self.record, self.edge, self.values, self.harness.settings.tolerance)

    def run(self) -> list[Any] | None:
        """Record its checks, and any failure. Returns the program's outputs, if it gave any."""
        harness = self.harness
        try:
            actual = self._outputs(self.values)
        except RunFailed as error:
            self._refused(error)
            return None
        if self.number == 0:
            harness.methods_that_ran.append(self.method)
        self._check_against_eager(actual)
        return actual

    def would_fail(self) -> bool:
        """Whether this call crashes, or differs from a repeatable eager. Records nothing."""
        if self.why_eager_fails():
            return False
        try:
            is_wrong = first_wrong(self.compared(self._outputs(self.values)))
        except RunFailed:
            return True
        return bool(is_wrong) and self.judge.agrees(self._in_eager(), self._expected)

    def _in_eager(self) -> list[Any]:
        outputs = self.harness.eager.outputs(self.method, self.given)
        return self.harness.as_emitted(self.method, outputs)

    @functools.cached_property
    def broken_guard(self) -> size_guards.BrokenGuard | None:
        """The guard that makes the exported graph differ from the model at these sizes."""
        with observing(self.record, "verify", "The guards on dynamic sizes"):
            return size_guards.try_guards(self.harness, self.method, self.given, self.judge)
        return None

    @functools.cached_property
    def _expected(self) -> list[Any]:
        # A quantised graph has the guard's fault too, so only the model can show it.
        return self.broken_guard.expected if self.broken_guard else self._in_eager()

    def why_eager_fails(self) -> str | None:
        try:
            self._expected  # noqa: B018
        except (Exception, SystemExit) as error:
            return f"eager mode raised {type(error).__name__}: {error}"
        return None

    def why_eager_refuses(self) -> str | None:
        """Why a made-up input cannot be judged, if it cannot."""
        if why := self.why_eager_fails():
            return why.partition("\n")[0]
        is_usual = is_finite(self._expected) or self.method in self.harness.gives_infinities
        return None if is_usual else "eager gives NaN or infinity"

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

    def unchecked(self, why: str, output: int = 0) -> Check:
        return dataclasses.replace(self._blank, output=output, detail=why)

    def compared(self, actual: list[Any]) -> tuple[Check, ...]:
        if self.number == 0 and not is_finite(self._expected):
            self.harness.gives_infinities.add(self.method)
        verdicts = self.judge.outputs(actual, self._expected)
        checks = (each.as_check(self._blank, at) for at, each in enumerate(verdicts))
        return tuple(self._unless_unfair(check, actual) for check in checks)

    def _unless_unfair(self, check: Check, actual: list[Any]) -> Check:
        """A made-up input may lead where the model has no one right answer."""
        is_comparable = check.max_abs_error is not None or check.nan_mismatches
        if check.ok is not False or not (self.generated and is_comparable) or self.broken_guard:
            return check
        at = check.output
        if self.judge.is_within_eagers_own_movement(at, actual[at], self._expected[at]):
            return self.unchecked(_TOO_SENSITIVE, at)
        graph = self.harness.eager.programs.get(self.method)
        is_undefined = graph is not None and has_undefined_values(graph, self.values)
        return self.unchecked(_UNDEFINED, at) if is_undefined else check

    def _outputs(self, values: list[Any]) -> list[Any]:
        return self.harness.run([(self.method, values)])[0].outputs

    def fail(self, failure: Failure) -> None:
        """Make this the run's failure, at the guard behind it if there is one."""
        if self.broken_guard:
            failure = self.broken_guard.explained(self.record, failure)
        self.record.fail(failure)

    def _blame_input(self, mismatch: InputMismatch, failure: Failure) -> None:
        self.record.mismatches += (dataclasses.replace(mismatch, generated=bool(self.generated)),)
        message = f"In {self._blank.input_name}, {mismatch.message}.\n{failure.message}"
        self.record.fail(dataclasses.replace(failure, message=message, kind="input"))

    def _refused(self, error: RunFailed) -> None:
        record = self.record
        is_hung = isinstance(error, RunTimedOut)
        unloadable = None if is_hung else self.harness.why_not_loaded(self.method)
        failure = unloadable or runtime_errors.describe(
            record, "verify", "execute", self.method, error
        )
        if not unloadable and self._is_excused(failure, error):
            return
        record.checks += (
            dataclasses.replace(self._blank, ok=False, detail=failure.headline, ran=False),
        )
        unusual = next(inputs.unusual_orders(record, self.method), None)
        if unloadable:
            self._fail_at_an_op(failure, error)
        elif self.broken_guard:
            self.fail(failure)
        elif self.mismatches:
            self._blame_input(self.mismatches[0], failure)
        elif unusual and self.number == 0 and not error.died:
            self._blame_input(unusual, failure)
        else:
            self._fail_at_an_op(failure, error)

    def _is_excused(self, failure: Failure, error: RunFailed) -> bool:
        """Whether the call failed through no fault of the program: a made-up size took too long."""
        if not (self.generated and self.generated.sizes and isinstance(error, RunTimedOut)):
            return False
        self.record.checks += (self.unchecked(failure.headline),)
        return True

    def _fail_at_an_op(self, failure: Failure, error: RunFailed) -> None:
        needs_search = failure.op_id is None and not isinstance(error, RunTimedOut)
        self.harness.fail(failure, CallFails(self.method, self.values) if needs_search else None)

    def _wrong(self, check: Check) -> None:
        failure = self.failure_of(check, f"compare with {self.compares_with}")
        if self.broken_guard:
            self.fail(failure)
            return
        # A runtime that does not check its inputs reads such a one as if it were the exported one.
        if unfit := next((m for m in self.mismatches if m.kind != "memory_order"), None):
            unnoticed = f"{failure.message} The runtime did not check the input, and ran."
            self._blame_input(unfit, dataclasses.replace(failure, message=unnoticed))
            return
        if repeated := next(inputs.unlike_repeats(self.record, self._blank, self.values), None):
            self._blame_input(repeated, failure)
            return
        if self.mismatches:
            values = inputs.in_exported_order(self.record, self.method, self.values)
            if not first_wrong(self.compared(self._outputs(values))):
                cured = f"{failure.message} {_RIGHT_IN_ORDER}"
                self._blame_input(self.mismatches[0], dataclasses.replace(failure, message=cured))
                return
        self.fail_with_wrong_output(failure, is_simulated=False)

    def fail_with_wrong_output(self, failure: Failure, *, is_simulated: bool) -> None:
        """Record a failure whose first wrong op is yet to be found."""
        compare = None if is_simulated else self.compared
        symptom = OutputIsWrong(self.method, self.values, self.judge, self._expected, compare)
        self.harness.fail(failure, symptom)

    def failure_of(self, check: Check, step: str) -> Failure:
        error = check.detail or f"off by up to {units.number(check.max_abs_error or 0)}"
        name = check.input_name
        if self.generated:
            name += f", which the explorer made up with {self.generated.purpose}"
        elif check.step and not self.harness.steps:
            name += ", which the explorer made up from the example"
        words = f"Output {check.output} of {check.method} is wrong on {name}: {error}."
        return Failure("verify", step, words, kind="wrong_numbers")


def first_wrong(checks: Iterable[Check]) -> Check | None:
    return next((check for check in checks if check.ok is False), None)
