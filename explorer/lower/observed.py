"""An observed lowering that the explorer runs itself, as far as a given stage."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch.export import ExportedProgram

from explorer.backends import registry
from explorer.capture import delegating, exporting
from explorer.capture.observation import Driver, Edge, Observation, Stop
from explorer.capture.stages import StageReporter
from explorer.capture.watcher import Watcher
from explorer.fx import nodes
from explorer.fx.programs import all_detached
from explorer.lower import lowering, shortcuts
from explorer.recipe.recipe import Recipe
from explorer.record.run import ALL_STAGES, STAGES, Record
from explorer.sources.workload import Workload
from explorer.util.interrupts import imports_uninterrupted


def _has_sizes_from_data(program: ExportedProgram) -> bool:
    return any(node.meta.get("unbacked_bindings") for _, node in nodes.walk(program.graph_module))


class StopAfter(Driver):
    """Ends a lowering once the stage `until` is done.

    Attributes:
        untransformed: A copy of the observation from just before the transform passes, once
            reached. Only a driver that keeps `partitions` for later lowerings takes one.
        at_edge: A copy of the observation from just before the first partitioner, once reached.
        rounds_planned: How many rounds of partitioning the lowering will have.
    """

    hides_output = True

    def __init__(self, until: str) -> None:
        self.until = until
        self.untransformed: Observation | None = None
        self.at_edge: Observation | None = None
        self.rounds_planned = 0

    def wants(self, stage: str) -> bool:
        """Whether this stage is `until` or comes before it."""
        return ALL_STAGES.index(stage) <= ALL_STAGES.index(self.until)

    def before_transform(self, observation: Observation, edge: Edge) -> None:
        # Verifying such a graph again leaves a pending symbol in the caller's shape environment.
        if self.partitions and not any(map(_has_sizes_from_data, edge.programs.values())):
            self.untransformed = observation.fork()
            copies = all_detached(edge.programs, graph=True)
            self.untransformed.keep(untransformed=dataclasses.replace(edge, programs=copies))

    def decomposed(self, observation: Observation) -> None:
        self.at_edge = observation.fork()
        if not self.wants("tag"):
            raise Stop

    def tagged(self, observation: Observation) -> None:
        if self.last_stage(observation) == "tag":
            raise Stop

    def last_stage(self, observation: Observation) -> str:
        """The stage to stop after in this round of partitioning.

        A later partitioner needs the earlier ones' delegates, so only the last round may stop
        early.
        """
        in_last_round = len(observation.artefacts.rounds) == self.rounds_planned
        return self.until if in_last_round else STAGES[-1]


@contextlib.contextmanager
def ending_in_the_record(observation: Observation) -> Iterator[None]:
    """Catch any error or Ctrl-C from the block, note it in the record, and carry on."""
    record, stages = observation.record, observation.stages
    try:
        with imports_uninterrupted():
            yield
    except KeyboardInterrupt:
        if not record.interrupted:
            record.set_stage(_next_stage(observation), "interrupted", "interrupted")
    except (Exception, SystemExit) as error:
        if not stages.is_failure(error):
            stages.give_up(_next_stage(observation), error)
    stages.close_running("unavailable", "its end was not observed")


def _next_stage(observation: Observation) -> str:
    stages = observation.record.stages.values()
    return next((s.stage for s in stages if s.status == "running" or not s.reached), STAGES[-1])


def side_lowering(workload: Workload, recipe: Recipe, until: str) -> Observation:
    """Lower into a record of its own, which an enclosing run or `watch` does not see.

    It has no `quantize` stage and no preview.
    """
    driver = StopAfter(until)
    observation = Observation(StageReporter(Record(backends=recipe.names)), driver)
    with Watcher.unobserved(), ending_in_the_record(observation):
        export(observation, recipe, workload)
        with shortcuts.in_lowering(recipe):
            lower(observation, recipe, driver)
    return observation


def export(observation: Observation, recipe: Recipe, workload: Workload) -> None:
    """Run the `export` stage: export the model if no run has, and apply the recipe's rewrites."""
    stages = observation.stages
    if (module := workload.to_export) is not None:
        observation.record.change_stage("export", reused=bool(workload.programs))
        if not workload.programs:
            strict, made = {} if recipe.strict is None else {"strict": recipe.strict}, {}
            for method, example in workload.examples.items():
                workload.last_exported, shapes = method, workload.dynamic_shapes.get(method)
                made[method] = exporting.export(
                    observation, module, method, example, dynamic_shapes=shapes, **strict
                )
            workload.programs = made
    with stages.working("export", "preparing the program"):
        with stages.attempting():
            programs = lowering.prepared(
                recipe, workload.programs, observation.artefacts.idle_rewrites
            )
        origin = "already exported" if workload.module is None else ""
        exporting.close(observation, programs, origin)


def lower(observation: Observation, recipe: Recipe, driver: StopAfter) -> None:
    """Lower the observation's programs, or its edge graph if it has one. Errors are raised."""
    if not driver.wants("decompose"):
        return
    for backend in recipe.backends:
        if reason := backend.cannot_lower():
            _mark_rest_unavailable(observation, driver, reason)
            return
    artefacts, stages = observation.artefacts, observation.stages
    first_stage = "tag" if artefacts.edge else "decompose"
    with stages.working(first_stage, "making the partitioners"), stages.attempting():
        arguments = lowering.entry_arguments(recipe, list(artefacts.programs))
    driver.rounds_planned = _most_partitioners(arguments.get("partitioner", []))
    with Watcher(lambda: observation, registry) as watcher, contextlib.suppress(Stop):
        for gap in watcher.blind_spots:
            observation.record.note_gap(gap)
        with stages.attempting(), lowering.in_contexts(recipe, observation.passes.skipped):
            if artefacts.edge:
                manager = lowering.lower_from_edge(recipe, artefacts.edge, arguments)
            elif artefacts.untransformed:
                manager = lowering.lower_untransformed(recipe, artefacts.untransformed, arguments)
            else:
                manager = lowering.lower(recipe, artefacts.programs, arguments)
            if driver.wants("emit"):
                observation.keep(emitted=lowering.emit(recipe, manager))
    if not driver.rounds_planned and driver.wants("tag"):
        delegating.close_without_partitioner(observation)
    if observation.record.stage("codegen").status == "unavailable":
        _mark_rest_unavailable(observation, driver, "it needs the compiled code")


def _most_partitioners(given: Any) -> int:
    return max(map(len, given.values())) if isinstance(given, dict) else len(given)


def _mark_rest_unavailable(observation: Observation, driver: StopAfter, reason: str) -> None:
    for stage in filter(driver.wants, STAGES):
        if not observation.record.stage(stage).reached:
            observation.stages.end(stage, reason, "unavailable")
