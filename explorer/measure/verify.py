"""The trial run: does the program load, run and match eager."""

import dataclasses
from typing import Any

from explorer.capture import edge, nodes
from explorer.capture.hooks import observing
from explorer.measure import divergence, inputs, runtime_errors, tolerance
from explorer.measure.bundle import CannotRun
from explorer.measure.reference import Inputs
from explorer.measure.session import Session
from explorer.measure.worker import ChildFailed, ChildHung
from explorer.record import units
from explorer.record.measurements import Check, InputMismatch
from explorer.record.run import Failure


def verify(session: Session) -> None:
    lowering, record = session.lowering, session.record
    lowering.begin("verify", "loading the program")
    try:
        if not _runtime_has_what_it_needs(session):
            return
    except CannotRun as reason:
        for stage in filter(lowering.wants, ("verify", "benchmark")):
            lowering.end(stage, str(reason), "unavailable")
        return
    for method, all_inputs in session.inputs.items():
        for number, given in enumerate(all_inputs):
            lowering.begin("verify", f"running {method}")
            _Trial(session, method, number, given).run()
    errors = [check.max_abs_error for check in record.checks if check.max_abs_error is not None]
    if not record.checks:
        lowering.end("verify", "no example inputs are known", "skipped")
    elif all(check.ok is None for check in record.checks):
        lowering.end("verify", f"it runs; not compared, because {record.checks[0].detail}")
    else:
        against = "eager" if session.reference.module is not None else "the exported graph in eager"
        lowering.end("verify", f"matches {against}; largest error {max(errors, default=0):.2g}")


def _runtime_has_what_it_needs(session: Session) -> bool:
    record, program = session.record, session.program
    if program.is_aoti:
        return True
    worker = session.holding("program", program)
    kernels, backends = worker.ask("registry")
    missing = runtime_errors.missing_kernels(record, kernels)
    names = units.listing(sorted({row.name for row in missing}))
    if absent := sorted(program.backends - backends):
        raise CannotRun(
            f"this ExecuTorch runtime was built without {units.listing(absent)}; it runs "
            f"{units.listing(sorted(backends))}."
            + (names and f" It also has no kernel for {names}.")
        )
    if not missing:
        return True
    try:
        worker.ask("run", missing[0].method, [])
    except ChildFailed as error:
        failure = runtime_errors.describe(record, "verify", "load", missing[0].method, error)
        message = f"The runtime has no kernel for {names}.\n{failure.message.splitlines()[0]}"
        failure = dataclasses.replace(failure, message=message, kind="missing_kernel")
        record.fail(record.failure_at(failure, next(iter(missing[0].op_ids), None)))
    return False


class _Trial:
    """One method on one input."""

    def __init__(self, session: Session, method: str, number: int, given: Inputs) -> None:
        self.session, self.record = session, session.record
        self.method, self.number, self.given = method, number, given
        self.values = session.reference.flat(method, given)
        self.tolerance = tolerance.for_record(self.record, session.settings.tolerance)
        self.mismatches = list(inputs.mismatches(self.record, method, number, self.values))
        self.name = f"check input {number}" if number else "the example input"

    def run(self) -> None:
        session, record = self.session, self.record
        try:
            actual = session.run(session.program, self.method, self.values)
        except ChildFailed as error:
            self._refused(error)
            return
        if self.number == 0:
            session.ran.append(self.method)
        expected, why_not = self._expected()
        if expected is None:
            record.checks += tuple(
                self._check(at, None, detail=why_not) for at in range(len(actual))
            )
            return
        checks = self.compare(actual, expected, record.contender)
        record.checks += checks
        if wrong := next((check for check in checks if not check.ok), None):
            self._wrong(wrong, expected)

    def _expected(self) -> tuple[list[Any] | None, str]:
        graph = self.session.lowering.edge[self.method].graph_module
        if random := next(
            (node for _, node in nodes.walk(graph) if edge.draws_numbers(node)), None
        ):
            return None, f"{nodes.op_name(random.target)} draws random numbers"
        try:
            return self.session.reference.outputs(self.method, self.given), ""
        except Exception as error:
            return None, f"eager mode raised {type(error).__name__}: {error}"

    def _check(self, output: int, ok: bool | None, contender: str = "", **rest: Any) -> Check:
        return Check(
            self.method, self.number, contender or self.record.contender, output, ok, **rest
        )

    def compare(self, actual: list[Any], expected: list[Any], contender: str) -> tuple[Check, ...]:
        if len(actual) != len(expected):
            detail = f"{units.count(len(actual), 'output')} where eager gives {len(expected)}"
            return (self._check(0, False, contender, detail=detail),)
        verdicts = map(self.tolerance.judge, actual, expected)
        return tuple(
            self._check(
                at, v.ok, contender, max_abs_error=v.max_abs_error, sqnr_db=v.sqnr_db,
                nan_mismatches=v.nan_mismatches, tolerance=str(self.tolerance), detail=v.detail,
            )
            for at, v in enumerate(verdicts)
        )  # fmt: skip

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
        if failure.op_id is None and not record.failure and not isinstance(error, ChildHung):
            self.session.lowering.begin("verify", "finding the op that fails")
            with observing(record, "verify", "The search for the failing op"):
                failure = record.failure_at(failure, self._search().first_failing())
        record.fail(failure)

    def _search(self) -> divergence.Search:
        return divergence.Search(self.session, self.method, self.values, self.tolerance)

    def _agrees(
        self, program: Any, values: list[Any], expected: list[Any], contender: str = ""
    ) -> bool:
        checks = self.compare(self.session.run(program, self.method, values), expected, contender)
        if contender:
            self.record.checks += checks
        return all(check.ok for check in checks)

    def _wrong(self, check: Check, expected: list[Any]) -> None:
        record, session = self.record, self.session
        error = check.detail or f"off by up to {check.max_abs_error:.3g}"
        symptom = f"Output {check.output} of {self.method} is wrong on {self.name}: {error}."
        failure = Failure("verify", "compare with eager", symptom, kind="wrong_numbers")
        for mismatch in (each for each in self.mismatches if each.kind == "memory_order"):
            if self._agrees(
                session.program,
                inputs.in_exported_order(record, self.method, self.values),
                expected,
            ):
                cured = f"{symptom} The same values in the exported order give the right result."
                self._blame_input(mismatch, dataclasses.replace(failure, message=cured))
                return
        if not record.failure:
            session.lowering.begin("verify", "finding the first wrong op")
            wrong_alone = True if not record.partitions else None
            if record.partitions:
                with observing(record, "verify", "The run without the delegate"):
                    wrong_alone = not self._agrees(
                        session.undelegated, self.values, expected, "portable"
                    )
            with observing(record, "verify", "The search for the first wrong op"):
                record.divergence = found = self._search().first_wrong(expected, wrong_alone)
                failure = dataclasses.replace(failure, message=f"{found.note} {symptom}")
                partition = next((p.id for p in record.partitions if found.op_id in p.op_ids), None)
                failure = record.failure_at(
                    dataclasses.replace(failure, partition=partition), found.op_id
                )
        record.fail(failure)
