"""A model's run, and then the reproducer of its failure."""

from explorer.capture.hooks import ONE_AT_A_TIME
from explorer.capture.stages import Progress
from explorer.fx.model_state import generators_restored
from explorer.pipeline import driving
from explorer.pipeline.children import Children
from explorer.pipeline.experiment import Experiment
from explorer.pipeline.harness import Harness
from explorer.pipeline.reducing.reproducer import Reproducer, reproduce
from explorer.pipeline.reducing.search import why_not_reducible
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


def run(
    experiment: Experiment, recipe: Recipe, until: str, progress: Progress
) -> tuple[Record, Reproducer | str]:
    """The whole model's record; and the reproducer, or why there is none."""
    workload, settings = experiment.workload, experiment.settings
    with Children(settings.timeout) as experiment.children:
        observation = experiment.observe(recipe, until, progress)
        record, found = observation.record, None
        if why := "it was interrupted" if record.interrupted else why_not_reducible(record):
            return record, why
        with (
            ONE_AT_A_TIME,
            generators_restored(),
            driving.ending_in_the_record(observation),
            Harness(observation, recipe, workload, settings, experiment.children) as harness,
        ):
            found = reproduce(harness)
    return record, found or _why_none_was_found(record)


def _why_none_was_found(record: Record) -> str:
    if record.interrupted:
        return "it was interrupted"
    if record.gaps:
        return str(record.gaps[-1])
    if record.reduction and not record.reduction.finished:
        return "`search_seconds` ran out before the failure was found again"
    return "the failure did not come back when the graph was written out as plain torch calls"
