"""Observes the lowerings of a user's own script, and completes each as `explore` would."""

import contextlib
import dataclasses

from explorer.arguments import Arguments, Settings
from explorer.backends import registry
from explorer.capture import exporting, failures
from explorer.capture.hooks import ONE_AT_A_TIME, observing
from explorer.capture.log_capture import silenced
from explorer.capture.observation import Driver, Observation
from explorer.capture.quantizing import QuantizeWatcher, SeenQuantization
from explorer.capture.stages import Progress, StageReporter
from explorer.capture.watcher import Watcher
from explorer.devices import machine
from explorer.errors import WrongValue
from explorer.fx.llm_ops import attention_in_plain_ops
from explorer.fx.model_state import generators_restored
from explorer.fx.programs import TensorCopies
from explorer.fx.quantized import is_quantized
from explorer.lower import observed
from explorer.pipeline import results
from explorer.pipeline.experiment import Experiment
from explorer.quantize.evaluation import Evaluation
from explorer.recipe.from_arguments import recipe_from
from explorer.recipe.from_calls import recipe_followed
from explorer.record.graph import Suggestion
from explorer.record.quantization import Quantization
from explorer.record.run import Record
from explorer.sources.eager import EagerModel
from explorer.sources.float_model import FloatModel
from explorer.sources.workload import Workload
from explorer.util import units

_STAGES_THAT_RUN_IT = ("verify", "benchmark")
_KEEP_INTEGERS = Suggestion(
    "Call `keep_integers` before `prepare_pt2e`, as `run.script()` does (tried: the model then "
    "calibrates and converts).",
    tried=True,
)


class _Script(Driver):
    """Notes which of the script's quantisations each lowering comes from."""

    def __init__(self, quantizations: QuantizeWatcher) -> None:
        self._quantizations = quantizations

    def exported(self, observation: Observation) -> None:
        programs = observation.artefacts.programs
        if any(is_quantized(program.graph_module) for program in programs.values()):
            observation.record.add_stage("quantize")
            with observing(observation.record, "quantize", "The float model"):
                observation.keep(quantized_by=self._quantizations.source_of(programs))


class _KeepingTensors(_Script):
    """Copies the weights and examples as a lowering starts, since the script may change them."""

    def __init__(self, quantizations: QuantizeWatcher) -> None:
        super().__init__(quantizations)
        self._copies = TensorCopies()

    def exported(self, observation: Observation) -> None:
        super().exported(observation)
        with observing(observation.record, "verify", "A copy of the weights"):
            self._copies.take(observation.artefacts.programs)

    def emitted(self, observation: Observation) -> None:
        artefacts, copies = observation.artefacts, self._copies
        if (edge := artefacts.edge) is None:
            return
        with observing(observation.record, "verify", "A copy of the weights"):
            observation.keep(
                programs=copies.put_in(artefacts.programs),
                delegated=copies.put_in_delegates(artefacts.delegated),
                edge=dataclasses.replace(edge, programs=copies.put_in(edge.programs)),
            )
            if changed := units.listing(sorted(set(copies.changed_weights(edge.programs)))):
                # A delegate may hold the earlier values, and the rest of the program the later.
                why = f"the script changed {changed} between to_edge and to_executorch"
                observation.stages.end("verify", why, "unavailable")


def start_watching(until: str) -> tuple[Watcher, QuantizeWatcher]:
    """Watch the script's lowerings and quantisations, until the caller closes the first watcher."""
    runs_it = until in _STAGES_THAT_RUN_IT
    quantizations = QuantizeWatcher(keeps_float=runs_it)

    def new_observation() -> Observation:
        driver = _KeepingTensors(quantizations) if runs_it else _Script(quantizations)
        return Observation(StageReporter(machine.new_record("model")), driver)

    with ONE_AT_A_TIME:
        watcher = Watcher(new_observation, registry).__enter__()
        exporting.install(watcher)
        quantizations.install(watcher)
    return watcher, quantizations


def failed_calibration(seen: SeenQuantization, settings: Settings) -> Record:
    """The record of a script that failed as it calibrated. Its float model is quantised again."""
    assert seen.error is not None
    record = machine.new_record("model")
    if seen.in_float is not None:
        with silenced(), contextlib.suppress(WrongValue):
            recipe = recipe_from(Arguments(None, quantize=seen.quantizer))
            workload = Workload(seen.in_float, *seen.call)
            record = Experiment(workload, settings).run(recipe, "quantize")
    record.add_stage("quantize")
    failure = failures.describe(record, "quantize", "calibration", seen.error)
    if record.quantization and (sites := record.quantization.kept_integers):
        lead = (
            f"{seen.scheme} makes a float of the number in the integer arithmetic at "
            f"{sites[0].describe()}, so the result no longer serves as an index."
        )
        failure = failure.restated(lead, "dtypes", _KEEP_INTEGERS)
        failure = dataclasses.replace(failure, file=sites[0].file, line=sites[0].line)
        record.tried_fixes["keep_integers"] = "cures"
    # What that run measured is not of the script's own model.
    record.quantization = None
    record.revise_failure(record.failure or failure)
    return record


def finish(observation: Observation, settings: Settings, until: str, progress: Progress) -> None:
    """Verify, time and diagnose one watched lowering, as far as `until`."""
    record, artefacts = observation.record, observation.artefacts
    observation.stages.progress = progress
    last = "emit" if record.stage("verify").reached else until
    with ONE_AT_A_TIME, generators_restored(), observed.ending_in_the_record(observation):
        workload = Workload(dict(artefacts.programs))
        recipe = recipe_followed(artefacts.calls, list(artefacts.programs))
        recipe = dataclasses.replace(recipe, shortcuts=settings.shortcuts)
        workload.step_as_a_runner(recipe.constant_methods)
        record.title, record.options = workload.title, recipe.options_shown()
        if "quantize" in record.stages:
            measuring = observation.stages.working("quantize", "measuring the layers")
            with measuring, attention_in_plain_ops():
                _evaluate(observation, workload, settings, runs_it=last in _STAGES_THAT_RUN_IT)
        with results.open_device(settings) as device:
            results.add_results(observation, recipe, workload, settings, device, last)


def _evaluate(
    observation: Observation, workload: Workload, settings: Settings, *, runs_it: bool
) -> None:
    seen = observation.artefacts.quantized_by
    known = Quantization(scheme=seen.scheme, batches=seen.batches) if seen else Quantization()
    if seen and seen.in_float is not None and runs_it and len(workload.programs) == 1:
        in_float = FloatModel(seen.in_float, {}, workload.inputs)
        # The script may have quantised a part of what it then exported.
        with contextlib.suppress(WrongValue):
            in_float.check_against(EagerModel(None, workload.programs))
            workload.reference = in_float
    # With no samples seen, the script may still have calibrated a copy of the prepared model.
    samples = seen.samples if seen and seen.samples else None
    evaluation = Evaluation(observation, workload, settings, workload.reference)
    evaluation.run(known, calibration=samples, runs_it=runs_it)
