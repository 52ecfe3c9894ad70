"""`keep_float:MODULE`: leaves a module unquantised, or several that are joined by commas."""

import dataclasses
from collections.abc import Iterator

from explorer.errors import WrongValue
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


class KeepFloat(Fix):
    """Adds modules to those that the recipe's quantisation leaves in float."""

    name, example = "keep_float", "encoder.layer.0"
    exact = False
    changes = ("quantisation",)

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        if recipe.quantizing and record.quantization:
            yield from (cls(",".join(each.modules)) for each in record.quantization.recoveries)

    def apply(self, recipe: Recipe) -> Recipe:
        if recipe.quantizing is None:
            raise WrongValue("the fix keep_float needs quantize= and the unquantised model")
        modules = filter(None, (each.strip() for each in self.argument.split(",")))
        kept = tuple(dict.fromkeys((*recipe.quantizing.kept_float, *modules)))
        return dataclasses.replace(
            recipe, quantizing=dataclasses.replace(recipe.quantizing, kept_float=kept)
        )
