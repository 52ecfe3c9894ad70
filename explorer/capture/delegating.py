"""Records one `to_backend` call: the partitioner's tags, then each backend's `preprocess`.

It assumes that partitioners are called in the order of their methods.
"""

import contextlib
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from executorch.exir.backend.canonical_partitioners.all_node_partitioner import AllNodePartitioner

from explorer.capture import callers, pass_hooks, tagging, targets
from explorer.capture.adapter import Adapter, Adapters, Preprocessing, backend_class_named
from explorer.capture.graph_diff import GraphTracker
from explorer.capture.hooks import Hooks, UpstreamCall, observing
from explorer.capture.observation import Observation, Stop, WeightOrigin
from explorer.capture.partition_reuse import EarlierPartitions, Preprocessed, Signature
from explorer.capture.refusals import Listener
from explorer.fx import marks, nodes, quantized
from explorer.fx.programs import stored_tensors
from explorer.record.graph import Refusal
from explorer.record.run import Record
from explorer.util import units

# Upstream gives each partition that shares a constant its own copy, under this suffix.
_COPY_SUFFIX = re.compile(r"(_copy_\d+)+$")
# A backend stores a weight from a function that has the weight's node in one of these variables,
# or from a helper of that function. The backend lists that function in its `hook_targets`.
_WEIGHT_VARIABLES = ("tensor", "node")
_FRAMES_TO_WEIGHT = 4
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
            _BackendWork(observation, backend_class).install(hooks, adapter)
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


class _BackendWork:
    """Follows one backend from partition to partition, and notes which weights it stores."""

    def __init__(self, observation: Observation, backend_class: Any) -> None:
        self._observation = observation
        self._work = Preprocessing(observation, backend_class, self._begin)
        self._holder = observation.record.partitions_by_op()
        self._numbers: dict[str, int] = {}
        self._weight_names: dict[str, str] = {}
        self._origins: dict[str, WeightOrigin] = {}
        self._stored: list[tuple[str, str, tuple[int, ...]]] = []
        self._earlier: EarlierPartitions | None = None

    def install(self, hooks: Hooks, adapter: Adapter) -> None:
        backend_class = self._work.backend_class
        self._earlier = self._observation.driver.partitions if adapter.reuses_partitions else None
        hooks.callback(self._keep_origins)
        hooks.callback(self._work.close)
        hooks.wrap(targets.PREPROCESS_ALL, self._all_partitions, on=backend_class)
        hooks.wrap(targets.ADD_NAMED_DATA, self._store)
        for target in adapter.hook_targets:
            if target.locals:
                hooks.check(target, f"What {target.name} works on")
        record_pass = self._observation.passes.run
        pass_hooks.catch_functions(hooks, sys.modules[backend_class.__module__], record_pass)
        adapter.catch_passes(hooks, backend_class, record_pass)
        adapter.watch_preprocess(hooks, self._work)
        # Last, so that the backend's own hooks already know the partition.
        # CUDA's `preprocess_multimethod` goes straight to its base class's `preprocess`.
        for owner in backend_class.__mro__:
            if "preprocess" in vars(owner) and owner is not targets.PREPROCESS.owner():
                hooks.wrap(targets.PREPROCESS, self._one_partition, on=owner)

    def _keep_origins(self) -> None:
        known = self._observation.artefacts.weight_origins
        self._observation.keep(weight_origins={**known, **self._origins})

    def _all_partitions(self, call: UpstreamCall, programs: Any, specs: Any) -> Any:
        stages = self._observation.stages
        for program in (program for each in programs.values() for program in each):
            self._followed(program)
        outer = stages.position
        result = call()
        stages.position = outer
        return result

    def _followed(self, program: Any) -> str | None:
        """The id of the partition that this program holds. Starts recording its passes."""
        calls = (node for _, node in nodes.walk(program.graph_module) if nodes.is_op(node))
        ids = (op_id for node in calls for op_id in marks.op_ids(node))
        partition = next((self._holder[op_id] for op_id in ids if op_id in self._holder), None)
        if partition and partition.id not in self._numbers:
            self._work.partitions.append(partition.id)
            self._numbers[partition.id] = len(self._work.partitions)
            for node, (name, _) in stored_tensors(program):
                self._weight_names[node.name] = name
            self._observation.passes.follow(
                "preprocess", partition.method, partition.id, program.graph_module
            )
        return partition.id if partition else None

    def _one_partition(self, call: UpstreamCall, program: Any) -> Any:
        self._begin(program)
        work, record = self._work, self._observation.record
        tracker = self._observation.passes.tracker_of(program.graph_module)
        if self._earlier is None or tracker is None:
            return call()
        settings = repr((work.backend_class, call.args[1:], call.kwargs, record.passes_to_skip))
        signature = Signature.of(program, settings)
        if done := self._earlier.find(signature):
            self._earlier.keep(done)
            return self._reused(done.renumbered(signature, work.partition), tracker)
        lists: Any = (work.sheets, work.conversions, work.nodes, self._stored)
        lengths, gaps, work.reserialise = list(map(len, lists)), len(record.gaps), None
        result = call()
        if work.reserialise and len(record.gaps) == gaps:
            added: Any = (tuple(each[start:]) for each, start in zip(lists, lengths, strict=True))
            runs = tracker.history().passes
            self._earlier.keep(Preprocessed(signature, result, work.reserialise, runs, *added))
            self._earlier.pass_info |= record.pass_info
        return result

    def _reused(self, done: Preprocessed, tracker: GraphTracker) -> Any:
        """Record what an earlier lowering made of the partition, and return that."""
        work, record = self._work, self._observation.record
        assert self._earlier is not None
        tracker.take(done.passes)
        for name in filter(None, (run.definition for run in done.passes)):
            record.pass_info[name] = self._earlier.pass_info[name]
        work.sheets += done.sheets
        work.conversions += done.conversions
        work.nodes += done.nodes
        for weight in done.weights:
            self._note_weight(*weight)
        record.reused_partitions += (work.partition,)
        return done.result

    def _begin(self, program: Any) -> None:
        work, stages = self._work, self._observation.stages
        if partition := self._followed(program):
            work.partition = partition
            stages.move_to("preprocess", f"{work.backend_class.__name__}.preprocess", partition)
            number, total = self._numbers[partition], len(self._numbers)
            stages.progress(work.record, f"partition {number} of {total}")

    def _store(self, call: UpstreamCall, key: str) -> Any:
        frames = callers.upstream_frames(_FRAMES_TO_WEIGHT)
        node = callers.local_node(frames, _WEIGHT_VARIABLES)
        # A loop over a graph leaves its variable on the output, which is no weight.
        if node and node.op != "output":
            stored = node.all_input_nodes[0] if quantized.role(node) == "dequantize" else node
            name = _COPY_SUFFIX.sub("", self._weight_names.get(stored.name, stored.name))
            self._note_weight(key, name, marks.served_op_ids(node))
        return call()

    def _note_weight(self, key: str, name: str, op_ids: tuple[int, ...]) -> None:
        self._stored.append((key, name, op_ids))
        earlier = self._observation.artefacts.weight_origins.get(key, (name, ()))
        first_name, known = self._origins.get(key, earlier)
        self._origins[key] = (first_name, marks.unique((*known, *op_ids)))
