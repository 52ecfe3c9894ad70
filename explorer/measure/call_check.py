"""Checks one call from a fresh load: whether it runs, and whether it matches eager."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from explorer.backends.runtime import CannotRun
from explorer.capture.hooks import observing
from explorer.devices.device import RunFailed, RunTimedOut
from explorer.fx import nodes
from explorer.fx.interpreting import outputs_of
from explorer.fx.nodes import as_real
from explorer.measure import inputs, runtime_errors, size_guards
from explorer.measure.harness import Harness
from explorer.measure.judge import Judge
from explorer.measure.symptoms import CallFails, OutputIsWrong
from explorer.record.generated import GeneratedInput
from explorer.record.measurements import Check, InputMismatch
from explorer.record.run import Failure
from explorer.sources.eager import Inputs
from explorer.util import units

_RIGHT_IN_ORDER = "The same values in the exported order give the right result."
_TOO_SENSITIVE = "the model is unstable here: rounding errors change eager's own result as much"
_UNDEFINED = "the outputs depend on a NaN, or on an integer that overflows"
_CASTS = ("to", "_to_copy", "type_as")


class CallCheck:
    """Checks one method on one input, from a fresh load of the program.

    Args:
        number: The input's number, as in `Check.input`.
        step: The step of a sequence that the input comes from, if any.
        generated: How the input was made, if the explorer generated it.

    Attributes:
        values: The flat inputs.
        mismatches: How they differ from the inputs that the program was exported with.
    """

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
        """The method's edge program."""
        return self.harness.edge.programs[self.method]

    @functools.cached_property
    def judge(self) -> Judge:
        """The judge of this call's outputs."""
        return Judge(self.record, self.edge, self.values, self.harness.settings.tolerance)

    def run(self) -> list[Any] | None:
        """Make the call, and record its checks and any failure. Returns the outputs, if it ran."""
        harness = self.harness
        try:
            actual = self._outputs(self.values)
        except RunFailed as error:
            self._did_not_run(error)
            return None
        except CannotRun as reason:
            if self.number == 0:
                raise
            self.record.checks += (dataclasses.replace(self.unchecked(str(reason)), ran=False),)
            return None
        if self.number == 0:
            harness.methods_that_ran.append(self.method)
        self._check_against_eager(actual)
        return actual

    def would_fail(self) -> bool:
        """Whether this call crashes, or differs from a deterministic eager. Records nothing."""
        if self.why_eager_fails():
            return False
        try:
            is_wrong = first_wrong(self.compared(self._outputs(self.values)))
        except RunFailed:
            return True
        return bool(is_wrong) and self.judge.agrees(self._in_eager(), self.expected)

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
    def expected(self) -> list[Any]:
        """The outputs that the program should give."""
        # A quantised graph shares the broken guard, so only the original model can expose it.
        return self.broken_guard.expected if self.broken_guard else self._in_eager()

    def why_eager_fails(self) -> str | None:
        """Why eager gives no outputs for this input, or None if it gives some."""
        try:
            self.expected  # noqa: B018
        except (Exception, SystemExit) as error:
            return eager_raised(error)
        return None

    def why_eager_refuses(self) -> str | None:
        """Why a generated input cannot be checked against eager, or None if it can."""
        if why := self.why_eager_fails():
            return why.partition("\n")[0]
        is_usual = _is_finite(self.expected) or self.method in self.harness.gives_infinities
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
        """A check which says that this output was not compared, and why."""
        return dataclasses.replace(self._blank, output=output, detail=why)

    def compared(self, actual: list[Any]) -> tuple[Check, ...]:
        """Compare each of these outputs with eager's, without recording the checks."""
        if self.number == 0 and not _is_finite(self.expected):
            self.harness.gives_infinities.add(self.method)
        verdicts = self.judge.outputs(actual, self.expected)
        checks = (each.as_check(self._blank, at) for at, each in enumerate(verdicts))
        return tuple(self._unless_undefined(check, actual) for check in checks)

    def _unless_undefined(self, check: Check, actual: list[Any]) -> Check:
        """Mark a mismatch on a generated input as unchecked, if it has no one right answer."""
        is_comparable = check.max_abs_error is not None or check.nan_mismatches
        if check.ok is not False or not (self.generated and is_comparable) or self.broken_guard:
            return check
        at = check.output
        if self.judge.is_within_eagers_own_movement(at, actual[at], self.expected[at]):
            return self.unchecked(_TOO_SENSITIVE, at)
        graph = self.harness.eager.programs.get(self.method)
        is_undefined = graph is not None and _has_undefined_values(graph, self.values)
        return self.unchecked(_UNDEFINED, at) if is_undefined else check

    def _outputs(self, values: list[Any]) -> list[Any]:
        return self.harness.run([(self.method, values)])[0].outputs

    def fail(self, failure: Failure) -> None:
        """Record the run's failure, placed at the broken size guard if there is one."""
        if self.broken_guard:
            failure = self.broken_guard.explained(self.record, failure)
        self.record.fail(failure)

    def _blame_input(self, mismatch: InputMismatch, failure: Failure) -> None:
        self.record.mismatches += (dataclasses.replace(mismatch, generated=bool(self.generated)),)
        message = f"In {self._blank.input_name}, {mismatch.message}.\n{failure.message}"
        self.record.fail(dataclasses.replace(failure, message=message, kind="input"))

    def _did_not_run(self, error: RunFailed) -> None:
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
        """Whether the failure is not the program's fault, as when a generated size times out."""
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
        # A runtime that does not check its inputs assumes the exported shape and dtype.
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
                message = f"{failure.message} {_RIGHT_IN_ORDER}"
                self._blame_input(self.mismatches[0], dataclasses.replace(failure, message=message))
                return
        self.fail_with_wrong_output(failure, is_simulated=False)

    def fail_with_wrong_output(self, failure: Failure, *, is_simulated: bool) -> None:
        """Record a failure whose first wrong op is yet to be found."""
        compare = None if is_simulated else self.compared
        symptom = OutputIsWrong(self.method, self.values, self.judge, self.expected, compare)
        self.harness.fail(failure, symptom)

    def failure_of(self, check: Check, step: str) -> Failure:
        """The failure that reports this check's wrong output."""
        name = check.input_name
        if self.generated:
            name += f", which the explorer made up with {self.generated.purpose}"
        elif check.step and not self.harness.steps:
            name += ", which the explorer made up from the example"
        words = f"Output {check.output} of {check.method} is wrong on {name}: {error_of(check)}."
        return Failure("verify", step, words, kind="wrong_numbers")


def error_of(check: Check) -> str:
    """Words for how a failed check's value differs from eager's."""
    return check.detail or f"off by up to {units.number(check.max_abs_error or 0)}"


def eager_raised(error: BaseException) -> str:
    """The reason that a check gives when the eager model raised this error."""
    return f"eager mode raised {type(error).__name__}: {error}"


def first_wrong(checks: Iterable[Check]) -> Check | None:
    """The first check that failed, if any did."""
    return next((check for check in checks if check.ok is False), None)


def _is_finite(values: Any) -> bool:
    return all(as_real(each).isfinite().all() for each in nodes.tensors(values))


def _has_undefined_values(program: ExportedProgram, inputs: list[Any]) -> bool:
    """Whether the outputs depend on a NaN, or on a float cast to an integer that cannot hold it.

    A value that the model discards, as in `where(x > 0, x.log(), 0)`, does not count.
    """

    def with_others(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function: Any = node.target
        result = function(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            return result
        if result.is_floating_point():
            return result.nan_to_num(1, math.inf, -math.inf) if result.isnan().any() else result
        is_cast = units.short_op(nodes.op_name(node.target)) in _CASTS
        if is_cast and args[0].is_floating_point() and result.dtype != torch.bool:
            return result.where(args[0].trunc().double() == result.double(), result + 1)
        return result

    exact, other = (outputs_of(program, inputs, each) for each in (None, with_others))
    return not all(map(torch.equal, nodes.tensors(exact), nodes.tensors(other)))
