"""A lowered method in eager, with each delegate as its backend's passes left it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from explorer.backends import registry
from explorer.fx import marks, nodes
from explorer.fx.interpreting import CallNode, outputs_of
from explorer.fx.programs import cloned
from explorer.pipeline.harness import Harness
from explorer.pipeline.replaying.partition import PartitionReplay
from explorer.record.experiments import ReplayedPass
from explorer.record.graph import Partition
from explorer.record.run import Failure

# Runs a partition's graph on its inputs, given the way to call each node.
RunBuilt = Callable[[Partition, ExportedProgram, list[Any], CallNode], list[Any]]


def exactly(_: Partition, built: ExportedProgram, inputs: list[Any], call: CallNode) -> list[Any]:
    return outputs_of(built, inputs, call)


class MethodReplay:
    """Each partition's passes are replayed once, on the first inputs that reach it."""

    def __init__(self, harness: Harness, method: str) -> None:
        self._harness, self._program = harness, harness.artefacts.delegated[method]
        self._partitions = [each for each in harness.record.partitions if each.method == method]
        self._holders = {op_id: each for each in self._partitions for op_id in each.op_ids}
        self._replays: dict[str, PartitionReplay] = {}

    @property
    def passes(self) -> tuple[ReplayedPass, ...]:
        return tuple(step for each in self._replays.values() for step in each.passes)

    @property
    def doubt(self) -> str | None:
        """Why the outputs do not show what every delegate's graph computes."""
        for partition in self._partitions:
            if (replay := self._replays.get(partition.id)) is None:
                return f"{partition.id} is inside control flow, or its backend cannot be simulated"
            if replay.built is None:
                return f"in {partition.id}, {replay.doubt}"
        return None

    def outputs(self, inputs: list[Any], run_built: RunBuilt = exactly) -> list[Any]:
        def call(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if nodes.is_delegate(node):
                return self._delegate(args[0], list(cloned(args[1:])), run_built)
            function: Any = node.target
            return function(*args, **kwargs)

        return outputs_of(self._program, inputs, call)

    def blaming(self, failure: Failure) -> Failure | None:
        """The failure in the first pass that changes the results, in its partition if known."""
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

    def _delegate(self, lowered: Any, inputs: list[Any], run_built: RunBuilt) -> list[Any]:
        original = lowered.original_module
        ids = (i for node in original.graph.nodes if nodes.is_op(node) for i in marks.op_ids(node))
        partition = next(filter(None, map(self._holders.get, ids)), None)
        simulator = registry.for_backend_class(lowered.backend_id).simulator()
        if partition is None or simulator is None:
            return outputs_of(original, inputs)
        if partition.id not in self._replays:
            self._harness.stages.begin("verify", f"replaying the passes of {partition.id}")
            self._replays[partition.id] = PartitionReplay(
                self._harness, partition.id, simulator, lowered, inputs
            )
        replay = self._replays[partition.id]
        if replay.built is None:
            return outputs_of(original, inputs)
        return run_built(partition, replay.built, inputs, simulator.call)


def can_replay(harness: Harness, method: str) -> bool:
    classes = {each.backend_class for each in harness.record.partitions if each.method == method}
    is_known = method in harness.artefacts.delegated
    return is_known and any(registry.for_backend_class(name).simulator() for name in classes)
