"""The trial run: does the program load, run and match eager."""

import dataclasses
import importlib.util
from typing import Any

from explorer.backends.runtime import CannotRun
from explorer.capture.hooks import observing
from explorer.fx.programs import user_outputs
from explorer.measure import inputs, pte_runner, runtime_errors
from explorer.measure.judge import Judge
from explorer.measure.reference import Inputs
from explorer.measure.worker import ChildFailed, ChildHung
from explorer.measure.written import WrittenProgram
from explorer.pipeline.divergence import Search
from explorer.pipeline.harness import Harness
from explorer.pipeline.quantizing.against_float import AgainstFloat
from explorer.record import units
from explorer.record.measurements import Check, InputMismatch
from explorer.record.run import Failure, Record

_COMPARED_WITH = {
    "model": "eager",
    "program": "the exported graph in eager",
    "quantized": "the quantised graph in eager",
    "stand_in": "the exported graph in eager, which stood in for the model",
}


def verify(harness: Harness) -> str | None:
    """Run every input. Returns why this machine cannot run the program, if it cannot."""
    record, stages = harness.record, harness.stages
    stages.begin("verify", "loading the program")
    try:
        if not _runtime_has_what_it_needs(harness):
            return None
    except CannotRun as reason:
        stages.end("verify", str(reason), "unavailable")
        return str(reason)
    for method, all_inputs in harness.inputs.items():
        against_float = AgainstFloat(harness, method)
        for number, given in enumerate(all_inputs):
            stages.begin("verify", f"running {method}")
            against_float.add(number, _Trial(harness, method, number, given).run())
        against_float.record()
    if record.checks:
        stages.end("verify", _outcome(record))
    else:
        stages.end("verify", "no example inputs are known", "skipped")
    return None


def _outcome(record: Record) -> str:
    """Words for a `verify` in which nothing was wrong."""
    left_out = [check for check in record.checks if check.ok is None]
    if len(left_out) == len(record.checks):
        return f"it runs; not compared, because {left_out[0].detail}"
    error = max(check.max_abs_error or 0 for check in record.checks)
    matches = (
        f"matches {_COMPARED_WITH[record.reference.kind]}; largest error {units.number(error)}"
    )
    if left_out:
        return f"{matches}; {units.count(len(left_out), 'output')} not compared"
    return matches


def _runtime_has_what_it_needs(harness: Harness) -> bool:
    record, program = harness.record, harness.program
    if program.own_runtime:
        return True
    worker = harness.holding("program", program)
    backends = worker.call(pte_runner.runtime_backends)
    missing = runtime_errors.missing_kernels(record, worker.call(pte_runner.runtime_kernels))
    names = units.listing(sorted({row.name for row in missing}))
    if absent := sorted(program.backend_ids - backends):
        also = f" It also has no kernel for {names}." if missing else ""
        raise CannotRun(
            f"this ExecuTorch runtime was built without {units.listing(absent)}; it runs "
            f"{units.listing(sorted(backends))}.{also}"
        )
    if theirs := sorted({row.name for row in missing if _is_a_backends_kernel(row.name)}):
        raise CannotRun(
            f"this ExecuTorch runtime was built without the backend's kernels for "
            f"{units.listing(theirs)}."
        )
    if not missing:
        return True
    try:
        worker.ask("load_only", missing[0].method)
    except ChildFailed as error:
        failure = runtime_errors.describe(record, "verify", "load", missing[0].method, error)
        message = f"The runtime has no kernel for {names}.\n{failure.headline}"
        failure = dataclasses.replace(failure, message=message, kind="missing_kernel")
        record.fail(record.failure_at(failure, next(iter(missing[0].op_ids), None)))
        return False
    return True


def _is_a_backends_kernel(name: str) -> bool:
    """Such as `cortex_m::quantized_add.out`, which only a runtime built for that backend has."""
    namespace = name.partition("::")[0]
    return namespace != "aten" and bool(
        importlib.util.find_spec(f"executorch.backends.{namespace}")
    )


class _Trial:
    """One method on one input."""

    def __init__(self, harness: Harness, method: str, number: int, given: Inputs) -> None:
        self.harness, self.record = harness, harness.record
        self.method, self.number, self.given = method, number, given
        self.values = harness.eager.flat(method, given)
        self.edge = harness.edge.programs[method]
        self.judge = Judge(self.record, self.edge, self.values, harness.settings.tolerance)
        self.mismatches = list(inputs.mismatches(self.record, method, number, self.values))
        self.name = f"check input {number}" if number else "the example input"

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

    def _check_against_eager(self, actual: list[Any]) -> None:
        harness, record = self.harness, self.record
        try:
            expected = harness.eager.outputs(self.method, self.given)
        except (Exception, SystemExit) as error:
            why = f"eager mode raised {type(error).__name__}: {error}"
            record.checks += tuple(self._check(at, None, detail=why) for at in range(len(actual)))
            return
        record.reference = harness.eager.reference
        checks = self._compared(actual, expected)
        record.checks += checks
        if wrong := next((check for check in checks if check.ok is False), None):
            self._wrong(wrong, expected)

    def _check(self, output: int, ok: bool | None, **rest: Any) -> Check:
        return Check(self.method, self.number, self.record.contender, output, ok, **rest)

    def _compared(self, actual: list[Any], expected: list[Any]) -> tuple[Check, ...]:
        if len(actual) != len(expected):
            detail = f"{units.count(len(actual), 'output')} where eager gives {len(expected)}"
            return (self._check(0, False, detail=detail),)
        outputs = zip(user_outputs(self.edge), actual, expected, strict=True)
        return tuple(self._compared_output(at, *each) for at, each in enumerate(outputs))

    def _compared_output(self, at: int, node: Any, actual: Any, expected: Any) -> Check:
        if why := self.judge.cannot_compare(node):
            return self._check(at, None, detail=why)
        verdict = self.judge.compare(node, actual, expected)
        return self._check(
            at,
            verdict.ok,
            max_abs_error=verdict.max_abs_error,
            sqnr_db=verdict.sqnr_db,
            nan_mismatches=verdict.nan_mismatches,
            tolerance=str(self.judge.tolerance(node)),
            detail=verdict.detail,
        )

    def _rerun(
        self, program: WrittenProgram, values: list[Any], expected: list[Any]
    ) -> tuple[Check, ...]:
        return self._compared(self.harness.run(program, self.method, values), expected)

    def _search(self) -> Search:
        return Search(self.harness, self.method, self.values, self.judge)

    def _blame_input(self, mismatch: InputMismatch, failure: Failure) -> None:
        self.record.mismatches += (mismatch,)
        message = f"In {self.name}, {mismatch.message}.\n{failure.message}"
        self.record.fail(dataclasses.replace(failure, message=message, kind="input"))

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
        if failure.op_id is None and not record.failure and not isinstance(error, ChildHung):
            self.harness.stages.begin("verify", "finding the op that fails")
            with observing(record, "verify", "The search for the failing op"):
                failure = record.failure_at(failure, self._search().first_failing())
        record.fail(failure)

    def _wrong(self, check: Check, expected: list[Any]) -> None:
        error = check.detail or f"off by up to {units.number(check.max_abs_error or 0)}"
        symptom = f"Output {check.output} of {self.method} is wrong on {self.name}: {error}."
        failure = Failure("verify", "compare with eager", symptom, kind="wrong_numbers")
        if reordered := next((m for m in self.mismatches if m.kind == "memory_order"), None):
            values = inputs.in_exported_order(self.record, self.method, self.values)
            if _none_wrong(self._rerun(self.harness.program, values, expected)):
                cured = f"{symptom} The same values in the exported order give the right result."
                self._blame_input(reordered, dataclasses.replace(failure, message=cured))
                return
        if not self.record.failure:
            failure = self._placed(failure, expected)
        self.record.fail(failure)

    def _placed(self, failure: Failure, expected: list[Any]) -> Failure:
        """The failure at the first wrong op."""
        record = self.record
        self.harness.stages.begin("verify", "finding the first wrong op")
        wrong_undelegated = self._wrong_undelegated(expected)
        with observing(record, "verify", "The search for the first wrong op"):
            record.divergence = found = self._search().first_wrong(expected, wrong_undelegated)
            partition = next((p.id for p in record.partitions if found.op_id in p.op_ids), None)
            message = f"{found.note} {failure.message}"
            failure = dataclasses.replace(failure, message=message, partition=partition)
            failure = record.failure_at(failure, found.op_id)
        return failure

    def _wrong_undelegated(self, expected: list[Any]) -> bool | None:
        record = self.record
        if not record.partitions:
            return True
        # The runtime has kernels for quantise ops only once a library has been loaded for good.
        if any(op.quantisation for op in record.ops):
            return None
        with observing(record, "verify", "The run without the delegate"):
            checks = self._rerun(self.harness.undelegated, self.values, expected)
            record.checks += tuple(dataclasses.replace(c, contender="portable") for c in checks)
            return not _none_wrong(checks)
        return None


def _none_wrong(checks: tuple[Check, ...]) -> bool:
    return all(check.ok is not False for check in checks)
