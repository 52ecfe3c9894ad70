"""One `to_backend` call: a partitioner's tags, then each backend's turn at its partitions.

Watches `Partitioner.__call__`, `backend_api.lower_all_submodules_to_backend`, the backend's
`preprocess_multimethod` and `preprocess`, and `NamedDataStore.add_named_data`.
"""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend import backend_api
from executorch.exir.backend.backend_details import BackendDetails

from explorer.capture import edge, marks, nodes, tagging
from explorer.capture.adapter import Adapter, Adapters, Preprocessing
from explorer.capture.hooks import Hooks, Stop, observing
from explorer.capture.lowering import Lowering
from explorer.capture.refusals import Listener
from explorer.record import units
from explorer.record.graph import Refusal

_Original = Callable[..., Any]
# Upstream gives each partition that shares a constant its own copy, under this suffix.
_COPY_SUFFIX = re.compile(r"(_copy_\d+)+$")


def listen(lowering: Lowering, adapters: Adapters, partitioner: Any, turn: int) -> Listener:
    """A listener, named so that two partitioners of one kind in a list can be told apart."""
    adapter, names, record = (
        adapters.for_partitioner(partitioner),
        lowering.partitioner_names,
        lowering.record,
    )
    if adapter.name not in record.backends:
        record.backends += (adapter.name,)
    repeated = any(name == adapter.name for at, name in names.items() if at < turn)
    names.setdefault(turn, adapter.name)
    return adapter.listener(
        record, f"{adapter.name}#{turn + 1}" if repeated else adapter.name, partitioner
    )


@contextlib.contextmanager
def watched(lowering: Lowering, adapters: Adapters, chosen: dict[str, Any]) -> Iterator[None]:
    record, turn = lowering.record, len(lowering.rounds)
    lowering.rounds.append(chosen)
    waiting = list(chosen)

    def partition(original: _Original, partitioner: Any, program: Any) -> Any:
        if not waiting or chosen[waiting[0]] is not partitioner:
            return original(partitioner, program)
        method = waiting.pop(0)
        listener = listen(lowering, adapters, partitioner, turn)
        listener.retagging = lowering.retagging
        with Hooks(record, "tag") as hooks, lowering.passes.paused():
            listener.install(hooks)
            result = original(partitioner, program)
            with observing(record, "tag", "The tagging"):
                tagging.record_tags(
                    record, method, result, listener, lambda c: adapters.for_backend_class(c).name
                )
        if not waiting:
            _close_tagging(lowering)
        return result

    def lower(original: _Original, backend_id: str, *args: Any, **kwargs: Any) -> Any:
        classes = {each.__name__: each for each in BackendDetails.__subclasses__()}
        lowering.begin("preprocess", f"{backend_id}.preprocess")
        with Hooks(record, "preprocess") as hooks:
            if backend_id in classes:
                work = Preprocessing(lowering, classes[backend_id], [])
                _watch_preprocess(hooks, work, adapters.for_backend_class(backend_id))
            return original(backend_id, *args, **kwargs)

    with Hooks(record, "tag") as hooks, lowering.clock.running("tag"):
        lowering.begin("tag", " and ".join({type(p).__name__: 0 for p in chosen.values()}))
        for kind in {type(partitioner) for partitioner in chosen.values()}:
            hooks.wrap(kind, "__call__", partition)
        hooks.wrap(backend_api, "lower_all_submodules_to_backend", lower)
        try:
            yield
        except Stop:
            if record.stage("preprocess").status == "running":
                _close_preprocess(lowering)
            raise
        _close_preprocess(lowering)
        lowering.step = "the check of the lowered graph"


def close_without_partitioner(lowering: Lowering) -> None:
    """Explain the methods that no partitioner saw."""
    record = lowering.record
    seen = {method for chosen in lowering.rounds for method in chosen}
    explained = {refusal.op_id for refusal in record.refusals}
    record.refusals += tuple(
        Refusal(op.id, "portable", "derived", "option", detail="no partitioner was given")
        for op in record.ops
        if op.method not in seen and op.id not in explained
    )
    for stage in ("tag", "preprocess", "codegen"):
        if not seen and not record.stage(stage).reached:
            lowering.end(stage, "no partitioner: every op runs on portable kernels", "skipped")


def _close_tagging(lowering: Lowering) -> None:
    record = lowering.record
    taken = sum(len(partition.op_ids) for partition in record.partitions)
    share = f"{taken:,} of {units.count(len(record.ops), 'op')}"
    lowering.end("tag", f"{share} delegated, in {units.count(len(record.partitions), 'partition')}")
    if lowering.in_last_round:
        lowering.stop_unless_wanted("preprocess")
    lowering.clock.switch("preprocess")
    lowering.begin("preprocess", "cutting the graph into partitions")


def _close_preprocess(lowering: Lowering) -> None:
    record = lowering.record
    lowering.passes.flush()
    runs = [
        run for h in record.histories if h.partition for run in h.passes if run.status != "between"
    ]
    if record.partitions:
        partitions = units.count(len(record.partitions), "partition")
        lowering.end("preprocess", f"{units.count(len(runs), 'pass run')} on {partitions}")
    else:
        lowering.end("preprocess", "nothing was delegated", "skipped")
    if not record.codegen and not record.stage("codegen").reached:
        lowering.end("codegen", "only AOTI backends generate code", "skipped")


def _watch_preprocess(hooks: Hooks, work: Preprocessing, adapter: Adapter) -> None:
    lowering, record = work.lowering, work.lowering.record
    owner = {op_id: partition for partition in record.partitions for op_id in partition.op_ids}
    partition_of: dict[int, str] = {}
    weight_names: dict[str, str] = {}

    def all_methods(original: _Original, cls: Any, programs: Any, *args: Any, **kwargs: Any) -> Any:
        for program in (program for each in programs.values() for program in each):
            calls = (node for _, node in nodes.walk(program.graph_module) if nodes.is_op(node))
            ids = (op_id for node in calls for op_id in marks.op_ids(node))
            if partition := next((owner[op_id] for op_id in ids if op_id in owner), None):
                partition_of[id(program)] = partition.id
                work.partitions.append(partition.id)
                weight_names.update((n.name, name) for n, (name, _) in edge.stored_tensors(program))
                lowering.passes.follow(
                    "preprocess", partition.method, partition.id, program.graph_module
                )
        result = original(cls, programs, *args, **kwargs)
        lowering.partition = None
        return result

    def one(original: _Original, *args: Any, **kwargs: Any) -> Any:
        if partition := next((partition_of[id(a)] for a in args if id(a) in partition_of), None):
            work.partition = lowering.partition = partition
            at = f"{work.partitions.index(partition) + 1} of {len(work.partitions)}"
            lowering.progress(record, f"partition {at}")
        return original(*args, **kwargs)

    def store(original: _Original, owner: Any, key: str, *args: Any, **kwargs: Any) -> Any:
        if node := marks.node_in_hand(marks.callers(6), ("tensor", "node")):
            name = _COPY_SUFFIX.sub("", weight_names.get(node.name, node.name))
            first_name, known = lowering.weight_origins.get(key, (name, ()))
            served = marks.unique((*known, *marks.served_op_ids(node)))
            lowering.weight_origins[key] = (first_name, served)
        return original(owner, key, *args, **kwargs)

    hooks.wrap(work.backend_class, "preprocess_multimethod", all_methods)
    hooks.wrap(NamedDataStore, "add_named_data", store)
    lowering.passes.watch_functions(hooks, sys.modules[work.backend_class.__module__])
    adapter.watch_preprocess(hooks, work)
    hooks.wrap(adapter.preprocess_owner(work.backend_class), "preprocess", one)
