"""The way from ATen programs to the edge graph: what was kept whole, and the edge passes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from explorer.capture import delegating, edge, targets
from explorer.capture.adapter import Adapters
from explorer.capture.hooks import Hooks, UpstreamCall, observing
from explorer.capture.keeping import KeepRecorder
from explorer.capture.observation import Edge, Observation
from explorer.fx.programs import all_detached
from explorer.util import units


def watch_requests(
    hooks: Hooks, observation: Observation, adapters: Adapters, arguments: Mapping[str, Any]
) -> None:
    """Note which ops the partitioners and the config among an entry point's `arguments` keep."""
    record = observation.record
    given = arguments.get("partitioner") or []
    lists: Sequence[Sequence[Any]] = list(given.values()) if isinstance(given, dict) else [given]
    keeping = KeepRecorder(record, getattr(arguments.get("compile_config"), "preserve_ops", []))

    def decompose(call: UpstreamCall) -> Any:
        watched: set[int] = set()
        with Hooks(record, "decompose") as inner:
            for partitioners in lists:
                for turn, each in enumerate(partitioners):
                    if id(each) not in watched:
                        watched.add(id(each))
                        earlier = partitioners[:turn]
                        listener = delegating.listener_for(record, adapters, each, earlier, turn)
                        keeping.watch(inner, listener, turn)
            manager = call()
        observation.keep(requests=tuple(keeping.requests))
        keeping.record_answers()
        return manager

    keeping.record_answers()
    if any(lists):
        hooks.wrap(targets.DECOMPOSE_FOR_PARTITIONERS, decompose)


def close(
    observation: Observation, given: Edge, adapters: Adapters, *, about_to_change: bool = False
) -> None:
    """Number these edge programs' ops and end `decompose`, unless an earlier call already has.

    `about_to_change` says that upstream's next step edits the graph in place.
    """
    record = observation.record
    if observation.artefacts.edge:
        edge.mark_copies(record, given.programs)
        return
    observation.passes.flush()
    with observing(record, "decompose", "The edge graph"):
        edge.record_ops(record, given.programs, adapters)
    kept = all_detached(given.programs, graph=about_to_change)
    observation.keep(edge=dataclasses.replace(given, programs=kept))
    calls, ops = units.count(len(record.aten), "ATen call"), units.count(len(record.ops), "op")
    observation.stages.end("decompose", f"{calls} became {ops}")
