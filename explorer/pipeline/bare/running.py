"""Loads, checks and times a bare program, in a child process."""

import dataclasses
import functools
from typing import Any

from explorer.backends import registry
from explorer.backends.runtime import CannotRun
from explorer.capture.observation import Observation
from explorer.measure import inputs, runtime_errors
from explorer.measure.pte_runner import PteRunner
from explorer.measure.reference import Inputs
from explorer.measure.tolerance import Tolerance, least_precise
from explorer.measure.worker import ChildFailed
from explorer.measure.written import WrittenProgram, only_data_file
from explorer.pipeline import verify
from explorer.pipeline.bare.reading import Opened
from explorer.pipeline.bare.workload import FileReference, FileWorkload
from explorer.pipeline.harness import Harness
from explorer.pipeline.settings import Settings
from explorer.pipeline.trial import blame_input, first_wrong, symptom
from explorer.recipe.recipe import QUANTIZED_KERNELS, Recipe
from explorer.record import units
from explorer.record.measurements import Check, input_name
from explorer.record.run import Gap

# What registers the kernels of each namespace that the runtime does not start with.
_KERNELS = {
    "quantized_decomposed": QUANTIZED_KERNELS,
    "llama": (QUANTIZED_KERNELS[0], "executorch.extension.llm.custom_ops.custom_ops"),
}


class FileHarness(Harness):
    eager: FileReference

    def __init__(
        self, observation: Observation, opened: Opened, workload: FileWorkload, settings: Settings
    ) -> None:
        super().__init__(observation, Recipe(()), workload, settings)
        self._opened, contents = opened, opened.contents
        self.eager = FileReference(workload, contents.signatures)
        self.has_eager = set(self.inputs) <= self.eager.methods
        dtypes = {*contents.dtypes, *(each.precision for each in self.record.partitions)}
        self.tolerance = Tolerance(least_precise(dtypes), contents.is_quantized, settings.tolerance)

    @functools.cached_property
    def program(self) -> WrittenProgram:
        opened, record = self._opened, self.record
        if opened.missing:
            raise CannotRun(opened.missing)
        backend_ids = frozenset(each.backend_class for each in record.partitions)
        backends = list(map(registry.for_backend_class, backend_ids))
        spaces = {op.op.partition(".")[0] for op in record.ops}
        modules = [module for space in spaces for module in _KERNELS.get(space, ())]
        shares_state = record.program is not None and record.program.shares_state
        return WrittenProgram(
            runner=PteRunner(opened.path, only_data_file(opened.data), shares_state, self.folder),
            own_runtime=None,
            backend_ids=backend_ids,
            device="cpu",
            uses_gpu=any(each.uses_gpu for each in backends),
            modules=(*modules, *(module for each in backends for module in each.runtime_modules)),
            output_counts={m: s.output_count for m, s in opened.contents.signatures.items()},
            mutated={},
        )


def verify_file(harness: FileHarness) -> str | None:
    """Run every input. Returns why this machine cannot run the program, if it cannot."""
    record, stages = harness.record, harness.stages
    stages.begin("verify", "loading the program")
    try:
        if not verify.runtime_has_what_it_needs(harness):
            return None
    except CannotRun as reason:
        stages.end("verify", str(reason), "unavailable")
        return str(reason)
    for method, all_inputs in harness.inputs.items():
        stages.begin("verify", f"running {method}")
        for number, given in enumerate(all_inputs):
            _run_once(harness, method, number, given)
    record.reference = harness.eager.reference
    verify.conclude(harness)
    return None


def _run_once(harness: FileHarness, method: str, number: int, given: Inputs) -> None:
    record, values = harness.record, harness.eager.flat(method, given)
    blank = Check(method, number, record.contender, 0, None)
    mismatch = next(inputs.mismatches(record, method, number, values), None)
    try:
        actual = harness.run(harness.program, method, values)
    except ChildFailed as error:
        failure = runtime_errors.describe(record, "verify", "execute", method, error)
        if number == 0 and method in record.made_up and not error.died:
            why = f"it does not run on made-up inputs, so give real ones: {failure.headline}"
            record.note_gap(Gap("verify", f"A run of {method}", why))
            return
        record.checks += (dataclasses.replace(blank, ok=False, detail=failure.headline, ran=False),)
    else:
        harness.methods_that_ran += [method] if number == 0 else []
        checks = _compared(harness, blank, given, actual)
        record.checks += checks
        if (wrong := first_wrong(checks)) is None:
            return
        failure = symptom(wrong, "compare with the reference")
    if mismatch:
        blame_input(record, mismatch, failure, input_name(number))
    else:
        record.fail(failure)


def _compared(
    harness: FileHarness, blank: Check, given: Inputs, actual: list[Any]
) -> tuple[Check, ...]:
    if blank.method not in harness.eager.methods:
        why = (
            f"the reference has no {blank.method}"
            if harness.eager.methods
            else "no reference was given"
        )
        return (dataclasses.replace(blank, detail=why),)
    try:
        expected = harness.eager.outputs(blank.method, given)
    except (Exception, SystemExit) as error:
        why = f"the reference raised {type(error).__name__}: {error}"
        return (dataclasses.replace(blank, detail=why),)
    if len(actual) != len(expected):
        why = f"{units.count(len(actual), 'output')} where the reference gives {len(expected)}"
        return (dataclasses.replace(blank, ok=False, detail=why),)
    rule = harness.tolerance
    words = (
        "an SQNR of 20 dB, since it is quantised"
        if rule.quantised and not rule.given
        else str(rule)
    )
    return tuple(
        dataclasses.replace(blank, output=at, ok=verdict.ok, tolerance=words, **verdict.figures)
        for at, verdict in enumerate(map(rule.judge, actual, expected))
    )
