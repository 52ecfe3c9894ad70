"""The steps of `AotiBackend.preprocess`, for any subclass.

Watches the backend's own methods, `torch._inductor.aot_compile`, Inductor's three groups of graph
passes, `GraphLowering`, and `AotCodeCompiler.compile`. Inductor keeps no graph cache in AOT mode,
so all of these run even when the C++ build is cached.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from executorch.backends.aoti import aoti_backend
from torch._inductor import codecache, compile_fx, scheduler
from torch._inductor.graph import GraphLowering
from torch.export import ExportedProgram

from explorer.capture import file_parts, kernels
from explorer.capture.adapter import Preprocessing
from explorer.capture.clock import Clock
from explorer.capture.hooks import Hooks, Stop, observing
from explorer.record import units
from explorer.record.codegen import Blob, Codegen, Step
from explorer.record.program import PTE
from explorer.record.run import Failure

_Original = Callable[..., Any]
_TIMED = (
    (aoti_backend.ReplaceViewCopyWithViewPass, "__call__", "view-copy replacement"),
    (compile_fx, "_recursive_pre_grad_passes", "Inductor's graph passes"),
    (compile_fx, "_recursive_joint_graph_passes", "Inductor's graph passes"),
    (compile_fx, "_recursive_post_grad_passes", "Inductor's graph passes"),
    (GraphLowering, "run", "lowering to Inductor's IR"),
    (scheduler.Scheduler, "__init__", "scheduling and fusion"),
)


class _EnoughOfThisPartition(Stop):
    pass


def watch(hooks: Hooks, work: Preprocessing, obstacle: Callable[[], str | None]) -> None:
    """`obstacle` says why this machine cannot generate code, if it cannot."""
    stopped: list[str] = []

    def preprocess(original: _Original, cls: Any, program: Any, specs: Any) -> Any:
        try:
            with Hooks(work.lowering.record, "codegen") as inner:
                return _Build(work, obstacle).run(inner, original, program, specs)
        except _EnoughOfThisPartition:
            stopped.append(work.partition)
            if len(stopped) == len(work.partitions):
                _close(work)
            raise

    def all_methods(original: _Original, cls: Any, programs: Any, specs: Any) -> Any:
        if work.lowering.wants("emit") or not work.lowering.in_last_round:
            result = original(cls, programs, specs)
            _close(work)
            return result
        # With no build there is no result to hand back, so each partition is stopped on its own.
        for method, each in programs.items():
            for program, spec in zip(each, specs[method], strict=True):
                try:
                    original(cls, {method: [program]}, {method: [spec]})
                except _EnoughOfThisPartition:
                    continue
        raise Stop

    hooks.wrap(aoti_backend.AotiBackend, "preprocess", preprocess)
    hooks.wrap(work.backend_class, "preprocess_multimethod", all_methods)


def supported_fallbacks(backend_class: Any) -> tuple[str, ...]:
    return tuple(sorted(backend_class.get_supported_fallback_kernels()))


def _close(work: Preprocessing) -> None:
    record = work.lowering.record
    if record.stage("codegen").status == "running":
        launched = [kernel for codegen in record.codegen for kernel in codegen.kernels]
        generated = sum(kernel.kind == "generated" for kernel in launched)
        counts = f"{generated:,} generated and {len(launched) - generated:,} fallback launches"
        built = all(codegen.built for codegen in record.codegen)
        work.lowering.end("codegen", counts if built else f"{counts}; not built")


class _Build:
    """One partition's way through `AotiBackend.preprocess`."""

    def __init__(self, work: Preprocessing, obstacle: Callable[[], str | None]) -> None:
        self.work, self.lowering, self.record = work, work.lowering, work.lowering.record
        self.backend, self.obstacle = work.backend_class, obstacle
        self.seconds: dict[str, float] = defaultdict(float)
        self.clock = Clock(self._charge)
        self.kernels = kernels.KernelRecorder(self.record)
        self.codegen = Codegen(work.partition, self.backend.get_device_name())
        self.may_stop = self.lowering.in_last_round

    def _charge(self, step: str, seconds: float) -> None:
        self.seconds[step] += seconds

    def _update(self, **changes: Any) -> None:
        self.clock.settle()
        steps = tuple(Step(*item) for item in self.seconds.items())
        self.codegen = dataclasses.replace(self.codegen, steps=steps, **changes)
        others = (c for c in self.record.codegen if c.partition != self.codegen.partition)
        self.record.codegen = (*others, self.codegen)

    def _timed(self, step: str, then: _Original | None = None) -> _Original:
        def timed(original: _Original, *args: Any, **kwargs: Any) -> Any:
            with self.clock.running(step):
                return then(original, *args, **kwargs) if then else original(*args, **kwargs)

        return timed

    def run(self, hooks: Hooks, original: _Original, program: Any, specs: Any) -> Any:
        self._update(supported_fallbacks=supported_fallbacks(self.backend))
        hooks.callback(self._update)
        for owner, name, step in _TIMED:
            hooks.wrap(owner, name, self._timed(step))
        hooks.wrap(self.backend, "move_program_to_device", self._timed("move to device"))
        hooks.wrap(self.backend, "get_custom_passes", self._custom_passes)
        hooks.wrap(ExportedProgram, "run_decompositions", self._timed("decomposition table"))
        hooks.wrap(torch._inductor, "aot_compile", self._compile)
        hooks.wrap(
            GraphLowering, "codegen_with_cpp_wrapper", self._timed("codegen", self._generate)
        )
        hooks.wrap(codecache.AotCodeCompiler, "compile", self._timed("C++ build", self._build))
        self.kernels.install(hooks, self.backend)
        with self.clock.running("setup"):
            result = original(self.backend, program, specs)
        with observing(self.record, "codegen", "The list of blobs"):
            self._update(built=True, blobs=self._blobs(result.data_store_output))
        return result

    def _custom_passes(self, original: _Original, *args: Any) -> list[Any]:
        return [_RecordedPass(self, each) for each in original(*args)]

    def _compile(self, original: _Original, module: Any, *args: Any, **kwargs: Any) -> Any:
        options = kwargs.get("options") or {}
        with observing(self.record, "codegen", "The graph given to Inductor"):
            shown = tuple((name, repr(value)[:300]) for name, value in sorted(options.items()))
            self._update(options=shown, backend_graph=kernels.graph_nodes(module.graph))
        if self.may_stop and not self.lowering.wants("codegen"):
            raise _EnoughOfThisPartition
        if self.lowering.driven and (reason := self.obstacle()):
            self.lowering.end("codegen", reason, "unavailable")
            raise Stop
        outer_step = self.lowering.step
        self.lowering.begin("codegen", "torch._inductor.aot_compile")
        tracing = self.clock.running("tracing and Inductor's decompositions")
        with self.lowering.clock.running("codegen"), self.lowering.passes.paused(), tracing:
            paths = original(module, *args, **kwargs)
        self.clock.switch("packaging")
        self.lowering.step = outer_step
        return paths

    def _generate(self, original: _Original, graph: Any) -> Any:
        result = original(graph)
        if (
            self.lowering.partition
            and graph.aot_mode
            and not getattr(graph, "is_const_graph", False)
        ):
            with observing(self.record, "codegen", "The list of kernels"):
                self._update(**self.kernels.finish(graph, result[0].value))
            self._report_missing()
            if self.may_stop and not self.lowering.wants("emit"):
                raise _EnoughOfThisPartition
        return result

    def _report_missing(self) -> None:
        """Upstream raises for these only after the C++ build."""
        missing = [kernel for kernel in self.codegen.kernels if kernel.supported is False]
        if missing:
            names = units.listing(sorted({kernel.name for kernel in missing}))
            message = f"Missing fallback kernels: {self.backend.__name__} does not provide {names}."
            failure = Failure(
                "codegen", "fallback kernels", message, partition=self.codegen.partition,
                kind="missing_fallback",
            )  # fmt: skip
            self.record.fail(self.record.failure_at(failure, next(iter(missing[0].op_ids), None)))

    def _build(self, original: _Original, *args: Any, **kwargs: Any) -> Any:
        self.lowering.begin("codegen", "C++ build")
        return original(*args, **kwargs)

    def _blobs(self, store: Any) -> tuple[Blob, ...]:
        files = {
            PTE: store.pte_data,
            **{file_parts.ptd_name(t): e for t, e in store.external_data.items()},
        }
        partition = next(p for p in self.record.partitions if p.id == self.codegen.partition)
        blobs = []
        for file, entries in files.items():
            for key, entry in entries.items():
                kind = "shared library" if key.endswith("_so_blob") else "weights"
                blobs.append(Blob(key, kind, len(store.buffers[entry.buffer_index]), file))
                self.lowering.weight_origins[key] = (f"{partition.id} {kind}", partition.op_ids)
        return tuple(blobs)


class _RecordedPass:
    """A custom pass may be any callable, which no hook on a base class would see."""

    def __init__(self, build: _Build, the_pass: Any) -> None:
        self._build, self._pass = build, the_pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pass, name)

    def __call__(self, graph: Any) -> Any:
        def in_place(graph: Any) -> None:
            self._pass(graph)  # Upstream ignores the result, so only changes in place count.

        with self._build.clock.running("custom passes"):
            self._build.lowering.passes.run(self._pass, in_place, graph)
