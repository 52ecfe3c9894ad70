"""The `verify` stage: whether the program loads, runs and matches eager."""

import dataclasses
import importlib.util
from collections.abc import Callable

from explorer.backends.registry import for_backend_class
from explorer.backends.runtime import CannotRun
from explorer.capture.hooks import observing
from explorer.measure.call_check import CallCheck
from explorer.measure.generated_inputs import try_generated_inputs
from explorer.measure.harness import Harness
from explorer.measure.sequence import check_calls, check_second_call
from explorer.measure.simulation import simulate
from explorer.measure.text import check_text
from explorer.measure.validation import GivenInputs
from explorer.record.program import Instruction
from explorer.record.run import Record
from explorer.util import units

# A kernel that is missing from one of these namespaces does not exist in ExecuTorch.
_IN_EVERY_RUNNER = {"aten", "dim_order_ops", "executorch_prim", "quantized_decomposed"}
_COMPARED_WITH = {
    "model": "eager",
    "program": "the exported graph in eager",
    "quantized": "the quantised graph in eager",
    "stand_in": "the exported graph in eager, which stood in for the model",
}


def verify(
    harness: Harness,
    check_type: type[CallCheck] = CallCheck,
    check_further: Callable[[Harness], None] | None = None,
) -> str | None:
    """Run the `verify` stage. Returns why the device cannot run the program, if it cannot.

    Args:
        check_type: Checks one call. A bare `.pte` has its own.
        check_further: Replaces the checks that follow the given inputs.
    """
    record, stages = harness.record, harness.stages
    stages.begin("verify", "loading the program")
    try:
        if not _runtime_has_what_it_needs(harness):
            return None
        for method in harness.inputs:
            GivenInputs(harness, method, check_type).check()
    except CannotRun as reason:
        with observing(record, "verify", "The simulation in eager"):
            simulate(harness)
        stages.end("verify", str(reason), "unavailable")
        return str(reason)
    (check_further or _check_further)(harness)
    # The further checks take an error for a gap, and the stage must not pass without them.
    harness.device.check_connected()
    if record.failure:
        stages.end("verify", record.failure.headline)
    elif record.checks:
        stages.end("verify", _outcome(record))
    else:
        stages.end("verify", "no example inputs are known", "skipped")
    return None


def _check_further(harness: Harness) -> None:
    """Check a second call, generated inputs and any sequence of calls."""
    # State in a global would spoil every later input, so it is looked for first.
    check_second_call(harness)
    if harness.record.calls is None:
        for method in harness.methods_that_ran:
            try_generated_inputs(harness, method, CallCheck.run)
        check_calls(harness)
        with observing(harness.record, "verify", "The text that it writes"):
            check_text(harness)


def _outcome(record: Record) -> str:
    """The stage's detail line, for a `verify` in which nothing was wrong."""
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
    if record.calls and any(check.ok for check in record.calls.checks):
        matches += f"; then {units.count(len(record.calls.steps), 'step')} in a row"
    if left_out:
        return f"{matches}; {units.count(len(left_out), 'output')} not compared"
    return matches


def _runtime_has_what_it_needs(harness: Harness) -> bool:
    """Whether the runtime has the program's backends and kernels.

    A missing backend raises `CannotRun`. A missing kernel is recorded as the run's failure.
    """
    record, program = harness.record, harness.program
    loaded, device = harness.device.load(program), harness.settings.device
    if program.own_runtime:
        return True
    registered = loaded.registered()
    log = registered.log if registered else loaded.start_log()
    drivers = (for_backend_class(each).driver(log) for each in sorted(program.backend_ids))
    record.drivers = tuple(filter(None, drivers))
    if registered is None:
        return True
    runtime = f"the runner on {device}" if device else "this ExecuTorch runtime"
    backends = registered.backends
    missing = _missing_kernels(record, registered.kernels)
    names = units.listing(sorted({row.name for row in missing}))
    if idle := min(program.backend_ids & registered.unavailable, default=None):
        raise CannotRun(f"{runtime} has {idle}, but {for_backend_class(idle).why_unavailable}.")
    if absent := sorted(program.backend_ids - backends):
        if (backend := for_backend_class(absent[0])).runs_only_on:
            raise CannotRun(
                f"{backend.title} runs only on {backend.runs_only_on}, and not in {runtime}."
            )
        also = f" It also has no kernel for {names}." if missing else ""
        raise CannotRun(
            f"{runtime} was built without {units.listing(absent)}; it runs "
            f"{units.listing(sorted(backends))}.{also} `libraries` loads further backends."
        )
    if theirs := sorted({row.name for row in missing if _is_a_backends_kernel(row.name)}):
        raise CannotRun(
            f"{runtime} was built without the backend's kernels for {units.listing(theirs)}."
        )
    namespaces = {row.name.partition("::")[0] for row in missing}
    if device and not namespaces <= _IN_EVERY_RUNNER:
        raise CannotRun(f"{runtime} has no kernel for {names}. `libraries` loads further kernels.")
    if not missing:
        return True
    if failure := harness.why_not_loaded(missing[0].method):
        message = f"The runtime has no kernel for {names}.\n{failure.headline}"
        failure = dataclasses.replace(failure, message=message, kind="missing_kernel")
        record.fail(record.failure_at(failure, next(iter(missing[0].op_ids), None)))
    return failure is None


def _missing_kernels(record: Record, registered: set[str]) -> list[Instruction]:
    rows = record.program.instructions if record.program else ()
    return [
        row
        for row in rows
        if row.kind == "kernel" and not {row.name, row.name.removesuffix(".default")} & registered
    ]


def _is_a_backends_kernel(name: str) -> bool:
    """Whether a kernel comes with a backend's own build, as `cortex_m::quantized_add.out` does."""
    namespace = name.partition("::")[0]
    return namespace != "aten" and bool(
        importlib.util.find_spec(f"executorch.backends.{namespace}")
    )
