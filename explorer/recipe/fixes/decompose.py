"""`decompose:OP`: writes an op with simpler ones, for a runtime that has no kernel for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from explorer.errors import WrongValue
from explorer.recipe.decompositions import BY_HAND
from explorer.recipe.editing import called_ops, without_views
from explorer.recipe.fixes.fix import OpsFix, aten_op
from explorer.recipe.fixes.fold_constants import FoldConstantsFix
from explorer.recipe.recipe import Recipe
from explorer.recipe.reexport import with_guards_of


def known_decomposition(op: Any) -> Callable[..., Any] | None:
    """An op's entry in export's table of decompositions, or else in torch's or Inductor's."""
    from torch._inductor.decomposition import decompositions

    tables = (torch.export.default_decompositions(), torch._decomp.decomposition_table)
    return next((table[op] for table in (*tables, decompositions) if op in table), None)


def decompose(program: ExportedProgram, table: dict[Any, Any]) -> ExportedProgram:
    """Write each op of `table` with other ops: by its function, or for None by torch's own."""
    result = without_views(program)
    # The model's other ops stay whole, for quantisers and partitioners to recognise.
    whole, core = called_ops(result), torch.export.default_decompositions()
    inner = {op: function for op, function in core.items() if op not in whole}
    given = {op: function or known_decomposition(op) for op, function in table.items()}
    result = result.run_decompositions(inner | given)
    # torch's decompositions may end in `prims` ops, each of which knows its ATen form.
    if prims := {op: op.impl_aten for op in called_ops(result) if hasattr(op, "impl_aten")}:
        result = result.run_decompositions(prims)
    return with_guards_of(program, result)


def can_decompose(name: str) -> bool:
    """Whether there is a decomposition for the op of this name."""
    return name in BY_HAND or bool(name.startswith("aten.") and known_decomposition(aten_op(name)))


def table_for(names: list[str]) -> dict[Any, Any]:
    """The `table` of `decompose` for these ops."""
    return {aten_op(name): BY_HAND.get(name) for name in names}


class Decompose(OpsFix):
    """Runs `decompose`."""

    name, rewrite = "decompose", decompose
    exact = True

    def keywords(self) -> dict[str, Any]:
        table = table_for(self.op_names)
        if unknown := [name for name in self.op_names if not can_decompose(name)]:
            raise WrongValue(f"there is no decomposition for {unknown[0]}")
        return {"table": table}

    def apply(self, recipe: Recipe) -> Recipe:
        recipe = super().apply(recipe)
        # A delegate takes a convolution only if its weight is stored in the shape that it reads.
        has_convolution = "aten.convolution.default" in self.op_names
        return FoldConstantsFix().apply(recipe) if has_convolution else recipe
