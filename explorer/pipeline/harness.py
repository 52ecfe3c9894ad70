"""What `verify` and `benchmark` share: the program on disk, its variants, and the children."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch

from explorer.backends.calls import UserObject
from explorer.backends.registry import for_backend_class
from explorer.capture.artefacts import Edge
from explorer.capture.exported import aten_ids
from explorer.capture.hooks import observing
from explorer.capture.observation import Observation
from explorer.capture.watcher import Watcher
from explorer.fx.programs import Programs, user_outputs
from explorer.measure import runtime_errors, written
from explorer.measure.generated import values
from explorer.measure.generated.lengths import Lengths
from explorer.measure.judge import across_methods
from explorer.measure.quantized.row_scales import with_row_scales
from explorer.measure.reference import EagerModel
from explorer.measure.tolerance import Tolerance
from explorer.measure.worker import ChildFailed, Worker
from explorer.measure.written import WrittenProgram
from explorer.pipeline import lowering, shortcuts
from explorer.pipeline.budget import Budget
from explorer.pipeline.children import Children
from explorer.pipeline.settings import Settings
from explorer.pipeline.workload import Workload
from explorer.recipe import fixes
from explorer.recipe.fixes.last_logits import LastLogitsFix, cut_like
from explorer.recipe.recipe import Recipe
from explorer.record.leftovers import temporary_folder
from explorer.record.measurements import Reference
from explorer.record.run import Failure


class Harness(contextlib.ExitStack):
    """Runs one emitted lowering. Leaving its block ends the children and removes the files.

    With `children`, it uses those and leaves them running.

    Attributes:
        inputs: For each method, the example and then the further inputs to check.
        eager: What the outputs must match: the model as given, or as `quantize=` made it.
        in_float: The float form of a quantised model, where it is known.
        has_eager: Whether there is a model to time the program against.
        methods_that_ran: Those whose example ran, rightly or not.
        budget: The time that every search for a failure's cause shares.
        gives_infinities: The methods whose outputs in eager are not all finite on the example.
        steps: The calls that were asked for. `steps_ran` says that all ran, rightly or not.
    """

    def __init__(
        self,
        observation: Observation,
        recipe: Recipe,
        workload: Workload,
        settings: Settings,
        children: Children | None = None,
    ) -> None:
        super().__init__()
        self.record, self.stages = observation.record, observation.stages
        self.artefacts, self.recipe, self.settings = observation.artefacts, recipe, settings
        self.workload, self.inputs = workload, workload.inputs
        self.eager = EagerModel(workload.module, workload.programs)
        if recipe.quantizing:
            self.eager = EagerModel(None, self.artefacts.programs)
            self.eager.reference = Reference("quantized")
        if self.eager.module is None and self.record.quantization:
            with observing(self.record, "verify", "The backend's own rounding"):
                self.eager.programs = self._rounding_as_the_backends_do(self.eager.programs)
        self.in_float = workload.float_form(quantizing=recipe.quantizing is not None)
        self.has_eager = True
        self.methods_that_ran: list[str] = []
        self.steps, self.generation, self.steps_ran = workload.steps, workload.generation, False
        self.threads = settings.threads or torch.get_num_threads()
        self.children = children or self.enter_context(Children(settings.timeout))
        self.budget = Budget(settings.search_seconds)
        self.gives_infinities: set[str] = set()
        self._held: dict[Worker, WrittenProgram] = {}
        self._lengths: dict[str, Lengths | None] = {}

    def _rounding_as_the_backends_do(self, programs: Programs) -> Programs:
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
        return self.enter_context(temporary_folder())

    @property
    def edge(self) -> Edge:
        if self.artefacts.edge is None:
            raise RuntimeError("the edge graph was not observed")
        return self.artefacts.edge

    @property
    def has_state(self) -> bool:
        return self.record.writes_buffers or bool(self.eager.changed_attributes)

    @functools.cached_property
    def whole_tolerance(self) -> tuple[Tolerance, str | None]:
        return across_methods(self.record, self.edge.programs, self.settings.tolerance)

    @property
    def computes_in_float32(self) -> bool:
        return self.whole_tolerance[0].is_float32

    def lengths(self, method: str) -> Lengths | None:
        """The method's dynamic axes as they were exported. None where it has none."""
        if method not in self._lengths:
            self._lengths[method] = None
            with observing(self.record, "export", f"The dynamic sizes of {method}"):
                self._lengths[method] = self.workload.lengths(method)
        return self._lengths[method]

    def flat_input(self, method: str, number: int) -> list[Any]:
        """The example, a check input or a generated one, by the number that its checks have."""
        given = self.inputs[method]
        if number < len(given):
            return self.eager.flat(method, given[number])
        generated = next(
            e for e in self.record.generated if (e.method, e.number) == (method, number)
        )
        return values.in_place_of(self.eager.flat(method, given[0]), generated)

    def as_emitted(self, method: str, outputs: list[Any]) -> list[Any]:
        """The model's outputs, cut to the last position where a fix has cut the program's."""
        if LastLogitsFix.name not in self.record.fixes:
            return outputs
        returned = user_outputs(self.edge.programs[method])
        return list(map(cut_like, outputs, returned)) if len(returned) == len(outputs) else outputs

    def worker(self, role: str) -> Worker:
        return self.children.worker(role)

    def holding(self, role: str, program: WrittenProgram) -> Worker:
        """The child for this role, with this program open in it."""
        worker = self.worker(role)
        if self._held.get(worker) is not program:
            program.open_in(worker, self.threads, has_state=self.record.writes_buffers)
            self._held[worker] = program
        return worker

    def unload(self) -> None:
        """Have every child let go of its model, to make room."""
        self._held.clear()
        for worker in self.children.living():
            worker.hold(tuple)

    def run(self, program: WrittenProgram, method: str, inputs: list[Any]) -> list[Any]:
        return program.run(self.holding("program", program), method, inputs)

    def why_not_loaded(self, method: str) -> Failure | None:
        """The failure of a method that cannot be loaded, which no input is to blame for."""
        try:
            self.holding("program", self.program).ask("load_only", method)
        except ChildFailed as error:
            return runtime_errors.describe(self.record, "verify", "load", method, error)
        return None

    @functools.cached_property
    def program(self) -> WrittenProgram:
        return written.write(self.artefacts.emitted, self.folder)

    @functools.cached_property
    def undelegated(self) -> WrittenProgram:
        """The same programs, passes and configs, lowered with no partitioner."""
        config = UserObject("compile_config", self._unchecked_config())
        recipe = dataclasses.replace(self.recipe.without_delegates(), compile_config=config)
        programs = self.artefacts.programs
        with Watcher.unobserved(), shortcuts.in_lowering(recipe):
            arguments = lowering.entry_arguments(recipe, list(programs))
            return self._written(recipe, lowering.lower(recipe, programs, arguments))

    def relowered(self, programs: Programs, *, stores_state: bool = False) -> WrittenProgram:
        """These edge programs, through the rest of the run's own recipe."""
        recipe = fixes.applied(self.recipe, ["init_buffers"] if stores_state else [])
        edge = Edge(programs, self._unchecked_config(), self.edge.constant_methods)
        with Watcher.unobserved(), shortcuts.in_lowering(recipe), lowering.in_contexts(recipe):
            arguments = lowering.entry_arguments(recipe, list(programs))
            return self._written(recipe, lowering.lower_from_edge(recipe, edge, arguments))

    def _unchecked_config(self) -> Any:
        """A variant may hold ops that only a delegate would have taken away."""
        return dataclasses.replace(self.edge.compile_config, _check_ir_validity=False)

    def _written(self, recipe: Recipe, manager: Any) -> WrittenProgram:
        return written.write(lowering.emit(recipe, manager), self.folder)
