"""Records one partition's way through `AotiBackend.preprocess`, for any subclass.

Inductor keeps no graph cache in AOT mode, so all of these hooks run even when the C++ build is
cached.
"""

import dataclasses
from collections import defaultdict
from typing import Any

from explorer.backends.inductor import kernels, targets
from explorer.backends.inductor.base import InductorBackend
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hook, Hooks, UpstreamCall, observing
from explorer.capture.pass_hooks import PassCall
from explorer.capture.stages import Clock
from explorer.record.codegen import Codegen, Step
from explorer.record.run import Failure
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


def supported_fallbacks(backend_class: Any) -> tuple[str, ...]:
    return tuple(sorted(backend_class.get_supported_fallback_kernels()))


class Milestones:
    """Told of the two points at which a build could end early."""

    def reached_inductor(self) -> None:
        """The backend's own passes are done."""

    def generated_code(self) -> None:
        """The code is written, and not yet compiled."""


class BuildRecorder:
    """Keeps one partition's `Codegen` in the record up to date as its build goes on."""

    def __init__(
        self, work: Preprocessing, milestones: Milestones, adapter: InductorBackend
    ) -> None:
        self._adapter, preview = adapter, adapter.previewed_device()
        self.observation, self._record = work.observation, work.record
        self._backend, self._milestones = work.backend_class, milestones
        self._seconds: dict[str, float] = defaultdict(float)
        self.clock = Clock(self._charge)
        self._kernels = kernels.KernelRecorder(self._record, work.partition)
        self._codegen = Codegen(work.partition, self._backend.get_device_name(), preview=preview)

    def run(self, preprocess: UpstreamCall) -> Any:
        self._update(supported_fallbacks=supported_fallbacks(self._backend))
        with Hooks(self._record, "codegen") as hooks:
            hooks.callback(self._update)
            for target, step in _TIMED.items():
                hooks.wrap(target, self._timed(step))
            for target, step in _TIMED_ON_BACKEND.items():
                hooks.wrap(target, self._timed(step), on=self._backend)
            self._adapter.catch_passes(hooks, self._backend, self._timed_pass)
            hooks.wrap(targets.AOT_COMPILE, self._compile)
            hooks.wrap(targets.GENERATE, self._generate)
            hooks.wrap(targets.BUILD, self._build)
            self._kernels.install(hooks, self._backend)
            with self.clock.running("setup"):
                result = preprocess()
        self._update(built=True)
        return result

    def _charge(self, step: str, seconds: float) -> None:
        self._seconds[step] += seconds

    def _update(self, **changes: Any) -> None:
        self.clock.settle()
        steps = tuple(Step(name, seconds) for name, seconds in self._seconds.items())
        self._codegen = dataclasses.replace(self._codegen, steps=steps, **changes)
        others = (c for c in self._record.codegen if c.partition != self._codegen.partition)
        self._record.codegen = (*others, self._codegen)

    def _timed(self, step: str) -> Hook:
        def timed(call: UpstreamCall, *_: Any) -> Any:
            with self.clock.running(step):
                return call()

        return timed

    def _timed_pass(self, call: PassCall) -> Any:
        with self.clock.running("custom passes"):
            return call.apply()

    def _compile(self, call: UpstreamCall, module: Any) -> Any:
        with observing(self._record, "codegen", "The graph given to Inductor"):
            options = sorted((call.kwargs.get("options") or {}).items())
            shown = tuple((name, repr(value)[:_LONGEST_OPTION]) for name, value in options)
            self._update(options=shown, backend_graph=kernels.graph_nodes(module.graph))
        self._milestones.reached_inductor()
        stages = self.observation.stages
        stages.begin("codegen", "torch._inductor.aot_compile", self._codegen.partition)
        with (
            stages.clock.running("codegen"),
            self.observation.passes.paused(),
            self.clock.running("tracing and Inductor's decompositions"),
        ):
            paths = call()
        self.clock.switch("packaging")
        stages.move_to("codegen", f"{self._backend.__name__}.preprocess", self._codegen.partition)
        return paths

    def _generate(self, call: UpstreamCall) -> Any:
        graph = call.receiver
        with self.clock.running("codegen"):
            result = call()
            if graph.aot_mode and not getattr(graph, "is_const_graph", False):
                with observing(self._record, "codegen", "The list of kernels"):
                    self._update(**self._kernels.finish(graph, result[0].value))
                self._report_missing()
                self._milestones.generated_code()
        return result

    def _report_missing(self) -> None:
        """Upstream raises for these only after the C++ build."""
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
            self.observation.stages.foresee(self._record.failure_at(failure, op_id))

    def _build(self, call: UpstreamCall) -> Any:
        self.observation.stages.begin("codegen", "C++ build", self._codegen.partition)
        with self.clock.running("C++ build"):
            return call()
