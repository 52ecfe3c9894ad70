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
    """Sets `share_mutable_buffers` on the memory planner, and `emit_mutable_buffer_names`."""

    name = "share_state"
    changes = ("emit",)
    # The program's methods then share state as the model's do.
    exact = True

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        """Offered where each buffer has one name of its own, and no delegate holds it.

        ExecuTorch shares buffers by name, and cannot reach one inside a delegate.
        """
        apart = record.unshared_state()
        state = [each for each in record.constants if each.state is not None]
        names_are_clear = (
            len({each.name for each in state})
            == len({(each.name, each.state) for each in state})
            == len({each.state for each in state})
        )
        is_reachable = not any(each.partition for holders in apart for each in holders)
        # With a stored starting value, loading a method would reset the shared state.
        has_start = needs_starting_values(record) or InitBuffers.name in recipe.fixes
        if apart and names_are_clear and is_reachable and not has_start and _own_planner(recipe):
            yield cls()

    def apply(self, recipe: Recipe) -> Recipe:
        if (planner := _own_planner(recipe)) is None:
            raise WrongValue(
                "the fix share_state cannot change your own memory planner; "
                "set share_mutable_buffers on that planner"
            )
        plain = MemoryPlanningPass()
        own = ((name, getattr(planner, name)) for name in _PLANNER_SETTINGS)
        kept = {name: value for name, value in own if value != getattr(plain, name)}
        sharing = Call(MemoryPlanningPass, (), {**kept, "share_mutable_buffers": True})
        settings = {"memory_planning_pass": sharing, "emit_mutable_buffer_names": True}
        return dataclasses.replace(recipe, emit_settings=recipe.emit_settings | settings)


def _own_planner(recipe: Recipe) -> MemoryPlanningPass | None:
    """The recipe's memory planner; None unless it is a single plain `MemoryPlanningPass`."""
    config = recipe.backend_config and recipe.backend_config.value
    planner = config.memory_planning_pass if config else MemoryPlanningPass()
    return planner if type(planner) is MemoryPlanningPass else None
