"""`quantize_embeddings`: stores a quantised model's embeddings as int8."""

import dataclasses
from collections.abc import Iterator

from explorer.errors import WrongValue
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.fixes.fuse_quantization import FuseQuantization
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


class QuantizeEmbeddings(Fix):
    """Adds embeddings to what the recipe quantises, and applies `fuse_quantization`."""

    name = "quantize_embeddings"
    exact = False
    changes = ("quantisation", "edge graph", "emit")

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        layers = record.quantization.layers if record.quantization and recipe.quantizing else ()
        in_float = (each for each in layers if not (each.quantized or each.kept_float))
        if any(record.aten[each.aten_ids[0]].op == "aten.embedding.default" for each in in_float):
            yield cls()

    def apply(self, recipe: Recipe) -> Recipe:
        if recipe.quantizing is None:
            raise WrongValue(
                "the fix quantize_embeddings needs quantize= and the unquantised model"
            )
        quantizing = dataclasses.replace(recipe.quantizing, embeddings=True)
        # Unfused, each call would dequantise the whole table.
        return FuseQuantization().apply(dataclasses.replace(recipe, quantizing=quantizing))
