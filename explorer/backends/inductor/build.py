"""Records each partition's way through `AotiBackend.preprocess`, for any subclass.

A watched script is only observed. The explorer's own lowering stops before Inductor or before the
C++ build if it was asked to, or if this machine lacks the device or a compiler.

Inductor keeps no graph cache in AOT mode, so all of these hooks run even when the C++ build is
cached.
"""

import contextlib
import dataclasses
from collections import defaultdict
from typing import Any, Protocol

from explorer.backends.inductor import kernels, targets
from explorer.capture import file_parts
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hook, Hooks, UpstreamCall, observing
from explorer.capture.observation import Observation, Stop, WeightOrigin
from explorer.capture.pass_hooks import OnPass, PassCall
from explorer.capture.stages import Clock
from explorer.capture.targets import PREPROCESS_ALL
from explorer.record.codegen import Blob, Codegen, Step
from explorer.record.graph import Partition
from explorer.record.run import Failure, Record
from explorer.util import units

_TIMED = {
    targets.REPLACE_VIEWS: "view-copy replacement",
    targets.DECOMPOSE: "decomposition table",
    targets.PRE_GRAD_PASSES: "Inductor's graph passes",
    targets.JOINT_PASSES: "Inductor's graph passes",
    targets.POST_GRAD_PASSES: "Inductor's graph passes",
    targets.LOWER_TO_IR: "lowering to Inductor's IR",
    targets.SCHEDULE: "scheduling and fusion",
}
_TIMED_ON_BACKEND = {
    targets.MOVE_TO_DEVICE: "move to device",
    targets.WRITE_WEIGHTS: "writing the weights",
    targets.SIGN: "signing",
    targets.READ_WEIGHTS: "reading the weights",
}
_LONGEST_OPTION = 300


class Toolchain(Protocol):
    """What a build asks of its backend. `InductorBackend` provides it."""

    def missing_device(self) -> str | None:
        """Why a program cannot be moved to the device; None if it can."""

    def missing_compiler(self) -> str | None:
        """Why code cannot be generated; None if it can."""

    def previewed_device(self) -> str | None:
        """The device that a stand-in has replaced, if one has."""

    def catch_passes(self, hooks: Hooks, backend_class: Any, on_pass: OnPass) -> None:
        """Hand the backend's custom passes to `on_pass`."""


class _PartitionDone(Stop):
    """Ends one partition's build at the last stage that was asked for."""


def install(hooks: Hooks, work: Preprocessing, toolchain: Toolchain) -> None:
    """Hook the backend's `preprocess`, to record each build and to stop it where it is to end."""
    last_stage = work.observation.driver.last_stage(work.observation)
    results: dict[str, Any] = {}

    def one_partition(call: UpstreamCall) -> Any:
        if last_stage is not None and (reason := toolchain.missing_device()):
            _stop_without_device(work, reason)
        results[work.partition] = result = _BuildRecorder(work, toolchain, last_stage).run(call)
        _close_codegen(work)
        return result

    def list_blobs() -> None:
        with observing(work.record, "codegen", "The list of blobs"):
            for partition, result in results.items():
                record_blobs(work.observation, partition, result)

    def all_partitions(call: UpstreamCall, programs: Any, specs: Any) -> Any:
        if last_stage not in ("preprocess", "codegen"):
            return call()
        # With no build there is no result to hand back, so each partition is stopped on its own.
        for method, each in programs.items():
            for program, spec in zip(each, specs[method], strict=True):
                with contextlib.suppress(_PartitionDone):
                    call(edge_programs={method: [program]}, compile_specs={method: [spec]})
        _close_codegen(work)
        raise Stop

    hooks.callback(list_blobs)
    hooks.wrap(targets.PREPROCESS, one_partition)
    hooks.wrap(PREPROCESS_ALL, all_partitions, on=work.backend_class)


def _stop_without_device(work: Preprocessing, reason: str) -> None:
    """End the lowering where the program would be moved to a device that is not there."""
    stages, backend_class = work.observation.stages, work.backend_class
    device, fallbacks = backend_class.get_device_name(), _supported_fallbacks(backend_class)
    work.record.codegen += tuple(
        Codegen(partition.id, device, fallbacks)
        for partition in work.record.partitions
        if partition.backend_class == backend_class.__name__
    )
    why = "the backend starts by moving the program to a device that this machine lacks"
    stages.end("preprocess", why, "unavailable")
    stages.end("codegen", reason, "unavailable")
    raise Stop


def _close_codegen(work: Preprocessing) -> None:
    record = work.record
    if record.stage("codegen").status != "running":
        return
    launched = [kernel for codegen in record.codegen for kernel in codegen.kernels]
    generated = sum(kernel.kind == "generated" for kernel in launched)
    detail = f"{generated:,} generated and {len(launched) - generated:,} fallback launches"
    if device := next((each.preview for each in record.codegen if each.preview), None):
        detail += f"; preview for an {device}: not compiled, not autotuned"
    elif not all(codegen.built for codegen in record.codegen):
        detail += "; not built"
    work.observation.stages.end("codegen", detail)


def _supported_fallbacks(backend_class: Any) -> tuple[str, ...]:
    return tuple(sorted(backend_class.get_supported_fallback_kernels()))


class _BuildRecorder:
    """Keeps one partition's `Codegen` in the record up to date as its build goes on.

    `last_stage` is where the lowering is to end; None for a watched script, which is never stopped.
    """

    def __init__(self, work: Preprocessing, toolchain: Toolchain, last_stage: str | None) -> None:
        self._toolchain, preview = toolchain, toolchain.previewed_device()
        self._observation, self._record = work.observation, work.record
        self._backend, self._last_stage = work.backend_class, last_stage
        self._seconds: dict[str, float] = defaultdict(float)
        self._clock = Clock(self._charge)
        self._kernels = kernels.KernelRecorder(self._record, work.partition)
        self._codegen = Codegen(work.partition, self._backend.get_device_name(), preview=preview)

    def run(self, preprocess: UpstreamCall) -> Any:
        self._update(supported_fallbacks=_supported_fallbacks(self._backend))
        with Hooks(self._record, "codegen") as hooks:
            hooks.callback(self._update)
            for target, step in _TIMED.items():
                hooks.wrap(target, self._timed(step))
            for target, step in _TIMED_ON_BACKEND.items():
                hooks.wrap(target, self._timed(step), on=self._backend)
            self._toolchain.catch_passes(hooks, self._backend, self._timed_pass)
            hooks.wrap(targets.AOT_COMPILE, self._compile)
            hooks.wrap(targets.GENERATE, self._generate)
            hooks.wrap(targets.BUILD, self._build)
            self._kernels.install(hooks, self._backend)
            with self._clock.running("setup"):
                result = preprocess()
        self._update(built=True)
        return result

    def _charge(self, step: str, seconds: float) -> None:
        self._seconds[step] += seconds

    def _update(self, **changes: Any) -> None:
        self._clock.settle()
        steps = tuple(Step(name, seconds) for name, seconds in self._seconds.items())
        self._codegen = dataclasses.replace(self._codegen, steps=steps, **changes)
        others = (c for c in self._record.codegen if c.partition != self._codegen.partition)
        self._record.codegen = (*others, self._codegen)

    def _timed(self, step: str) -> Hook:
        def timed(call: UpstreamCall, *_: Any) -> Any:
            with self._clock.running(step):
                return call()

        return timed

    def _timed_pass(self, call: PassCall) -> Any:
        with self._clock.running("custom passes"):
            return call.apply()

    def _compile(self, call: UpstreamCall, module: Any) -> Any:
        with observing(self._record, "codegen", "The graph given to Inductor"):
            options = sorted((call.kwargs.get("options") or {}).items())
            shown = tuple((name, repr(value)[:_LONGEST_OPTION]) for name, value in options)
            self._update(options=shown, backend_graph=kernels.graph_nodes(module.graph))
        stages = self._observation.stages
        if self._last_stage == "preprocess":
            raise _PartitionDone
        if self._last_stage is not None and (reason := self._toolchain.missing_compiler()):
            stages.end("codegen", reason, "unavailable")
            raise Stop
        stages.begin("codegen", "torch._inductor.aot_compile", self._codegen.partition)
        with (
            stages.clock.running("codegen"),
            self._observation.passes.paused(),
            self._clock.running("tracing and Inductor's decompositions"),
        ):
            paths = call()
        self._clock.switch("packaging")
        stages.move_to("codegen", f"{self._backend.__name__}.preprocess", self._codegen.partition)
        return paths

    def _generate(self, call: UpstreamCall) -> Any:
        graph = call.receiver
        with self._clock.running("codegen"):
            result = call()
            if graph.aot_mode and not getattr(graph, "is_const_graph", False):
                with observing(self._record, "codegen", "The list of kernels"):
                    self._update(**self._kernels.finish(graph, result[0].value))
                self._report_missing()
                if self._last_stage == "codegen":
                    raise _PartitionDone
        return result

    def _report_missing(self) -> None:
        """Report missing fallback kernels early: upstream raises only after the C++ build."""
        missing = [kernel for kernel in self._codegen.kernels if kernel.supported is False]
        if missing:
            names = units.listing(sorted({kernel.name for kernel in missing}))
            failure = Failure(
                stage="codegen",
                step="fallback kernels",
                message=(
                    f"Missing fallback kernels: {self._backend.__name__} does not provide {names}."
                ),
                partition=self._codegen.partition,
                kind="missing_fallback",
            )
            op_id = next(iter(missing[0].op_ids), None)
            self._observation.stages.foresee(self._record.failure_at(failure, op_id))

    def _build(self, call: UpstreamCall) -> Any:
        self._observation.stages.begin("codegen", "C++ build", self._codegen.partition)
        with self._clock.running("C++ build"):
            return call()


def record_blobs(observation: Observation, partition_id: str, result: Any) -> None:
    """Record the library and the weights that a partition's `PreprocessResult` stores.

    Call it once the backend has finished every partition. CUDA then has one store for them all,
    with an entry for each weight, and a partition's own keys are those that its bytes name.
    """
    record, store = observation.record, result.data_store_output
    partition = next(each for each in record.partitions if each.id == partition_id)
    origins = dict(observation.artefacts.weight_origins)
    blobs = []
    for file, entries in file_parts.entries_by_file(store).items():
        for key, entry in entries.items():
            if key.encode() in result.processed_bytes:
                kind = "shared library" if key.endswith("_so_blob") else "weights"
                blobs.append(Blob(key, kind, len(store.buffers[entry.buffer_index]), file))
                whole = (f"{partition.id} {kind}", partition.op_ids)
                origins[key] = _one_weight(record, partition, key) or whole
    observation.keep(weight_origins=origins)
    record.codegen = tuple(
        dataclasses.replace(each, blobs=tuple(blobs)) if each.partition == partition_id else each
        for each in record.codegen
    )


def _one_weight(record: Record, partition: Partition, key: str) -> WeightOrigin | None:
    """The weight that a key holds, if it holds only one. CUDA's keys end in the weight's name."""
    name = key.rpartition(":")[2]
    own = (each for each in record.constants if each.method == partition.method)
    return next(((name, each.op_ids) for each in own if each.name == name), None)
