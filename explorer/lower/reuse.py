"""Starts a lowering from an earlier one's edge graph, where a fresh one would give the same."""

from dataclasses import dataclass
from typing import Any

from explorer.backends.calls import evaluate
from explorer.capture import targets
from explorer.capture.keeping import would_decompose_alike
from explorer.capture.log_capture import silenced
from explorer.capture.observation import Observation
from explorer.recipe.recipe import Recipe


@dataclass(frozen=True)
class Checkpoint:
    """A lowering of `recipe`, as it stood before its first partitioner."""

    observation: Observation
    recipe: Recipe

    def serves(self, recipe: Recipe) -> bool:
        """Whether this edge graph is the one that `recipe` would give."""
        if _before_tagging(recipe) != _before_tagging(self.recipe):
            return False
        artefacts = self.observation.artefacts
        if not artefacts.requests or targets.DECOMPOSE_FOR_PARTITIONERS.problem():
            return False
        try:
            with silenced():
                lists = evaluate(recipe.entry_partitioners(list(artefacts.programs)))
                return all(
                    would_decompose_alike((r for r in artefacts.requests if r.turn == turn), each)
                    for partitioners in lists.values()
                    for turn, each in enumerate(partitioners)
                )
        except Exception:
            return False  # A fresh lowering meets the same error, and reports it in its place.

    def resumed(self, fresh: Observation) -> Observation:
        """An observation to use in place of `fresh`, with `export` and `decompose` done."""
        observation = self.observation.fork()
        observation.driver, observation.stages.progress = fresh.driver, fresh.stages.progress
        record = observation.record
        for name in ("created", "options", "fixes", "passes_to_skip", "idle_options"):
            setattr(record, name, getattr(fresh.record, name))
        for stage in {"export", "quantize", "decompose"} & record.stages.keys():
            record.change_stage(stage, seconds=0.0, reused=True)
        return observation


def _before_tagging(recipe: Recipe) -> tuple[Any, ...]:
    """All of a recipe that can change the edge graph, but for what its partitioners keep whole."""
    own_objects = (recipe.compile_config, recipe.transform_passes)
    return (
        [choice.backend.name for choice in recipe.choices],
        [each and id(each.value) for each in own_objects],
        recipe.modules,
        recipe.rewrites,
        recipe.quantizing,
        recipe.extra_passes,
    )
