"""`decompose:OP`: writes an op with simpler ones, for a runtime that has no kernel for it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from explorer.backends.options import edge_op
from explorer.errors import WrongValue
from explorer.fx.nodes import aten_target
from explorer.recipe.decompositions import BY_HAND
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.fixes.fold_constants import FoldConstantsFix
from explorer.recipe.recipe import Recipe
from explorer.recipe.reexport import called_ops, with_guards_of, without_views
from explorer.record.run import Record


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
    return name in BY_HAND or bool(name.startswith("aten.") and known_decomposition(_op(name)))


def table_for(names: list[str]) -> dict[Any, Any]:
    """The `table` of `decompose` for these ops."""
    return {_op(name): BY_HAND.get(name) for name in names}


def _op(name: str) -> Any:
    return aten_target(edge_op(name))


class Decompose(Fix):
    """Runs `decompose` on the exported graph. Ops are joined by commas, as in `sort,median.dim`."""

    name = "decompose"
    exact = True
    changes = ("exported graph",)
    example = "median.dim"

    @classmethod
    def of(cls, names: list[str]) -> "Decompose":
        """The fix for these ops, in its short spelling."""
        return cls(",".join(each.removeprefix("aten.").removesuffix(".default") for each in names))

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        """Offered only once it has been tried on the run's failure, and has removed it."""
        return cls.that_helped(record)

    def apply(self, recipe: Recipe) -> Recipe:
        given = (each.strip().removeprefix("aten.") for each in self.argument.split(","))
        names = [f"aten.{each}" + ".default" * ("." not in each) for each in given]
        table = table_for(names)
        if unknown := [name for name in names if not can_decompose(name)]:
            raise WrongValue(f"there is no decomposition for {unknown[0]}")
        rewrites = (*recipe.rewrites, functools.partial(decompose, table=table))
        recipe = dataclasses.replace(recipe, rewrites=rewrites)
        # A delegate takes a convolution only if its weight is stored in the shape that it reads.
        return FoldConstantsFix().apply(recipe) if "aten.convolution.default" in names else recipe
