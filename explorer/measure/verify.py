"""The `verify` stage: whether the program loads, runs and matches eager."""

import dataclasses
import importlib.util

from explorer.backends.runtime import CannotRun
from explorer.capture.hooks import observing
from explorer.measure import runtime_errors
from explorer.measure.against_float import AgainstFloat
from explorer.measure.call_check import CallCheck
from explorer.measure.generated_inputs import try_generated_inputs
from explorer.measure.harness import Harness
from explorer.measure.sequence import check_calls, check_second_call
from explorer.measure.simulation import simulate
from explorer.record.run import Record
from explorer.util import units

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
        if not runtime_has_what_it_needs(harness):
            return None
    except CannotRun as reason:
        with observing(record, "verify", "The simulation in eager"):
            simulate(harness)
        stages.end("verify", str(reason), "unavailable")
        return str(reason)
    for method, all_inputs in harness.inputs.items():
        against_float = AgainstFloat(harness, method)
        for number, given in enumerate(all_inputs):
            stages.begin("verify", f"running {method}, input {number + 1} of {len(all_inputs)}")
            against_float.add(number, CallCheck(harness, method, number, given).run())
        against_float.record()
    # State in a global would spoil every later input, so it is looked for first.
    check_second_call(harness)
    if record.calls is None:
        for method in harness.methods_that_ran:
            try_generated_inputs(harness, method, CallCheck.run)
        check_calls(harness)
    conclude(harness)
    return None


def conclude(harness: Harness) -> None:
    record, stages = harness.record, harness.stages
    if record.failure:
        stages.end("verify", record.failure.headline)
    elif record.checks:
        stages.end("verify", _outcome(record))
    else:
        stages.end("verify", "no example inputs are known", "skipped")


def _outcome(record: Record) -> str:
    """Words for a `verify` in which nothing was wrong."""
    given = [check for check in record.checks if not check.generated]
    left_out = [check for check in given if check.ok is None]
    if len(left_out) == len(given):
        return f"it runs; not compared, because {left_out[0].detail}"
    error = max(check.max_abs_error or 0 for check in given)
    matches = (
        f"matches {_COMPARED_WITH[record.reference.kind]}; largest error {units.number(error)}"
    )
    if made_up := {(c.method, c.input) for c in record.checks if c.generated and c.ok}:
        matches += f"; also on {units.count(len(made_up), 'generated input')}"
    if record.calls:
        matches += f"; then {units.count(len(record.calls.steps), 'step')} in a row"
    if left_out:
        return f"{matches}; {units.count(len(left_out), 'output')} not compared"
    return matches


def runtime_has_what_it_needs(harness: Harness) -> bool:
    record, program = harness.record, harness.program
    if program.own_runtime:
        return True
    registered = harness.device.load(program).registered()
    backends = registered.backends
    missing = runtime_errors.missing_kernels(record, registered.kernels)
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
    if failure := harness.why_not_loaded(missing[0].method):
        message = f"The runtime has no kernel for {names}.\n{failure.headline}"
        failure = dataclasses.replace(failure, message=message, kind="missing_kernel")
        record.fail(record.failure_at(failure, next(iter(missing[0].op_ids), None)))
    return failure is None


def _is_a_backends_kernel(name: str) -> bool:
    """Such as `cortex_m::quantized_add.out`, which only a runtime built for that backend has."""
    namespace = name.partition("::")[0]
    return namespace != "aten" and bool(
        importlib.util.find_spec(f"executorch.backends.{namespace}")
    )
