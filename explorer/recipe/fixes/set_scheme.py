"""`quantize:SCHEME`: quantises by a named scheme, in place of any other."""

import dataclasses
from collections.abc import Iterator

from explorer.recipe import quantizing
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


class SetScheme(Fix):
    """Replaces the recipe's quantisation, keeping what other fixes left in float or added."""

    name, example = "quantize", "int8_dynamic"
    exact = False
    changes = ("quantisation",)

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        """The schemes that a backend advised: in place of the run's, or for a float model."""
        advised = [each.suggestion for each in record.refusals if not record.quantization]
        if recipe.quantizing and record.quantization:
            advised = [e.objection.suggestion for e in record.quantization.layers if e.objection]
        for fix in dict.fromkeys(each.fix for each in advised if each and each.fix):
            scheme = fix.removeprefix(f"{cls.name}:")
            if any(scheme in backend.schemes for backend in recipe.backends):
                yield cls(scheme)

    def apply(self, recipe: Recipe) -> Recipe:
        scheme = quantizing.chosen(self.argument, recipe.choices)
        assert scheme is not None
        if old := recipe.quantizing:
            scheme = dataclasses.replace(
                scheme, kept_float=old.kept_float, embeddings=old.embeddings
            )
        return recipe.quantized_by(scheme)
