"""Observes the lowerings of a user's own script, and finishes each as one of ours would be."""

from explorer.backends import registry
from explorer.capture import helper_frames
from explorer.capture.observation import Driver, Observation
from explorer.capture.stages import Progress, StageReporter
from explorer.capture.watcher import Watcher
from explorer.measure import machine
from explorer.pipeline import driving, finishing
from explorer.pipeline.settings import Settings
from explorer.pipeline.workload import Workload
from explorer.recipe.from_calls import recipe_followed


def start_watching() -> Watcher:
    """A watcher that is already installed. The caller closes it."""

    def new_observation() -> Observation:
        return Observation(StageReporter(machine.new_record("model")), Driver())

    watcher = Watcher(new_observation, registry).__enter__()
    helper_frames.install(watcher)
    return watcher


def finish(observation: Observation, settings: Settings, until: str, progress: Progress) -> None:
    record, artefacts = observation.record, observation.artefacts
    observation.stages.progress = progress
    with driving.ending_in_the_record(observation):
        workload = Workload(dict(artefacts.programs))
        recipe = recipe_followed(artefacts.calls, list(artefacts.programs))
        record.title, record.options = workload.title, recipe.options_shown()
        finishing.finish(observation, recipe, workload, settings, until)
