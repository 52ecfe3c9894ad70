"""`fuse_quantization`: fuses quantised ops that no delegate took, and loads their kernels."""

import dataclasses
from collections.abc import Iterator

from explorer.recipe.fixes.fix import Fix, undelegated_ops
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record

# The kernels' library links against the runtime's, which must be loaded first.
_MODULES = ("executorch.extension.pybindings.portable_lib", "executorch.kernels.quantized")


class FuseQuantization(Fix):
    name = "fuse_quantization"

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        if any(op.quantisation for op in undelegated_ops(record)):
            yield cls()

    def apply(self, recipe: Recipe) -> Recipe:
        settings = {**recipe.emit_settings, "do_quant_fusion_and_const_prop": True}
        return dataclasses.replace(
            recipe, emit_settings=settings, modules=(*recipe.modules, *_MODULES)
        )
