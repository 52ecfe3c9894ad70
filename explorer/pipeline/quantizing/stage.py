"""Runs the `quantize` stage of a lowering of ours."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from explorer.backends.calls import evaluate
from explorer.capture import helper_frames
from explorer.capture.exported import record_export
from explorer.capture.hooks import Hooks, observing
from explorer.capture.observation import Observation
from explorer.errors import WrongValue, unknown
from explorer.fx import quantized
from explorer.fx.fingerprints import of_samples
from explorer.fx.model_state import ModelState
from explorer.fx.programs import Programs, detached
from explorer.pipeline import lowering
from explorer.pipeline.quantizing.examining import Examination
from explorer.pipeline.quantizing.float_form import eager_mode_module, is_quantized
from explorer.pipeline.settings import Settings
from explorer.pipeline.workload import Workload
from explorer.recipe.quantizing import Quantizing
from explorer.recipe.recipe import Recipe
from explorer.record.graph import Suggestion
from explorer.record.quantization import Quantization
from explorer.record.run import Record

_USE_PT2E = Suggestion(
    "Start from the float model, and quantise it with PT2E: `quantize='int8_dynamic'` does what "
    "`quantize_dynamic` did."
)


def check(workload: Workload, recipe: Recipe) -> None:
    """Raise for what this workload cannot be quantised with. It does no slow work."""
    if (scheme := recipe.quantizing) is None:
        return
    if workload.reference:
        raise WrongValue("reference is for a model that is already quantised; leave out quantize")
    if any(map(is_quantized, (workload.module, *workload.programs.values()))):
        raise WrongValue("the model is already quantised: leave out quantize, and pass reference")
    if scheme.config and workload.module is None:
        raise WrongValue(
            f"quantize={scheme.name} works on an nn.Module, not on an exported program"
        )
    if without := [name for name in workload.inputs if name not in workload.examples]:
        raise WrongValue(f"quantize needs example inputs for {without[0]}")
    for name in scheme.kept_float:
        if name not in (modules := workload.module_names()):
            raise unknown("module for keep_float:", name, modules)


def applies(observation: Observation, recipe: Recipe, workload: Workload) -> bool:
    graphs = (program.graph_module for program in observation.artefacts.programs.values())
    return bool(recipe.quantizing or workload.reference) or any(map(quantized.is_quantized, graphs))


def run(observation: Observation, recipe: Recipe, workload: Workload, settings: Settings) -> None:
    stages, before = observation.stages, observation.artefacts.programs
    known, samples = Quantization(), set[bytes]()
    with stages.working("quantize", "quantising"):
        stages.begin("quantize", "quantising")
        if scheme := recipe.quantizing:
            known = _quantize(observation, recipe, scheme, workload, samples)
        in_float = workload.float_form(quantizing=scheme is not None)
        graphs = before if scheme and scheme.quantizer else None
        examination = Examination(observation, workload, settings, in_float, graphs)
        examination.run(known, scheme, samples if scheme else None)


def _quantize(
    observation: Observation,
    recipe: Recipe,
    scheme: Quantizing,
    workload: Workload,
    samples: set[bytes],
) -> Quantization:
    """Run the scheme's flow. `samples` gets the digests of the data that calibrate it."""
    record, stages, batches = observation.record, observation.stages, 0

    def counted(method: str) -> Iterator[Any]:
        nonlocal batches
        example = workload.inputs[method][0]
        for batch in workload.calibration.get(method) or [example[0]]:
            batches += 1
            samples.update(of_samples(batch if method in workload.calibration else example))
            stages.begin("quantize", f"calibrating on batch {batches:,}")
            yield batch
        stages.begin("quantize", "converting")

    programs: Programs = {}
    with Hooks(record, "quantize") as hooks, _unharmed(workload), stages.attempting():
        helper_frames.install(hooks)
        for method, program in observation.artefacts.programs.items():
            own = detached(program)
            own.example_inputs = workload.examples[method]
            made = evaluate(scheme.flow(own, workload.module, counted(method), recipe.strict))
            programs = {**programs, method: made}
        if scheme.config:
            programs = lowering.rewritten(recipe, programs)
    observation.keep(programs=programs)
    with observing(record, "quantize", "The quantised graph"):
        record_export(record, programs)
    return Quantization(
        scheme=scheme.name,
        batches=batches or None,
        on_example=bool(batches) and len(workload.calibration) < len(programs),
    )


def _unharmed(workload: Workload) -> contextlib.AbstractContextManager[None]:
    """Calibration runs on the model's own buffers."""
    if workload.module is None:
        return contextlib.nullcontext()
    return ModelState(workload.module).restored()


def explain_eager_mode(record: Record, workload: Workload) -> None:
    """Such a model fails at once, with an error that does not say why."""
    failure = record.failure
    if failure is None or failure.stage not in ("export", "decompose") or workload.module is None:
        return
    if (name := eager_mode_module(workload.module)) is not None:
        lead = (
            f"{name or 'The model'} comes from torch's eager-mode quantisation, such as "
            "`quantize_dynamic`, which ExecuTorch cannot lower."
        )
        record.revise_failure(
            dataclasses.replace(
                failure.restated(lead, None, _USE_PT2E).led_by_explanation(), module=name
            )
        )
