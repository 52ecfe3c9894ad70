"""Replays a backend's passes, and runs the delegate's graph in eager after each of them."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from explorer.arguments import Settings
from explorer.backends import registry
from explorer.backends.runtime import Simulator
from explorer.capture.adapter import backend_class_named
from explorer.capture.hooks import Hooks
from explorer.capture.observation import Observation, Stop
from explorer.capture.pass_hooks import PassCall
from explorer.capture.watcher import Watcher
from explorer.devices.host.worker import Worker
from explorer.fx import marks, nodes
from explorer.fx.interpreting import outputs_of
from explorer.fx.programs import cloned
from explorer.lower import shortcuts
from explorer.measure.judge import Judge
from explorer.recipe.recipe import Recipe
from explorer.record.experiments import ReplayedPass
from explorer.record.graph import Partition
from explorer.record.run import Failure
from explorer.util import units

# Runs a partition's graph on its inputs, as its backend's simulator computes each node.
_RunBuilt = Callable[[Partition, ExportedProgram, list[Any], Simulator], list[Any]]
# A reference model is far slower than any runtime, so the limit on one call does not suit it.
_REFERENCE_MODEL_SECONDS = 900.0


class _PartitionReplay:
    """Replays one lowered module's passes on these inputs. The constructor does the work.

    Attributes:
        passes: A result for each pass. None is marked wrong before one that can be blamed.
        built: The graph after the last pass, if its results can be trusted.
        doubt: Why they cannot be trusted, otherwise.
    """

    def __init__(
        self,
        name: str,
        simulator: Simulator,
        lowered: Any,
        inputs: list[Any],
        recipe: Recipe,
        judge: Judge,
    ) -> None:
        self._name, self._inputs, self._original = name, inputs, lowered.original_module
        self._skipped = {each.lower() for each in recipe.skipped_passes}
        self._judge = judge
        self._wanted = outputs_of(self._original, inputs)
        self._own_ops = _ops(self._original)
        self._turns: Counter[str] = Counter()
        self._fingerprint: list[Any] = []
        self.simulator, self.doubt = simulator, ""
        self.passes: list[ReplayedPass] = []
        self.built: ExportedProgram | None = None
        self._run_passes(lowered, recipe)
        self._withdraw_unsure_blame()

    @property
    def blamed(self) -> ReplayedPass | None:
        """The first pass that changes the results, if any does."""
        return next((each for each in self.passes if each.ok is False), None)

    def _run_passes(self, lowered: Any, recipe: Recipe) -> None:
        def stop(call: Any) -> None:
            raise Stop

        upstream, specs = backend_class_named(lowered.backend_id), lowered.compile_specs
        with (
            Watcher.unobserved(),
            shortcuts.in_lowering(recipe),
            Hooks() as hooks,
            contextlib.suppress(Stop),
        ):
            self.simulator.catch_passes(hooks, self._replay)
            assert self.simulator.after_passes is not None
            hooks.wrap(self.simulator.after_passes, stop)
            program = upstream.copy_exported_program_for_preprocess(self._original, specs)
            upstream.preprocess(program, specs)

    def _replay(self, call: PassCall) -> Any:
        if call.name.lower() in self._skipped:
            return call.unchanged
        self.built = program = call.apply()
        step = ReplayedPass(self._name, call.name, self._turns[call.name], None)
        self._turns[call.name] += 1
        before, self._fingerprint = self._fingerprint, self._fingerprint_of(program)
        # Most passes find nothing to do, and running the graph is the slow part.
        if self._fingerprint == before and self.passes[-1].name not in self.simulator.by_design:
            step = dataclasses.replace(self.passes[-1], name=step.name, turn=step.turn)
        else:
            step = self._checked(step, program)
        self.passes.append(step)
        return program

    def _fingerprint_of(self, program: ExportedProgram) -> list[Any]:
        """Everything that a graph's results depend on, which leaves out its nodes' names."""
        places = {node: f"%{at}" for at, node in enumerate(program.graph.nodes)}
        calls = (
            (
                node.target,
                map_arg((node.args, node.kwargs), places.__getitem__),
                *map(node.meta.get, self.simulator.meta_keys),
            )
            for node in places
            if node.op != "placeholder"
        )
        stored = {**program.state_dict, **program.constants}
        read = (stored.get(spec.target or "") for spec in program.graph_signature.input_specs)
        return [*map(repr, calls), *((id(each), getattr(each, "_version", 0)) for each in read)]

    def _checked(self, step: ReplayedPass, program: ExportedProgram) -> ReplayedPass:
        made = sorted(_ops(program) - self._own_ops)
        if doubtful := [units.short_op(op) for op in made if not self.simulator.trusts(op)]:
            why = f"the Python implementation of {units.listing(doubtful)} cannot be trusted"
            return dataclasses.replace(step, detail=why)
        try:
            outputs = outputs_of(program, self._inputs, self.simulator.call)
        except Exception as raised:
            said = f"{type(raised).__name__}: {raised}".partition("\n")[0]
            return dataclasses.replace(step, detail=f"its graph does not run in eager ({said})")
        verdicts = self._judge.outputs(outputs, self._wanted)
        if random := next((each.detail for each in verdicts if each.ok is None), None):
            return dataclasses.replace(step, detail=random)
        ok = all(each.ok for each in verdicts)
        error = max(
            (e.relative_error for e in verdicts if e.relative_error is not None), default=None
        )
        if not ok and step.name in self.simulator.by_design:
            self._wanted = outputs
            why = self.simulator.by_design[step.name]
            return dataclasses.replace(step, relative_error=error, detail=why)
        detail = next((each.detail for each in verdicts if not each.ok), "")
        return dataclasses.replace(step, ok=ok, relative_error=error, detail=detail)

    def _withdraw_unsure_blame(self) -> None:
        """Blame a pass only if the results were right just before it, and never are again."""
        is_known = True
        for at, step in enumerate(self.passes):
            if step.ok is False and any(later.ok for later in self.passes[at:]):
                why = "its graph is only an intermediate form: a later pass restores the results"
                self.passes[at] = dataclasses.replace(step, ok=None, detail=why)
            elif step.ok is False and not is_known:
                why = "the results differ, but an earlier, unchecked pass may be the cause"
                self.passes[at] = dataclasses.replace(step, ok=None, detail=why)
            is_known = self.passes[at].ok is not None
        last = self.passes[-1] if self.passes else None
        if last is None or last.ok is None:
            self.built, self.doubt = None, last.detail if last else "its passes were not seen"


def _ops(program: ExportedProgram) -> set[str]:
    return {nodes.op_name(node.target) for node in program.graph.nodes if nodes.is_op(node)}


def _run_unrounded(
    _: Partition, built: ExportedProgram, inputs: list[Any], simulator: Simulator
) -> list[Any]:
    return outputs_of(built, inputs, simulator.call)


class MethodReplay:
    """Runs a lowered method in eager, with each delegate replaced by its graph after its passes.

    Each partition's passes are replayed once, on the first inputs that reach it. One that has a
    reference model is run in that instead.
    """

    def __init__(
        self, observation: Observation, recipe: Recipe, settings: Settings, method: str
    ) -> None:
        self._record, self._stages = observation.record, observation.stages
        self._recipe, self._tolerance = recipe, settings.tolerance
        self._program = observation.artefacts.delegated[method]
        self._partitions = [each for each in self._record.partitions if each.method == method]
        self._holders = {op_id: each for each in self._partitions for op_id in each.op_ids}
        self._replays: dict[str, _PartitionReplay] = {}
        self._models = observation.artefacts.reference_models
        # The graph, the inputs and the outputs of each reference model's latest call.
        self._modelled: dict[str, tuple[ExportedProgram, list[Any], list[Any]]] = {}
        self._rounded: set[str] = set()
        self._worker: Worker | None = None

    def close(self) -> None:
        """End the child process that ran any reference model."""
        if self._worker:
            self._worker.close()

    def _in_a_child(self, run: Callable[[list[Any]], list[Any]], inputs: list[Any]) -> list[Any]:
        """A reference model is native code, which may abort, print, or not heed Ctrl-C."""
        if not (self._worker and self._worker.alive):
            self._worker = Worker(_REFERENCE_MODEL_SECONDS)
        outputs: list[Any] = self._worker.call(run, inputs)
        return outputs

    @property
    def reference_model(self) -> str:
        """The name of the reference model that runs any of its partitions, or else nothing."""
        return next((self._models[p.id].name for p in self._partitions if p.id in self._models), "")

    @property
    def passes(self) -> tuple[ReplayedPass, ...]:
        """The result of each pass that has been replayed so far."""
        return tuple(step for each in self._replays.values() for step in each.passes)

    @property
    def doubt(self) -> str | None:
        """Why `outputs` does not reflect every delegate's final graph, or None if it does."""
        for partition in self._partitions:
            if partition.id in self._modelled or partition.id in self._rounded:
                continue
            if (replay := self._replays.get(partition.id)) is None:
                return f"{partition.id} is inside control flow, or its backend cannot be simulated"
            if replay.built is None:
                return f"in {partition.id}, {replay.doubt}"
        return None

    def outputs(self, inputs: list[Any], run_built: _RunBuilt = _run_unrounded) -> list[Any]:
        """The method's outputs for these flat inputs. `run_built` runs each delegate's graph."""

        def call(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if nodes.is_delegate(node):
                return self._delegate(args[0], list(cloned(args[1:])), run_built)
            function: Any = node.target
            return function(*args, **kwargs)

        return outputs_of(self._program, inputs, call)

    def blaming(self, failure: Failure) -> Failure | None:
        """The failure placed at the first pass or delegate that changes the results, if any."""
        for name, (graph, inputs, outputs) in self._modelled.items():
            judge = Judge(self._record, graph, inputs, self._tolerance)
            if not judge.agrees(outputs, outputs_of(graph, inputs)):
                model = self._models[name].name
                message = f"In {model}, {name} differs from its ops in eager. {failure.message}"
                return dataclasses.replace(
                    failure, step=model, partition=name, message=message, cause="wrong_delegate"
                )
        suspects = (r for name, r in self._replays.items() if failure.partition in (None, name))
        if (step := next(filter(None, (each.blamed for each in suspects)), None)) is None:
            return None
        lead = f"{step.name} changes the results of {step.partition}."
        return dataclasses.replace(
            failure,
            step=step.name,
            partition=step.partition,
            message=f"{lead} {failure.message}",
            cause="faulty_pass",
        )

    def _delegate(self, lowered: Any, inputs: list[Any], run_built: _RunBuilt) -> list[Any]:
        original = lowered.original_module
        ids = (i for node in original.graph.nodes if nodes.is_op(node) for i in marks.op_ids(node))
        partition = next(filter(None, map(self._holders.get, ids)), None)
        simulator = registry.for_backend_class(lowered.backend_id).simulator()
        if partition and (model := self._models.get(partition.id)):
            self._stages.begin("verify", f"running {partition.id} in {model.name}")
            outputs = self._in_a_child(model.run, inputs)
            self._modelled[partition.id] = original, inputs, outputs
            return list(cloned(outputs))
        if partition is None or simulator is None:
            return outputs_of(original, inputs)
        if simulator.after_passes is None:
            self._rounded.add(partition.id)
            return run_built(partition, original, inputs, simulator)
        if partition.id not in self._replays:
            self._stages.begin("verify", f"replaying the passes of {partition.id}")
            judge = Judge(self._record, original, inputs, self._tolerance)
            self._replays[partition.id] = _PartitionReplay(
                partition.id, simulator, lowered, inputs, self._recipe, judge
            )
        replay = self._replays[partition.id]
        if replay.built is None:
            return outputs_of(original, inputs)
        return run_built(partition, replay.built, inputs, simulator)


def can_replay(observation: Observation, method: str) -> bool:
    """Whether any of the method's partitions can be simulated."""
    artefacts = observation.artefacts

    def can_be_simulated(partition: Partition) -> bool:
        simulator = registry.for_backend_class(partition.backend_class).simulator()
        in_eager = simulator and (simulator.after_passes or partition.precision)
        return bool(in_eager) or partition.id in artefacts.reference_models

    own = (each for each in observation.record.partitions if each.method == method)
    return method in artefacts.delegated and any(map(can_be_simulated, own))
