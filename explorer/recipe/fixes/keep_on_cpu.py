"""`keep_on_cpu:OP`: keeps every op of one kind away from the delegates."""

import dataclasses
from collections.abc import Iterator

from explorer.backends import registry
from explorer.backends.options import edge_op
from explorer.errors import WrongValue
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import BackendChoice, Recipe
from explorer.record.run import Record


class KeepOnCpu(Fix):
    name, example = "keep_on_cpu", "aten.relu.default"

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        """For the op at which the run failed, if a backend that can leave it had it."""
        failure = record.failure
        if failure is None or failure.op_id is None or not _is_edge_op(op := failure.op or ""):
            return
        able = {backend.name for backend in recipe.backends if backend.can_keep_on_cpu}
        holders = {p.backend for p in record.partitions if failure.op_id in p.op_ids}
        if holders & able or (able and failure.cause == "kept_not_delegated"):
            yield cls(op)

    def apply(self, recipe: Recipe) -> Recipe:
        edge_op(self.argument)
        if not any(backend.can_keep_on_cpu for backend in recipe.backends):
            able = (name for name, each in registry.installed().items() if each.can_keep_on_cpu)
            raise WrongValue(f"the fix keep_on_cpu needs one of the backends {', '.join(able)}")
        return dataclasses.replace(recipe, choices=tuple(map(self._narrowed, recipe.choices)))

    def _narrowed(self, choice: BackendChoice) -> BackendChoice:
        if not choice.backend.can_keep_on_cpu:
            return choice
        return dataclasses.replace(choice, kept_on_cpu=(*choice.kept_on_cpu, self.argument))


def _is_edge_op(name: str) -> bool:
    """A control-flow op or an operator on sizes is not, and no blocklist can name one."""
    try:
        edge_op(name)
    except WrongValue:
        return False
    return True
