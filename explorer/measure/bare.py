"""Verifies a `.pte` that came with no model, against any reference that was given."""

import dataclasses
import functools
from typing import Any

from torch.export import ExportedProgram

from explorer.arguments import Settings
from explorer.backends import registry
from explorer.backends.runtime import CannotRun
from explorer.capture.hooks import observing
from explorer.capture.observation import Observation
from explorer.devices.device import Device, RunFailed
from explorer.devices.program_files import ProgramFiles, PteFiles, modules_for
from explorer.fx import nodes
from explorer.fx.programs import cloned
from explorer.measure.call_check import CallCheck, first_wrong
from explorer.measure.generated_inputs import try_generated_inputs
from explorer.measure.harness import Harness
from explorer.measure.judge import Ancestry, Judge
from explorer.measure.steps import EagerSteps
from explorer.measure.tolerance import Tolerance, least_precise
from explorer.measure.verify import verify
from explorer.recipe.recipe import Recipe
from explorer.record.calls import CalledStep, Calls
from explorer.record.graph import Suggestion
from explorer.record.measurements import OF_A_STEP, Check
from explorer.record.quantization import LOST_DB
from explorer.record.run import Failure, Gap
from explorer.sources.calls import PlannedCall, flat_calls
from explorer.sources.float_model import is_quantized
from explorer.sources.pte.reading import Opened
from explorer.sources.pte.workload import FileReference, FileWorkload
from explorer.util import units


class FileHarness(Harness):
    """A `Harness` for a bare `.pte`, which has no graphs and cannot be lowered again.

    Attributes:
        ancestry: The dtypes and quantisation in the file, which set every output's tolerance.
        has_float_reference: The file is quantised, and its reference is not.
    """

    eager: FileReference

    def __init__(
        self,
        observation: Observation,
        opened: Opened,
        workload: FileWorkload,
        settings: Settings,
        device: Device,
    ) -> None:
        super().__init__(observation, Recipe(()), workload, settings, device)
        self._opened, contents = opened, opened.contents
        self.eager = FileReference(workload, contents.signatures)
        self.has_eager = set(self.inputs) <= set(self.eager.methods)
        dtypes = {*contents.dtypes, *(each.precision for each in self.record.partitions)}
        self.ancestry = Ancestry(frozenset(dtypes), contents.is_quantized)
        references = (workload.module, *workload.programs.values())
        self.has_float_reference = contents.is_quantized and not any(map(is_quantized, references))

    @property
    def computes_in_float32(self) -> bool:
        return Tolerance(least_precise(self.ancestry.dtypes), self.ancestry.quantised).is_float32

    def lengths(self, method: str) -> None:
        """Always None: a file gives each axis's largest size, but not which axes are dynamic."""

    def why_not_loaded(self, method: str) -> Failure | None:
        failure = super().why_not_loaded(method)
        if not (failure and self._opened.data and "ExternalData" in failure.message):
            return failure
        names = units.listing([each.name for each in self._opened.data])
        advice = Suggestion("Give the .ptd that was written with this .pte, as `data`.")
        return failure.restated(
            f"{names} does not hold the weights that this program needs.", None, advice
        )

    @functools.cached_property
    def program(self) -> ProgramFiles:
        opened, record = self._opened, self.record
        if opened.missing:
            raise CannotRun(opened.missing)
        backend_ids = frozenset(each.backend_class for each in record.partitions)
        backends = list(map(registry.for_backend_class, backend_ids))
        shares_state = record.program is not None and record.program.shares_state
        return ProgramFiles(
            files=PteFiles(opened.path, tuple(opened.data), shares_state),
            own_runtime=None,
            backend_ids=backend_ids,
            torch_device="cpu",
            uses_gpu=any(each.uses_gpu for each in backends),
            modules=modules_for((op.op for op in record.ops), backends),
            output_counts={m: s.output_count for m, s in opened.contents.signatures.items()},
            mutated={},
        )


def verify_file(harness: FileHarness) -> str | None:
    """Run the `verify` stage on a file. Returns why the device cannot run it, if it cannot."""
    return verify(harness, _FileCallCheck, lambda _: _check_further(harness))


def _check_further(harness: FileHarness) -> None:
    """Check a second call and generated inputs, for each method that the reference has."""
    record = harness.record
    # Scales that were fitted to real data say nothing of generated values.
    methods = () if harness.has_float_reference else harness.methods_that_ran
    for method in filter(harness.eager.methods.__contains__, methods):
        if not record.failure:
            with observing(record, "verify", f"A second call of {method}"):
                _call_twice(harness, method)
        if not record.calls:
            try_generated_inputs(harness, method, CallCheck.run, _FileCallCheck)
    record.reference = harness.eager.reference


def _call_twice(harness: FileHarness, method: str) -> None:
    """Check a second call on one load, to show state that the file loses or never had.

    The sequence check for models cannot serve, since it reads the edge graph and its buffers.
    """
    record, example = harness.record, harness.inputs[method][0]
    steps = [PlannedCall(method, cloned(example)) for _ in range(2)]
    call = _FileCallCheck(harness, method, OF_A_STEP, example, step=1)
    try:
        with harness.eager.in_sequence() as models:
            call.expect(EagerSteps(harness, models, steps).up_to(1).outputs)
    except Exception:
        return  # The model takes only one such call.
    try:
        checks = call.compared(harness.run(flat_calls(harness.eager, steps))[-1].outputs)
    except CannotRun:
        return  # The record then says that no second call was checked.
    if (wrong := first_wrong(checks)) is None:
        record.has_second_call = any(check.ok for check in checks)
        return
    inputs = ", ".join(map(nodes.value_text, call.values))
    record.calls = Calls((CalledStep(method, None, inputs),) * 2, checks, given=False)
    failure = call.failure_of(wrong, record.calls.name_of(1))
    record.fail(dataclasses.replace(failure, cause="wrong_state"))


class _FileCallCheck(CallCheck):
    """Checks one call of a bare program against the reference."""

    harness: FileHarness
    compares_with = "the reference"

    @functools.cached_property
    def judge(self) -> Judge:
        return self._judge_on(None)

    def _judge_on(self, graph: ExportedProgram | None) -> Judge:
        tolerance = self.harness.settings.tolerance
        return Judge(self.record, graph, self.values, tolerance, self.harness.ancestry)

    def expect(self, outputs: list[Any]) -> None:
        """Compare with these outputs, in place of those of a fresh call of the reference."""
        self.expected = outputs

    def why_eager_fails(self) -> str | None:
        if self.method in (methods := self.harness.eager.methods):
            return super().why_eager_fails()
        return f"the reference has no {self.method}" if methods else "no reference was given"

    def compared(self, actual: list[Any]) -> tuple[Check, ...]:
        """Check the outputs. A mismatch is judged again on the reference's exported graph.

        That graph shows the ties and rounding edges at which a right program may differ.
        """
        if self.judge.agrees(actual, self.expected):
            return super().compared(actual)
        if self.harness.has_float_reference:
            return tuple(map(_unless_quantising_explains, super().compared(actual)))
        if graph := self.harness.eager.functional_graph(self.method, self.given):
            self.judge = self._judge_on(graph)
        return super().compared(actual)

    def _is_excused(self, failure: Failure, error: RunFailed) -> bool:
        if self.number or self.method not in self.record.made_up or error.died:
            return False
        why = f"it does not run on made-up inputs, so give real ones: {failure.headline}"
        self.record.note_gap(Gap("verify", f"A run of {self.method}", why))
        return True


def _unless_quantising_explains(check: Check) -> Check:
    """Mark a mismatch with a float reference as unchecked, unless it is as large as the signal."""
    is_lost = check.nan_mismatches or (check.sqnr_db is not None and check.sqnr_db < LOST_DB)
    if check.ok is not False or check.max_abs_error is None or is_lost:
        return check
    decibels = units.decibels(check.sqnr_db or 0)
    sqnr = f"the signal-to-quantisation-noise ratio (SQNR, higher is better) is only {decibels}"
    figure = check.detail or sqnr
    why = f"{figure} against the float reference, which may be the loss from quantising"
    return dataclasses.replace(check, ok=None, detail=why)
