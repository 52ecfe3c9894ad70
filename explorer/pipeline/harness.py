"""What `verify` and `benchmark` share: the program on disk, its variants, and the children."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch

from explorer.backends.calls import UserObject
from explorer.capture.artefacts import Edge
from explorer.capture.observation import Observation
from explorer.capture.watcher import Watcher
from explorer.fx.programs import Programs, user_outputs
from explorer.measure import written
from explorer.measure.judge import across_methods
from explorer.measure.reference import EagerModel
from explorer.measure.tolerance import Tolerance
from explorer.measure.worker import Worker
from explorer.measure.written import WrittenProgram
from explorer.pipeline import lowering, shortcuts
from explorer.pipeline.children import Children
from explorer.pipeline.settings import Settings
from explorer.pipeline.workload import Workload
from explorer.recipe import fixes
from explorer.recipe.fixes.last_logits import LastLogitsFix, cut_like
from explorer.recipe.recipe import Recipe
from explorer.record.leftovers import temporary_folder
from explorer.record.measurements import Reference


class Harness(contextlib.ExitStack):
    """Runs one emitted lowering. Leaving its block ends the children and removes the files.

    With `children`, it uses those and leaves them running.

    Attributes:
        inputs: For each method, the example and then the further inputs to check.
        eager: What the outputs must match: the model as given, or as `quantize=` made it.
        in_float: The float form of a quantised model, where it is known.
        has_eager: Whether there is a model to time the program against.
        methods_that_ran: Those whose example ran, rightly or not.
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
        self.in_float = workload.float_form(quantizing=recipe.quantizing is not None)
        self.has_eager = True
        self.methods_that_ran: list[str] = []
        self.steps, self.generation, self.steps_ran = workload.steps, workload.generation, False
        self.threads = settings.threads or torch.get_num_threads()
        self.children = children or self.enter_context(Children(settings.timeout))
        self._held: dict[Worker, WrittenProgram] = {}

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

    def run(self, program: WrittenProgram, method: str, values: list[Any]) -> list[Any]:
        return program.run(self.holding("program", program), method, values)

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
