"""Observes the lowerings of a user's own script, and finishes each as one of ours would be."""

import dataclasses

from explorer.backends import registry
from explorer.capture import helper_frames
from explorer.capture.hooks import ONE_AT_A_TIME, observing
from explorer.capture.observation import Driver, Observation
from explorer.capture.stages import Progress, StageReporter
from explorer.capture.watcher import Watcher
from explorer.fx.model_state import generators_restored
from explorer.fx.tensor_copies import TensorCopies
from explorer.measure import machine
from explorer.pipeline import driving, finishing
from explorer.pipeline.settings import Settings
from explorer.pipeline.workload import Workload
from explorer.recipe.from_calls import recipe_followed
from explorer.record import units

_STAGES_THAT_RUN_IT = ("verify", "benchmark")


class _KeepingTensors(Driver):
    """Copies the weights and examples as a lowering starts, since the script may change them."""

    def __init__(self) -> None:
        self._copies = TensorCopies()

    def exported(self, observation: Observation) -> None:
        with observing(observation.record, "verify", "A copy of the weights"):
            self._copies.take(observation.artefacts.programs)

    def emitted(self, observation: Observation) -> None:
        artefacts, copies = observation.artefacts, self._copies
        if (edge := artefacts.edge) is None:
            return
        with observing(observation.record, "verify", "A copy of the weights"):
            observation.keep(
                programs=copies.put_in(artefacts.programs),
                edge=dataclasses.replace(edge, programs=copies.put_in(edge.programs)),
            )
            if changed := units.listing(sorted(set(copies.changed_weights(edge.programs)))):
                # A delegate may hold the earlier values, and the rest of the program the later.
                why = f"the script changed {changed} between to_edge and to_executorch"
                observation.stages.end("verify", why, "unavailable")


def start_watching(until: str) -> Watcher:
    """A watcher that is already installed. The caller closes it."""

    def new_observation() -> Observation:
        driver = _KeepingTensors() if until in _STAGES_THAT_RUN_IT else Driver()
        return Observation(StageReporter(machine.new_record("model")), driver)

    with ONE_AT_A_TIME:
        watcher = Watcher(new_observation, registry).__enter__()
        helper_frames.install(watcher)
    return watcher


def finish(observation: Observation, settings: Settings, until: str, progress: Progress) -> None:
    record, artefacts = observation.record, observation.artefacts
    observation.stages.progress = progress
    last = "emit" if record.stage("verify").reached else until
    with ONE_AT_A_TIME, generators_restored(), driving.ending_in_the_record(observation):
        workload = Workload(dict(artefacts.programs))
        recipe = recipe_followed(artefacts.calls, list(artefacts.programs))
        record.title, record.options = workload.title, recipe.options_shown()
        finishing.finish(observation, recipe, workload, settings, last)
