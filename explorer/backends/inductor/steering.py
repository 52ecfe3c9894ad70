"""Takes an AOTI backend through its partitions, and stops it where the lowering is to end.

A user's own script is only observed. A lowering of ours ends before Inductor or before the C++
build if it was asked to, and where this machine lacks the device or a compiler.
"""

import contextlib
from typing import Any

from explorer.backends.inductor import targets
from explorer.backends.inductor.base import InductorBackend
from explorer.backends.inductor.blobs import record_blobs
from explorer.backends.inductor.build import BuildRecorder, Milestones, supported_fallbacks
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hooks, UpstreamCall, observing
from explorer.capture.observation import Stop
from explorer.capture.targets import PREPROCESS_ALL
from explorer.record.codegen import Codegen


class _EnoughOfThisPartition(Stop):
    pass


class _Stopping(Milestones):
    """Ends a build at the last stage that is wanted or possible."""

    def __init__(self, work: Preprocessing, backend: InductorBackend, last_stage: str) -> None:
        self._work, self._backend, self._last_stage = work, backend, last_stage

    def reached_inductor(self) -> None:
        if self._last_stage == "preprocess":
            raise _EnoughOfThisPartition
        if reason := self._backend.missing_compiler():
            self._work.observation.stages.end("codegen", reason, "unavailable")
            raise Stop

    def generated_code(self) -> None:
        if self._last_stage == "codegen":
            raise _EnoughOfThisPartition


def install(hooks: Hooks, work: Preprocessing, backend: InductorBackend) -> None:
    last_stage = work.observation.driver.last_stage(work.observation)
    milestones = Milestones() if last_stage is None else _Stopping(work, backend, last_stage)
    results: dict[str, Any] = {}

    def one_partition(call: UpstreamCall) -> Any:
        if last_stage is not None and (reason := backend.missing_device()):
            _stop_without_device(work, reason)
        results[work.partition] = result = BuildRecorder(work, milestones, backend).run(call)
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
                with contextlib.suppress(_EnoughOfThisPartition):
                    call(edge_programs={method: [program]}, compile_specs={method: [spec]})
        _close_codegen(work)
        raise Stop

    hooks.callback(list_blobs)
    hooks.wrap(targets.PREPROCESS, one_partition)
    hooks.wrap(PREPROCESS_ALL, all_partitions, on=work.backend_class)


def _stop_without_device(work: Preprocessing, reason: str) -> None:
    """End the lowering where the program would be moved to a device that is not there."""
    stages, backend_class = work.observation.stages, work.backend_class
    device, fallbacks = backend_class.get_device_name(), supported_fallbacks(backend_class)
    work.record.codegen += tuple(
        Codegen(partition.id, device, fallbacks)
        for partition in work.record.partitions
        if partition.backend_class == backend_class.__name__
    )
    stages.end("preprocess", "its first step moves the program to the device", "unavailable")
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
