"""Completes a lowering, ours or a watched script's, with checks, times, diagnosis and fixes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import Node

from explorer.arguments import Settings
from explorer.capture.hooks import observing
from explorer.capture.log_capture import silenced
from explorer.capture.observation import Observation
from explorer.capture.watcher import Watcher
from explorer.devices.device import Device
from explorer.devices.host.device import HostDevice
from explorer.devices.standalone.device import StandaloneDevice
from explorer.diagnose.case import Budget, Case
from explorer.diagnose.costly_ops import seek_delegation
from explorer.diagnose.diagnosis import diagnose
from explorer.diagnose.locating import locate
from explorer.fx import nodes
from explorer.fx.llm_ops import attention_in_plain_ops
from explorer.fx.programs import user_outputs
from explorer.fx.stored_weights import dequantized_once
from explorer.lower import observed
from explorer.measure import size_guards
from explorer.measure.benchmark import benchmark
from explorer.measure.harness import Harness
from explorer.measure.verify import verify
from explorer.pipeline.scripts import write_scripts
from explorer.quantize import stage as quantize_stage
from explorer.recipe import fixes
from explorer.recipe.fixes.keep_on_cpu import explain_kept
from explorer.recipe.recipe import Recipe
from explorer.record.measurements import CutOutput, DeviceInfo
from explorer.record.run import Record
from explorer.sources.workload import Workload

# Makes the context that a run is timed in, such as a lock that keeps other runs waiting.
TimingTurn = Callable[[], contextlib.AbstractContextManager[None]]


def open_device(settings: Settings) -> contextlib.AbstractContextManager[Device]:
    """Open the device that a run with these settings uses. Leaving the block closes it."""
    if settings.device:
        return contextlib.closing(StandaloneDevice(settings))
    libraries = settings.library_paths
    return contextlib.closing(HostDevice(settings.timeout, settings.threads, libraries))


def add_results(
    observation: Observation,
    recipe: Recipe,
    workload: Workload,
    settings: Settings,
    device: Device,
    until: str,
    timing_turn: TimingTurn = contextlib.nullcontext,
) -> None:
    """Verify and time the emitted program if `until` asks, and complete the record."""
    record = observation.record
    stopped = record.failure or record.interrupted
    measures = observation.artefacts.emitted and not stopped and until in ("verify", "benchmark")
    with (
        observed.ending_in_the_record(observation),
        attention_in_plain_ops(),
        Harness(observation, recipe, workload, settings, device) as harness,
    ):
        with observing(record, "export", "The guards on dynamic sizes"):
            size_guards.record_guards(harness)
        record.cut_outputs = tuple(_cut_outputs(harness))
        case = case_of(harness, until, timing_turn)
        if measures:
            with observed.ending_in_the_record(observation):
                measure(harness, until, functools.partial(_verify, harness, case), timing_turn)
        quantize_stage.finish(observation)
        diagnose(case)
    with observed.ending_in_the_record(observation), silenced():
        with observing(record, "quantize", "The backends' handling of each layer"):
            quantize_stage.add_lowering(record, recipe.backends)
        explain_kept(record, recipe)
        write_scripts(observation, recipe, workload, settings)
        # On an NPU, the search is the only source of fixes for `optimize` to try.
        seeks = settings.in_depth or any(each.is_npu for each in recipe.backends)
        if measures and seeks and not (record.failure or record.interrupted):
            with attention_in_plain_ops():
                seek_delegation(case)
            if any(each.suggestion for each in record.delegation_tries):
                write_scripts(observation, recipe, workload, settings)


def measure(
    harness: Harness,
    until: str,
    check: Callable[[], str | None],
    timing_turn: TimingTurn = contextlib.nullcontext,
) -> None:
    """Run `verify`, and then `benchmark` if `until` asks.

    `check` does the work of `verify`, and returns why the program cannot run here, if it cannot.
    """
    stages, timed = harness.stages, until == "benchmark"
    with stages.working("verify", "starting the runtime"), dequantized_once():
        _name_the_device(harness)
        harness.device.start(harness.workload.module, timed=timed and harness.has_eager)
        unavailable = check()
        harness.eager.release()
    if not timed:
        return
    if unavailable:
        stages.end("benchmark", unavailable, "unavailable")
    elif not harness.methods_that_ran:
        stages.end("benchmark", "the program did not run", "skipped")
    elif software := next((each for each in harness.record.drivers if each.is_software), None):
        why = f"it ran on {software}, whose times say nothing of a GPU's"
        stages.end("benchmark", why, "unavailable")
    else:
        with stages.working("benchmark", "starting the contenders"):
            harness.device.wait_until_idle()
        with timing_turn(), stages.working("benchmark", "timing"):
            benchmark(harness)


def _name_the_device(harness: Harness) -> None:
    record, settings, stages = harness.record, harness.settings, harness.stages
    harness.device.report_to(lambda activity: stages.progress(record, activity))
    record.libraries = tuple(path.name for path in settings.library_paths)
    if settings.device:
        # The name stands even if the device cannot be reached.
        record.device = DeviceInfo(settings.device)
        record.device = harness.device.describe()


def case_of(
    harness: Harness, until: str = "verify", timing_turn: TimingTurn = contextlib.nullcontext
) -> Case:
    """The run in the form that `diagnose` takes. Its experiments use the harness's device."""
    return Case(
        harness.observation,
        harness.recipe,
        harness.workload,
        harness.settings,
        model=harness.eager,
        budget=Budget(harness.settings.search_seconds),
        lower=functools.partial(_side_run, harness.device, timing_turn),
        run=harness.run,
        until=until,
    )


def _verify(harness: Harness, case: Case) -> str | None:
    """Run `verify`, and then search for the place of any failure that it saw."""
    unavailable = verify(harness)
    if harness.symptom:
        locate(case, harness.symptom)
    return unavailable


def _side_run(
    device: Device,
    timing_turn: TimingTurn,
    workload: Workload,
    recipe: Recipe,
    until: str,
    settings: Settings,
) -> Record:
    """Lower, and verify and time as `until` asks, into a separate record. This is `Case.lower`."""
    observation = observed.side_lowering(workload, recipe, until)
    if observation.artefacts.emitted and until in ("verify", "benchmark"):
        with (
            Watcher.unobserved(),
            observed.ending_in_the_record(observation),
            Harness(observation, recipe, workload, settings, device) as harness,
        ):
            check = functools.partial(_verify, harness, case_of(harness))
            measure(harness, until, check, timing_turn)
    if observation.record.interrupted:
        raise KeyboardInterrupt
    return observation.record


def _cut_outputs(harness: Harness) -> Iterator[CutOutput]:
    edge = harness.artefacts.edge
    if edge is None or (fix := fixes.cutting_outputs(harness.record.fixes)) is None:
        return
    for method, program in edge.programs.items():
        pairs = zip(
            user_outputs(harness.artefacts.programs[method]), user_outputs(program), strict=False
        )
        for at, pair in enumerate(pairs):
            before, after = map(_example_shape, pair)
            if after.count(1) > before.count(1):
                yield CutOutput(str(fix), method, at, before, after)


def _example_shape(output: Any) -> tuple[int, ...]:
    value = output.meta.get("val") if isinstance(output, Node) else None
    return tuple(map(nodes.example_size, getattr(value, "shape", ())))
