"""Runs a model, and then reduces its failure to a script that reproduces it."""

from explorer.arguments import Settings
from explorer.capture.hooks import ONE_AT_A_TIME
from explorer.capture.stages import Progress
from explorer.diagnose.reduction import why_not_reducible
from explorer.diagnose.reproducer import Reproducer, reproduce
from explorer.fx.model_state import generators_restored
from explorer.lower import observed
from explorer.measure.harness import Harness
from explorer.pipeline.experiment import Experiment
from explorer.pipeline.results import case_of
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record
from explorer.sources.workload import Workload


def run(
    experiment: Experiment, recipe: Recipe, until: str, progress: Progress
) -> tuple[Record, Reproducer | str]:
    """Return the whole model's record, with the reproducer or the reason that there is none."""
    workload, settings = experiment.workload, experiment.settings

    def explore(workload: Workload, recipe: Recipe, until: str, settings: Settings) -> Record:
        small = Experiment(workload, settings)
        small.device = experiment.device
        return small.run(recipe, until)

    with experiment.on_its_device() as device:
        observation = experiment.observe(recipe, until, progress)
        record, found = observation.record, None
        if why := "it was interrupted" if record.interrupted else why_not_reducible(record):
            return record, why
        with (
            ONE_AT_A_TIME,
            generators_restored(),
            observed.ending_in_the_record(observation),
            Harness(observation, recipe, workload, settings, device) as harness,
        ):
            found = reproduce(case_of(harness), explore)
    return record, found or _why_none_was_found(record)


def _why_none_was_found(record: Record) -> str:
    if record.interrupted:
        return "it was interrupted"
    if record.gaps:
        return str(record.gaps[-1])
    if record.reduction and not record.reduction.finished:
        return "`search_seconds` ran out before the failure was found again"
    return "the failure did not come back when the graph was written out as plain torch calls"
