"""`no_grad`: emits with gradients off, so that a buffer can take a value that requires grad."""

import dataclasses
from collections.abc import Iterator

from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


class NoGrad(Fix):
    """Calls `to_executorch` under `torch.no_grad()`."""

    name = "no_grad"
    exact = True
    changes = ("emit",)

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        if record.failure and record.failure.cause == "needs_no_grad":
            yield cls()

    def apply(self, recipe: Recipe) -> Recipe:
        return dataclasses.replace(recipe, emits_without_grad=True)
