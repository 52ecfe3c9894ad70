"""What follows any lowering, ours or a watched script's: measuring, diagnosis and fixes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.fx import Node

from explorer.capture.hooks import observing
from explorer.capture.noise import silenced
from explorer.capture.observation import Observation
from explorer.fx import nodes
from explorer.fx.programs import user_outputs
from explorer.pipeline import driving, size_guards
from explorer.pipeline.benchmark import benchmark
from explorer.pipeline.children import Children
from explorer.pipeline.diagnosis.diagnosing import diagnose
from explorer.pipeline.harness import Harness
from explorer.pipeline.quantizing import concluding
from explorer.pipeline.settings import Settings
from explorer.pipeline.verify import verify
from explorer.pipeline.workload import Workload
from explorer.recipe import fixes
from explorer.recipe.fixes.keep_on_cpu import explain_kept
from explorer.recipe.fixes.last_logits import LastLogitsFix
from explorer.recipe.recipe import Recipe
from explorer.recipe.script import script
from explorer.record.measurements import CutOutput

_Harness = TypeVar("_Harness", bound=Harness)
# Gives a block that is held while anything is timed.
TimingTurn = Callable[[], contextlib.AbstractContextManager[None]]


def finish(
    observation: Observation,
    recipe: Recipe,
    workload: Workload,
    settings: Settings,
    until: str,
    timing_turn: TimingTurn = contextlib.nullcontext,
    children: Children | None = None,
) -> None:
    """Verify and time the emitted program if `until` asks, and complete the record."""
    record = observation.record
    stopped = record.failure or record.interrupted
    measures = observation.artefacts.emitted and not stopped and until in ("verify", "benchmark")
    with (
        driving.ending_in_the_record(observation),
        Harness(observation, recipe, workload, settings, children) as harness,
    ):
        with observing(record, "export", "The guards on dynamic sizes"):
            size_guards.record_guards(harness)
        record.cut_outputs = tuple(_cut_outputs(harness))
        if measures:
            with driving.ending_in_the_record(observation):
                measure(harness, until, timing_turn)
        diagnose(harness)
    with driving.ending_in_the_record(observation), silenced():
        with observing(record, "quantize", "What the backends made of each layer"):
            concluding.conclude(record, recipe.backends)
        explain_kept(record, recipe)
        _write_scripts(observation, recipe, list(workload.inputs))


def measure(
    harness: _Harness,
    until: str,
    timing_turn: TimingTurn = contextlib.nullcontext,
    check: Callable[[_Harness], str | None] = verify,
) -> None:
    """`check` does the work of `verify`, and returns why the program cannot run here."""
    stages, timed = harness.stages, until == "benchmark"
    with stages.working("verify", "starting the runtime"):
        harness.children.start_ahead(harness.workload.module, timed=timed and harness.has_eager)
        unavailable = check(harness)
    if not timed:
        return
    if unavailable:
        stages.end("benchmark", unavailable, "unavailable")
    elif not harness.methods_that_ran:
        stages.end("benchmark", "the program did not run", "skipped")
    else:
        with stages.working("benchmark", "starting the contenders"):
            harness.children.wait_until_idle()
        with timing_turn(), stages.working("benchmark", "timing"):
            benchmark(harness)


def _cut_outputs(harness: Harness) -> Iterator[CutOutput]:
    edge = harness.artefacts.edge
    if edge is None or LastLogitsFix.name not in harness.record.fixes:
        return
    for method, program in edge.programs.items():
        pairs = zip(
            user_outputs(harness.artefacts.programs[method]), user_outputs(program), strict=False
        )
        for at, pair in enumerate(pairs):
            before, after = map(_example_shape, pair)
            if after.count(1) > before.count(1):
                yield CutOutput(LastLogitsFix.name, method, at, before, after)


def _example_shape(output: Any) -> tuple[int, ...]:
    value = output.meta.get("val") if isinstance(output, Node) else None
    return tuple(map(nodes.example_size, getattr(value, "shape", ())))


def _write_scripts(observation: Observation, recipe: Recipe, methods: list[str]) -> None:
    """Findings offer a fix only where the record holds its code."""
    record, edge = observation.record, observation.artefacts.edge
    if any(backend.cannot_lower() for backend in recipe.backends):
        return
    was_tagged = bool(record.refusals or record.partitions)

    def code(lowering: Recipe) -> str:
        return script(lowering, methods, is_quantized="quantize" in record.stages)

    with observing(record, "export", "This lowering as code, with the fixes that apply"):
        record.scripts = {"": code(recipe)}
        for fix in fixes.on_offer(recipe, record):
            if fix.advice:
                cure = fixes.cure_by(fix, record, edge.programs if was_tagged and edge else {})
                if not cure.op_ids:
                    continue
                record.cures[str(fix)] = cure
            record.scripts[str(fix)] = code(fixes.applied(recipe, [str(fix)]))
            fix.add_labels(record)
