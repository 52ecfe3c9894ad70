"""Records one `to_backend` call: the partitioner's tags, then each backend's `preprocess`.

It assumes that partitioners are called in the order of their methods.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from executorch.exir.backend.canonical_partitioners.all_node_partitioner import AllNodePartitioner

from explorer.capture import tagging, targets
from explorer.capture.adapter import Adapters, backend_class_named
from explorer.capture.backend_work import BackendWork
from explorer.capture.hooks import Hooks, UpstreamCall, observing
from explorer.capture.observation import Observation, Stop
from explorer.capture.refusals import Listener
from explorer.record.graph import Refusal
from explorer.record.run import Record
from explorer.util import units

_NO_CODE = "no backend of this run generated code"


def listener_for(
    record: Record, adapters: Adapters, partitioner: Any, earlier: Iterable[Any], turn: int
) -> Listener:
    """A partitioner's listener. Its name is numbered if an `earlier` one has the same backend."""
    adapter = adapters.for_partitioner(partitioner)
    adapter.add_to(record)
    repeated = any(adapters.for_partitioner(each).name == adapter.name for each in earlier)
    name = f"{adapter.name}#{turn + 1}" if repeated else adapter.name
    return adapter.listener(record, name, partitioner)


@contextlib.contextmanager
def round_observed(
    observation: Observation, adapters: Adapters, chosen: Mapping[str, Any]
) -> Iterator[None]:
    """Record the `to_backend` call in the block. `chosen` has each method's partitioner."""
    record, stages, rounds = observation.record, observation.stages, observation.artefacts.rounds
    observation.keep(rounds=(*rounds, chosen))
    earlier = [partitioner for each in rounds for partitioner in each.values()]
    waiting, earlier_partitions, cuts = list(chosen), len(record.partitions), itertools.count(1)

    def partition(call: UpstreamCall, program: Any) -> Any:
        if not waiting or chosen[waiting[0]] is not call.receiver:
            return call()
        method = waiting.pop(0)
        listener = listener_for(record, adapters, call.receiver, earlier, len(rounds))
        with Hooks(record, "tag") as hooks, observation.passes.paused():
            listener.install(hooks)
            result = call()
            with observing(record, "tag", "The tagging"):
                tagging.record_tags(record, method, result, listener, adapters)
        if not waiting:
            _close_tagging(observation)
        return result

    def cut(call: UpstreamCall) -> Any:
        # With several methods, the first is cut before the last is tagged.
        number, total = next(cuts), len(record.partitions) - earlier_partitions
        stages.progress(record, f"cutting out partition {number} of {max(number, total)}")
        return call()

    def lower(call: UpstreamCall, backend_id: str, *_: Any) -> Any:
        with _backend_observed(observation, adapters, backend_id):
            return call()

    kinds = dict.fromkeys(map(type, chosen.values()))
    with Hooks(record, "tag") as hooks, stages.clock.running("tag"):
        stages.begin("tag", " and ".join(kind.__name__ for kind in kinds))
        for kind in kinds:
            hooks.wrap(targets.PARTITION, partition, on=kind)
        hooks.wrap(targets.CUT_PARTITION, cut)
        hooks.wrap(targets.LOWER_PARTITIONS, lower)
        hooks.wrap(targets.DELEGATE_WHOLE, lower)
        try:
            yield
        except Stop:
            if record.stage("preprocess").status == "running":
                _close_preprocess(observation)
            raise
        _close_preprocess(observation)
        # Upstream's last step is to check that every op that was kept whole was delegated.
        stages.move_to("tag", "the check of the lowered graph")


@contextlib.contextmanager
def whole_observed(
    observation: Observation,
    adapters: Adapters,
    method: str,
    program: Any,
    backend_id: str,
    specs: Any,
) -> Iterator[None]:
    """Record the `to_backend` call in the block, which gives a backend a whole program."""
    record, stages = observation.record, observation.stages
    everything = AllNodePartitioner(backend_id, specs)
    observation.keep(rounds=(*observation.artefacts.rounds, {method: everything}))
    backend = adapters.for_backend_class(backend_id)
    backend.add_to(record)
    with stages.clock.running("tag"):
        with observing(record, "tag", "The tagging"):
            from executorch.exir.program._fake_program import get_fake_program

            tagged = everything(get_fake_program(program))
            listener = Listener(record, backend.name, everything)
            tagging.record_tags(record, method, tagged, listener, adapters)
        _close_tagging(observation)
        with _backend_observed(observation, adapters, backend_id):
            yield
        _close_preprocess(observation)


@contextlib.contextmanager
def _backend_observed(
    observation: Observation, adapters: Adapters, backend_id: str
) -> Iterator[None]:
    observation.stages.begin("preprocess", f"{backend_id}.preprocess")
    with Hooks(observation.record, "preprocess") as hooks:
        if backend_class := backend_class_named(backend_id):
            adapter = adapters.for_backend_class(backend_id)
            BackendWork(observation, backend_class).install(hooks, adapter)
        yield


def close_without_partitioner(observation: Observation) -> None:
    """Give the reason for the ops of methods that had no partitioner, and skip unused stages."""
    record = observation.record
    seen = {method for chosen in observation.artefacts.rounds for method in chosen}
    explained = {refusal.op_id for refusal in record.refusals}
    explained.update(op_id for partition in record.partitions for op_id in partition.op_ids)
    record.refusals += tuple(
        Refusal(op.id, "portable", "derived", "option", detail="no partitioner was given")
        for op in record.ops
        if op.method not in seen and op.id not in explained
    )
    detail = "no partitioner: every op runs on ExecuTorch's own kernels"
    if record.partitions:
        detail = "no partitioner: its delegates were lowered before the export"
    for stage in ("tag", "preprocess", "codegen"):
        if not seen and not record.stage(stage).reached:
            observation.stages.end(stage, detail, "skipped")


def _close_tagging(observation: Observation) -> None:
    record, stages = observation.record, observation.stages
    own = {op.id for op in record.ops if not op.converts}
    taken = sum(len(own.intersection(partition.op_ids)) for partition in record.partitions)
    share = f"{taken:,} of {units.count(len(own), 'op')}"
    stages.end("tag", f"{share} delegated, in {units.count(len(record.partitions), 'partition')}")
    observation.driver.tagged(observation)
    stages.clock.switch("preprocess")
    stages.begin("preprocess", "cutting the graph into partitions")


def _close_preprocess(observation: Observation) -> None:
    record, stages = observation.record, observation.stages
    observation.passes.flush()
    histories = (history for history in record.histories if history.partition)
    runs = sum(
        run.status not in ("between", "skipped") for history in histories for run in history.passes
    )
    if record.partitions:
        partitions = units.count(len(record.partitions), "partition")
        reused = len(record.reused_partitions)
        remark = f", {reused:,} of them reused from the last run" if reused else ""
        stages.end("preprocess", f"{units.count(runs, 'pass run')} on {partitions}{remark}")
    else:
        stages.end("preprocess", "nothing was delegated", "skipped")
    if record.listings and not record.codegen:
        stages.end("codegen", _compiled(record))
    elif not record.codegen and not record.stage("codegen").reached:
        stages.end("codegen", _NO_CODE, "skipped")


def _compiled(record: Record) -> str:
    calls = Counter(each.language for each in record.listings for e in each.lines if e.is_op)
    detail = units.listing([units.count(count, f"{name} op") for name, count in calls.items()])
    if cycles := sum(each.cycles for each in record.estimates):
        return f"{detail}; an estimated {units.count(cycles, 'cycle')}"
    return detail
