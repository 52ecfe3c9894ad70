"""`fuse_quantization`: fuses non-delegated quantised ops, and loads their kernels."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.pass_base import ExportPass

from explorer.backends.calls import Call
from explorer.recipe.fixes.fix import Fix, undelegated_ops
from explorer.recipe.recipe import QUANTIZED_KERNELS, Recipe
from explorer.record.run import Record


class DropPaddingIndex(ExportPass):
    """Drops each embedding's `padding_idx`, which matters only in training and stops fusion."""

    def call_operator(self, op: Any, args: Any, kwargs: Any, meta: Any) -> Any:
        """Keep only an embedding's table and indices."""
        if op == exir_ops.edge.aten.embedding.default:
            args, kwargs = args[:2], {}
        return super().call_operator(op, args, kwargs, meta)


class FuseQuantization(Fix):
    """Sets `do_quant_fusion_and_const_prop`, and imports ExecuTorch's quantised kernels."""

    name = "fuse_quantization"
    changes = ("edge graph", "emit")
    # The fused kernels compute what the quantised graph already does.
    exact = True

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        is_on = "do_quant_fusion_and_const_prop" in recipe.emit_settings
        if not is_on and any(op.quantisation for op in undelegated_ops(record)):
            yield cls()

    def apply(self, recipe: Recipe) -> Recipe:
        settings = {**recipe.emit_settings, "do_quant_fusion_and_const_prop": True}
        return dataclasses.replace(
            recipe,
            emit_settings=settings,
            folds=True,
            extra_passes=(*recipe.extra_passes, Call(DropPaddingIndex, pasted=True)),
            modules=(*recipe.modules, *QUANTIZED_KERNELS),
        )
