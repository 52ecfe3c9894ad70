"""Runs the `quantize` stage, and completes its record once the model is lowered."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from torchao.quantization import FqnToConfig

from explorer.arguments import Settings
from explorer.backends.base import Backend
from explorer.backends.calls import UserObject, evaluate
from explorer.capture import exporting, quantized_sites, source
from explorer.capture.exported import record_export
from explorer.capture.hooks import Hooks, observing
from explorer.capture.observation import Observation
from explorer.errors import WrongValue, unknown
from explorer.fx import nodes, quantized
from explorer.fx.fingerprints import of_samples
from explorer.fx.llm_ops import attention_in_plain_ops
from explorer.fx.model_state import ModelState
from explorer.fx.programs import Programs, all_detached
from explorer.fx.stored_weights import dequantized_once
from explorer.lower import lowering
from explorer.quantize import flows
from explorer.quantize.evaluation import Evaluation
from explorer.recipe.quantizing import Quantizing
from explorer.recipe.recipe import Recipe
from explorer.record.graph import Site, Suggestion
from explorer.record.quantization import (
    BACKEND_LOSS_DB,
    Layer,
    Quantization,
    worst_sqnr,
)
from explorer.record.run import Record
from explorer.sources.float_model import eager_mode_module, is_quantized
from explorer.sources.workload import Workload

_USE_PT2E = Suggestion(
    "Start from the float model, and quantise it with PT2E: `quantize='int8_dynamic'` does what "
    "`quantize_dynamic` did."
)


def check(workload: Workload, recipe: Recipe) -> None:
    """Raise if the recipe's quantisation cannot be applied to this workload.

    It does no slow work.
    """
    if (scheme := recipe.quantizing) is None:
        return
    if workload.reference:
        raise WrongValue("reference is for a model that is already quantised; leave out quantize")
    if any(map(is_quantized, (workload.module, *workload.programs.values()))):
        raise WrongValue("the model is already quantised: leave out quantize, and pass reference")
    if isinstance(evaluate(scheme.config), FqnToConfig) and workload.module is None:
        raise WrongValue("an FqnToConfig works on an nn.Module, not on an exported program")
    if without := [name for name in workload.inputs if name not in workload.examples]:
        raise WrongValue(f"quantize needs example inputs for {without[0]}")
    for name in scheme.kept_float:
        if name not in (modules := workload.module_names()):
            raise unknown("module for keep_float:", name, modules)


def applies(observation: Observation, recipe: Recipe, workload: Workload) -> bool:
    """Whether the run has a `quantize` stage: it quantises, or its model is already quantised."""
    graphs = (program.graph_module for program in observation.artefacts.programs.values())
    return bool(recipe.quantizing or workload.reference) or any(map(quantized.is_quantized, graphs))


def run(
    observation: Observation,
    recipe: Recipe,
    workload: Workload,
    settings: Settings,
    *,
    will_be_run: bool,
) -> None:
    """Run the `quantize` stage: quantise the programs if the recipe asks, and measure them.

    Args:
        will_be_run: The program is to be scored on every input, so a few will do in eager.
    """
    stages, before = observation.stages, observation.artefacts.programs
    known, samples = Quantization(), set[bytes]()
    scheme = recipe.quantizing

    def simulate(on: Observation, *, in_part: bool = False) -> bool:
        in_float = workload.float_model(quantizing=scheme is not None)
        graphs = before if scheme and scheme.quantizer else None
        evaluation = Evaluation(on, workload, settings, in_float, graphs, in_part=in_part)
        evaluation.run(known, scheme, samples if scheme else None)
        return evaluation.left_inputs_out

    # Later runs that start from this one's checkpoint have the same quantised graph.
    in_full: tuple[Quantization | None, str, Any] | None = None

    def simulate_every_input(on: Observation) -> None:
        nonlocal in_full
        if in_full:
            on.record.quantization, outcome, rank = in_full
            on.keep(rank_layers=rank)
            on.stages.end("quantize", outcome)
            return
        gaps = len(on.record.gaps)
        simulate(on)
        if len(on.record.gaps) == gaps:
            outcome = on.record.stage("quantize").detail
            in_full = on.record.quantization, outcome, on.artefacts.rank_layers

    with stages.working("quantize", "quantising"), attention_in_plain_ops(), dequantized_once():
        stages.begin("quantize", "quantising")
        if scheme:
            known = _quantize(observation, recipe, scheme, workload, samples)
        if simulate(observation, in_part=will_be_run and not settings.thorough):
            observation.keep(simulate_every_input=simulate_every_input)


def finish(observation: Observation) -> None:
    """Do the costly work that could wait until the program was judged."""
    _simulate_the_rest(observation)
    if observation.artefacts.rank_layers and not observation.record.interrupted:
        observation.artefacts.rank_layers(observation)


def _simulate_the_rest(observation: Observation) -> None:
    """Simulate every input in eager after all, unless the program's figures agree with the few."""
    record, simulate = observation.record, observation.artefacts.simulate_every_input
    if not (simulate and (found := record.quantization)):
        return
    if found.measured and _agrees_with_eager(found):
        return
    # Should a Ctrl-C leave only the few, their figure would put the whole drop on the backend.
    result = dataclasses.replace(found, simulated=()) if found.measured else found
    try:
        if not record.interrupted:
            step = "simulating every input"
            with observation.stages.working("quantize", step), dequantized_once():
                simulate(observation)
            assert record.quantization is not None
            result = dataclasses.replace(
                record.quantization, measured=found.measured, held_out=found.held_out
            )
    finally:
        record.quantization = result


def _agrees_with_eager(found: Quantization) -> bool:
    """Whether the few inputs that were simulated account for the program's accuracy on them all."""
    if found.misses_metric(found.measured) or found.misses_kl(found.measured):
        return False
    is_short = found.falls_short(found.measured)
    in_eager, measured = worst_sqnr(found.simulated), worst_sqnr(found.measured)
    is_far = in_eager is None or measured is None or in_eager - measured >= BACKEND_LOSS_DB
    return is_short == found.falls_short(found.simulated) and not (is_short and is_far)


def _quantize(
    observation: Observation,
    recipe: Recipe,
    scheme: Quantizing,
    workload: Workload,
    samples: set[bytes],
) -> Quantization:
    """Run the scheme's flow, and add the digests of its calibration samples to `samples`."""
    record, stages, batches = observation.record, observation.stages, 0
    peaks: list[float] = []

    def counted(method: str) -> Iterator[Any]:
        nonlocal batches
        example = workload.inputs[method][0]
        for batch in workload.calibration.get(method) or [example[0]]:
            batches += 1
            samples.update(of_samples(batch if method in workload.calibration else example))
            floats = [e for e in nodes.tensors(batch) if e.is_floating_point() and e.numel()]
            peaks.append(max((float(e.detach().abs().max()) for e in floats), default=0.0))
            stages.begin("quantize", f"calibrating on batch {batches:,}")
            yield batch
        stages.begin("quantize", "converting")

    before = all_detached(observation.artefacts.programs)
    for method, program in before.items():
        program.example_inputs = workload.examples[method]
    kept: list[Site] = []
    if isinstance(scheme.quantizer, UserObject):
        with observing(record, "quantize", "What the quantiser does to integers"):
            kept += map(source.site_of, flows.made_float(before, scheme))
    with Hooks(record, "quantize") as hooks, _state_restored(workload), stages.attempting():
        exporting.install(hooks, workload.examples)
        quantized_sites.install(hooks)
        if scheme.config:
            made = [
                *flows.by_torchao(before, workload.to_export, scheme, strict=bool(recipe.strict))
            ]
        else:
            made = [*flows.by_pt2e(before, scheme, counted)]
        programs: Programs = {method: program for method, program, _ in made}
        if scheme.config:
            programs = lowering.rewritten(recipe, programs, observation.artefacts.idle_rewrites)
    observation.keep(programs=programs, quantized_shapes={m: shapes for m, _, shapes in made})
    with observing(record, "quantize", "The quantised graph"):
        record_export(record, programs)
    return Quantization(
        scheme=scheme.name,
        batches=batches or None,
        on_example=bool(batches) and len(workload.calibration) < len(programs),
        peaks=tuple(peaks) if len(programs) == 1 else (),
        kept_integers=tuple(dict.fromkeys(kept)),
    )


def _state_restored(workload: Workload) -> contextlib.AbstractContextManager[None]:
    """Restore the model's buffers after the block, since calibration runs on them."""
    if workload.module is None:
        return contextlib.nullcontext()
    return ModelState(workload.module).restored()


def explain_eager_mode(record: Record, workload: Workload) -> None:
    """Explain the failure of a model from torch's eager-mode quantisation, as upstream does not."""
    failure = record.failure
    if failure is None or failure.stage not in ("export", "decompose") or workload.module is None:
        return
    if (name := eager_mode_module(workload.module)) is not None:
        lead = (
            f"{name or 'The model'} comes from torch's eager-mode quantisation, such as "
            "`quantize_dynamic`, which ExecuTorch cannot lower."
        )
        record.revise_failure(
            dataclasses.replace(failure.restated(lead, None, _USE_PT2E), module=name)
        )


def add_lowering(record: Record, backends: Sequence[Backend]) -> None:
    """Add what the lowering showed: readable weight names, and each backend's objections."""
    if (found := record.quantization) is None:
        return
    _rename(record, found.weight_names)
    suspects = _refused_or_failed_calls(record)

    def with_objection(layer: Layer) -> Layer:
        # A quantised embedding is not meant to be delegated.
        is_embedding = "embedding" in record.aten[layer.aten_ids[0]].op
        if not layer.quantized or is_embedding or suspects.isdisjoint(layer.aten_ids):
            return layer
        objections = (backend.object_to(layer) for backend in backends)
        return dataclasses.replace(layer, objection=next(filter(None, objections), None))

    layers = tuple(map(with_objection, found.layers))
    record.quantization = dataclasses.replace(found, layers=layers)


def _refused_or_failed_calls(record: Record) -> set[int | None]:
    """The ATen calls that no partitioner took whole, or at which the run failed."""
    holders = record.partitions_by_op()
    op_ids = {refusal.op_id for refusal in record.refusals}.difference(holders)
    if (failure := record.failure) and failure.op_id is not None:
        op_ids.add(failure.op_id)
    if failure and failure.stage == "preprocess":
        op_ids.update(op_id for op_id, each in holders.items() if each.id == failure.partition)
    return {op.origin for op in record.ops if op.id in op_ids}


def _rename(record: Record, names: dict[str, str]) -> None:
    """Replace the generated names of weights throughout the record."""
    record.constants = tuple(
        dataclasses.replace(each, name=names.get(each.name, each.name)) for each in record.constants
    )
    record.codegen = tuple(
        dataclasses.replace(
            each,
            weights=tuple(
                dataclasses.replace(w, source=names.get(w.source, w.source)) for w in each.weights
            ),
        )
        for each in record.codegen
    )
    if record.program:
        parts = tuple(
            dataclasses.replace(part, names=tuple(names.get(name, name) for name in part.names))
            for part in record.program.parts
        )
        record.program = dataclasses.replace(record.program, parts=parts)
