"""What `verify` and `benchmark` share: the model, its program on disk, and the device."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from explorer.arguments import Settings
from explorer.backends.registry import for_backend_class
from explorer.capture.exported import aten_ids
from explorer.capture.hooks import observing
from explorer.capture.observation import Edge, Observation
from explorer.devices import program_files
from explorer.devices.device import Device, MethodCall, Result, RunFailed
from explorer.devices.program_files import ProgramFiles
from explorer.fx.programs import Programs, user_outputs
from explorer.lower.variants import AS_EMITTED, UNDELEGATED, DidNotLower, Variant, emit_variant
from explorer.measure import runtime_errors
from explorer.measure.judge import across_methods
from explorer.measure.symptoms import Symptom
from explorer.measure.tolerance import Tolerance
from explorer.quantize.fake_quant import with_row_scales
from explorer.recipe import fixes
from explorer.recipe.recipe import Recipe
from explorer.record.measurements import Reference
from explorer.record.run import Failure
from explorer.sources.eager import EagerModel
from explorer.sources.lengths import Lengths
from explorer.sources.workload import Workload
from explorer.util.tempfiles import temporary_folder


class Harness(contextlib.ExitStack):
    """Runs one emitted lowering on a device. Leaving its block removes the program's files.

    Attributes:
        inputs: For each method, the example and then the further inputs to check.
        eager: The model that the outputs must match: as given, or as `quantize=` made it.
        in_float: The float model behind a quantised one, where it is known.
        has_eager: Whether there is a model to time the program against.
        methods_that_ran: The methods that ran on their example, even with wrong outputs.
        symptom: What `verify` saw of the run's failure, if a search could find its place.
        gives_infinities: The methods whose outputs in eager are not all finite on the example.
        steps: The sequence of calls that the user gave.
        steps_ran: Whether all of those steps ran, even with wrong outputs.
    """

    def __init__(
        self,
        observation: Observation,
        recipe: Recipe,
        workload: Workload,
        settings: Settings,
        device: Device,
    ) -> None:
        super().__init__()
        self.observation, self.device = observation, device
        self.record, self.stages = observation.record, observation.stages
        self.artefacts, self.recipe, self.settings = observation.artefacts, recipe, settings
        self.workload, self.inputs = workload, workload.inputs
        self.eager = EagerModel(workload.module, workload.programs)
        if recipe.quantizing:
            self.eager = EagerModel(None, self.artefacts.programs)
            self.eager.reference = Reference("quantized")
        if self.eager.module is None and self.record.quantization:
            with observing(self.record, "verify", "The simulation of per-row quantisation scales"):
                self.eager.programs = self._rounding_as_the_backends_do(self.eager.programs)
        self.in_float = workload.float_model(quantizing=recipe.quantizing is not None)
        self.has_eager = True
        self.methods_that_ran: list[str] = []
        self.steps, self.generation, self.steps_ran = workload.steps, workload.generation, False
        self.symptom: Symptom | None = None
        self.gives_infinities: set[str] = set()
        self._lengths: dict[str, Lengths | None] = {}

    def _rounding_as_the_backends_do(self, programs: Programs) -> Programs:
        """The programs with a dynamic scale for each row, wherever their backend uses one."""
        record = self.record
        by_row = (
            e for e in record.partitions if for_backend_class(e.backend_class).scales_each_row
        )
        origins = {record.ops[op_id].origin for each in by_row for op_id in each.op_ids}
        calls = [node for node, number in aten_ids(programs).items() if number in origins]
        return {
            method: with_row_scales(
                program, [each for each in calls if each.graph is program.graph]
            )
            for method, program in programs.items()
        }

    @functools.cached_property
    def folder(self) -> Path:
        """A temporary folder for the run's programs and models."""
        return self.enter_context(temporary_folder())

    @property
    def edge(self) -> Edge:
        """The edge programs, as the first partitioner received them."""
        return self.artefacts.observed_edge

    @property
    def has_state(self) -> bool:
        """Whether a call writes to a buffer, or was seen to change a Python attribute."""
        return self.record.writes_buffers or bool(self.eager.changed_attributes)

    @functools.cached_property
    def whole_tolerance(self) -> tuple[Tolerance, str | None]:
        """The loosest tolerance of any method, and any random op that feeds the state."""
        return across_methods(self.record, self.edge.programs, self.settings.tolerance)

    @property
    def computes_in_float32(self) -> bool:
        """Whether no method uses half precision or quantised activations."""
        return self.whole_tolerance[0].is_float32

    def lengths(self, method: str) -> Lengths | None:
        """The method's dynamic axes as they were exported, or None if it has none."""
        if method not in self._lengths:
            self._lengths[method] = None
            with observing(self.record, "export", f"The dynamic sizes of {method}"):
                self._lengths[method] = self.workload.lengths(method)
        return self._lengths[method]

    def as_emitted(self, method: str, outputs: list[Any]) -> list[Any]:
        """The model's outputs, cut to the last position where a fix has cut the program's."""
        if (fix := fixes.cutting_outputs(self.record.fixes)) is None:
            return outputs
        returned = user_outputs(self.edge.programs[method])
        if len(returned) != len(outputs):
            return outputs
        return list(map(fix.cut_output, outputs, returned))

    def fail(self, failure: Failure, symptom: Symptom | None = None) -> None:
        """Record a failure. The symptom is kept only for the run's first, which is diagnosed."""
        if self.record.failure is None:
            self.symptom = symptom
        self.record.fail(failure)

    def run(
        self, calls: Sequence[MethodCall], variant: Variant = AS_EMITTED, *, lazily: bool = True
    ) -> list[Result]:
        """Make these calls on one fresh load of the program, or of a variant that it lowers."""
        return self.device.load(self.files_of(variant)).run(calls, lazily=lazily)

    def why_not_loaded(self, method: str) -> Failure | None:
        """Load a method without calling it, and return the failure if it does not load."""
        try:
            self.device.load(self.program).check_loads(method)
        except RunFailed as error:
            return runtime_errors.describe(self.record, "verify", "load", method, error)
        return None

    @functools.cached_property
    def program(self) -> ProgramFiles:
        """The files of the run's own program, which are written on first use."""
        return program_files.write(self.artefacts.emitted, self.folder)

    def files_of(self, variant: Variant) -> ProgramFiles:
        """The files of a variant, which is lowered if need be. Raises `DidNotLower`."""
        if variant is AS_EMITTED:
            return self.program
        return self._undelegated if variant is UNDELEGATED else self._lowered(variant)

    @functools.cached_property
    def _undelegated(self) -> ProgramFiles:
        return self._lowered(UNDELEGATED)

    def _lowered(self, variant: Variant) -> ProgramFiles:
        try:
            emitted = emit_variant(variant, self.recipe, self.artefacts)
            return program_files.write(emitted, self.folder)
        except Exception as error:
            raise DidNotLower(f"{type(error).__name__}: {error}") from error
