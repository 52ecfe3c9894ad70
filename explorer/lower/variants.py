"""Lowers a variant of a run's program, unobserved, for an experiment or a further timing."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from explorer.backends.calls import UserObject
from explorer.capture.observation import Artefacts, Edge
from explorer.capture.watcher import Watcher
from explorer.fx.programs import Programs
from explorer.lower import lowering, shortcuts
from explorer.recipe import fixes
from explorer.recipe.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Variant:
    """How a program for an experiment differs from the run's own.

    Attributes:
        edge: Edge programs that go through the rest of the recipe, in place of the run's.
        delegated: False keeps the same programs, passes and configs, and uses no partitioner.
        stores_state: Whether the file holds the buffers' starting values.
    """

    edge: Programs | None = None
    delegated: bool = True
    stores_state: bool = False


AS_EMITTED, UNDELEGATED = Variant(), Variant(delegated=False)


class DidNotLower(Exception):
    """A variant could not be lowered, which says nothing about the run's own program."""


def emit_variant(variant: Variant, recipe: Recipe, artefacts: Artefacts) -> Any:
    """Lower a variant to an `ExecutorchProgramManager`."""
    edge = artefacts.observed_edge
    # A variant may hold ops that only a delegate would have taken away.
    unchecked = dataclasses.replace(edge.compile_config, _check_ir_validity=False)
    if not variant.delegated:
        config = UserObject("compile_config", unchecked)
        recipe = dataclasses.replace(recipe.without_delegates(), compile_config=config)
    if variant.stores_state:
        recipe = fixes.applied(recipe, ["init_buffers"])
    with Watcher.unobserved(), shortcuts.in_lowering(recipe), lowering.in_contexts(recipe):
        arguments = lowering.entry_arguments(recipe, list(variant.edge or artefacts.programs))
        if variant.edge is None:
            manager = lowering.lower(recipe, artefacts.programs, arguments)
        else:
            start = Edge(variant.edge, unchecked, edge.constant_methods)
            manager = lowering.lower_from_edge(recipe, start, arguments)
        return lowering.emit(recipe, manager)
