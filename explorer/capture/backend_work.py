"""Records one backend's `preprocess`, partition by partition.

Where the driver allows, a partition's result comes from an earlier lowering or from a fork.
"""

import functools
import math
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from explorer.capture import callers, pass_hooks, targets
from explorer.capture.adapter import Adapter, Preprocessing
from explorer.capture.graph_diff import GraphTracker
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.capture.observation import Observation, WeightOrigin
from explorer.capture.partition_reuse import EarlierPartitions, Preprocessed, Signature
from explorer.capture.stages import no_progress
from explorer.fx import marks, nodes, quantized
from explorer.fx.programs import stored_tensors
from explorer.util.work_ahead import WorkAhead

# Upstream gives each partition that shares a constant its own copy, under this suffix.
_COPY_SUFFIX = re.compile(r"(_copy_\d+)+$")
# A backend stores a weight from a function that has the weight's node in one of these variables,
# or from a helper of that function. The backend lists that function in its `hook_targets`.
_WEIGHT_VARIABLES = ("tensor", "node")
_FRAMES_TO_WEIGHT = 4
# Forking takes about as long as this many nodes do, so the best count of cores is a square root.
_NODES_A_FORK = 25


class BackendWork:
    """Follows one backend from partition to partition, and notes which weights it stores."""

    def __init__(self, observation: Observation, backend_class: Any) -> None:
        self._observation = observation
        self._work = Preprocessing(observation, backend_class, self._begin)
        self._holder = observation.record.partitions_by_op()
        self._numbers: dict[str, int] = {}
        self._weight_names: dict[str, str] = {}
        self._origins: dict[str, WeightOrigin] = {}
        self._stored: list[tuple[str, str, tuple[int, ...]]] = []
        self._can_be_replayed, self._hooks = False, Hooks()
        self._earlier: EarlierPartitions | None = None
        self._signatures: dict[str, Signature] = {}
        # The program and the compile specs of each partition that a fork could still be given.
        self._waiting: dict[str, tuple[Any, Any]] = {}
        self._ahead: WorkAhead[Preprocessed] | None = None

    def install(self, hooks: Hooks, adapter: Adapter) -> None:
        backend_class = self._work.backend_class
        self._can_be_replayed, self._hooks = adapter.reuses_partitions, hooks
        self._earlier = self._observation.driver.partitions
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
        for method, own in programs.items():
            for program, its_specs in zip(own, specs[method], strict=False):
                if (partition := self._followed(program)) and self._can_be_replayed:
                    self._plan(partition, program, its_specs)
        outer = stages.position
        result = call()
        stages.position = outer
        return result

    def _plan(self, partition: str, program: Any, specs: Any) -> None:
        """Put a partition among those that a fork may take, unless an earlier one will serve."""
        if self._earlier:
            settings = repr((self._work.backend_class, specs, self._work.record.passes_to_skip))
            self._signatures[partition] = Signature.of(program, settings)
            if self._earlier.has(self._signatures[partition]):
                return
        self._waiting[partition] = program, specs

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
        if not self._can_be_replayed or tracker is None:
            return call()
        partition, signature = work.partition, self._signatures.get(work.partition)
        self._waiting.pop(partition, None)
        if self._earlier and signature and (done := self._earlier.reused(signature, partition)):
            record.reused_partitions += (partition,)
            return self._replayed(done, tracker)
        if done := self._ahead.take(partition) if self._ahead else None:
            result = self._replayed(done, tracker)
        else:
            result, done = self._recorded(call, tracker)
            # Only now, so that the forks share what the first partition imported and set up.
            self._start_forks(call.function)
        if self._earlier and signature and done:
            self._earlier.keep(signature, done)
        return result

    def _recorded(
        self, preprocess: Callable[[], Any], tracker: GraphTracker
    ) -> tuple[Any, Preprocessed | None]:
        """Preprocess the present partition. Returns the result, and what would replay it."""
        work, record = self._work, self._observation.record
        lists: Any = (work.sheets, work.conversions, work.nodes, self._stored)
        lengths, gaps, work.reserialise = list(map(len, lists)), len(record.gaps), None
        result = preprocess()
        if not work.reserialise or len(record.gaps) > gaps:
            return result, None
        added: Any = (tuple(each[start:]) for each, start in zip(lists, lengths, strict=True))
        runs = tracker.history().passes
        about = {run.definition: record.pass_info[run.definition] for run in runs if run.definition}
        return result, Preprocessed(result, work.reserialise, runs, about, *added)

    def _replayed(self, done: Preprocessed, tracker: GraphTracker) -> Any:
        """Record what was made of the partition elsewhere, and return that."""
        work = self._work
        tracker.take(done.passes)
        work.record.pass_info |= done.pass_info
        work.sheets += done.sheets
        work.conversions += done.conversions
        work.nodes += done.nodes
        for weight in done.weights:
            self._note_weight(*weight)
        return done.result

    def _start_forks(self, preprocess: Callable[..., Any]) -> None:
        """Set the other cores to work on the waiting partitions, once, if those are enough."""
        waiting, self._waiting = self._waiting, {}
        size = sum(len(program.graph.nodes) for program, _ in waiting.values())
        cores = min(self._observation.driver.cores, len(waiting), math.isqrt(size // _NODES_A_FORK))
        if cores > 1:
            ahead = WorkAhead(
                list(waiting), lambda each: self._in_a_fork(preprocess, *waiting[each]), cores - 1
            )
            self._ahead = self._hooks.enter_context(ahead)

    def _in_a_fork(
        self, preprocess: Callable[..., Any], program: Any, specs: Any
    ) -> Preprocessed | None:
        """Preprocess a partition. One that logs or adds a guard is left, as that would be lost."""
        stages = self._observation.stages
        stages.progress = no_progress
        # OpenMP's threads are not in a fork, which would wait for them.
        torch.set_num_threads(1)
        self._begin(program)
        tracker = self._observation.passes.tracker_of(program.graph_module)
        assert tracker is not None
        known = functools.partial(_known_of_sizes, _shape_envs(program))
        before = stages.logged_count, known()
        _, done = self._recorded(functools.partial(preprocess, program, specs), tracker)
        return done if (stages.logged_count, known()) == before else None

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


def _shape_envs(program: Any) -> list[Any]:
    values = nodes.tensors([node.meta.get("val") for node in program.graph.nodes])
    modes = filter(None, {getattr(each, "fake_mode", None) for each in values})
    return [mode.shape_env for mode in modes if mode.shape_env]


def _known_of_sizes(shape_envs: list[Any]) -> list[tuple[int, ...]]:
    """How much is known of the symbolic sizes, which the rest of the program shares."""
    return [
        (len(e.guards), len(e.replacements), e.num_deferred_runtime_asserts) for e in shape_envs
    ]
