"""Starts a lowering from an earlier one's edge graph, where a fresh one would give the same."""

from dataclasses import dataclass, replace
from typing import Any

from torch.utils import _pytree as pytree

from explorer.backends.calls import UserObject, evaluate
from explorer.capture import targets
from explorer.capture.keeping import would_decompose_alike
from explorer.capture.log_capture import silenced
from explorer.capture.observation import Observation
from explorer.recipe.recipe import Recipe


@dataclass(frozen=True)
class Checkpoint:
    """A lowering of `recipe`, as it stood before its transform passes or its first partitioner."""

    observation: Observation
    recipe: Recipe

    def serves(self, recipe: Recipe) -> bool:
        """Whether this edge graph is the one that `recipe` would give."""
        artefacts = self.observation.artefacts
        if self._key_so_far(recipe) != self._key_so_far(self.recipe):
            return False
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

    def _key_so_far(self, recipe: Recipe) -> dict[str, Any]:
        """All of a recipe that has had its effect by this checkpoint."""
        artefacts = self.observation.artefacts
        if artefacts.edge:
            return _key(recipe)
        # The passes are still to come. Before them, folding only marks state that methods share.
        folds = recipe.folds and len(artefacts.programs) > 1
        return _key(replace(recipe, extra_passes=(), folds=folds))


def _key(recipe: Recipe) -> dict[str, Any]:
    """All of a recipe that can change the edge graph, but for the ops its partitioners keep whole.

    A new field of `Recipe` is part of the key unless it is marked otherwise there.
    """
    key = {name: _comparable(value) for name, value in recipe.edge_graph_fields().items()}
    # Options reach the edge graph only through the ops kept whole, which `serves` asks about.
    return key | {"choices": [choice.backend.name for choice in recipe.choices]}


def _comparable(value: Any) -> Any:
    """The value with each object of the user's as its `id`, since `==` fails on tensors."""
    if isinstance(value, UserObject):
        return value.name, pytree.tree_map(id, value.value)
    return tuple(map(_comparable, value)) if isinstance(value, tuple) else value
