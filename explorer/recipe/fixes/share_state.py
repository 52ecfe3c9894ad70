"""`share_state`: gives the methods one copy of each buffer that any of them writes to."""

import dataclasses
from collections.abc import Iterator

from executorch.exir.passes import MemoryPlanningPass

from explorer.backends.calls import Call
from explorer.errors import WrongValue
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.fixes.init_buffers import InitBuffers, needs_starting_values
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record

_PLANNER_SETTINGS = ("alloc_graph_input", "alloc_graph_output", "alignment")


class ShareState(Fix):
    name = "share_state"

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        """Upstream shares by name, and cannot reach a buffer that a delegate has taken."""
        apart = record.unshared_state()
        state = [each for each in record.constants if each.state is not None]
        names_are_clear = (
            len({each.name for each in state})
            == len({(each.name, each.state) for each in state})
            == len({each.state for each in state})
        )
        is_reachable = not any(each.partition for holders in apart for each in holders)
        # Loading a method would set the shared state back to a start that is stored.
        has_start = needs_starting_values(record) or InitBuffers.name in recipe.fixes
        if apart and names_are_clear and is_reachable and not has_start and _own_planner(recipe):
            yield cls()

    def apply(self, recipe: Recipe) -> Recipe:
        if (planner := _own_planner(recipe)) is None:
            raise WrongValue("with your own memory planner, set share_mutable_buffers on it")
        plain = MemoryPlanningPass()
        own = ((name, getattr(planner, name)) for name in _PLANNER_SETTINGS)
        kept = {name: value for name, value in own if value != getattr(plain, name)}
        sharing = Call(MemoryPlanningPass, (), {**kept, "share_mutable_buffers": True})
        settings = {"memory_planning_pass": sharing, "emit_mutable_buffer_names": True}
        return dataclasses.replace(recipe, emit_settings=recipe.emit_settings | settings)


def _own_planner(recipe: Recipe) -> MemoryPlanningPass | None:
    """None for one of another class, or one for each method."""
    config = recipe.backend_config and recipe.backend_config.value
    planner = config.memory_planning_pass if config else MemoryPlanningPass()
    return planner if type(planner) is MemoryPlanningPass else None
