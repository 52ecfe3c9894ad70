"""`fold_constants`: computes at export time whatever depends on no input."""

import dataclasses
from collections.abc import Iterator

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.passes.constant_prop_pass import constant_prop_pass
from torch.export import ExportedProgram

from explorer.backends.calls import Call
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


class FoldConstants(ExportedProgramPassBase):
    """Computes at export time whatever depends on no input."""

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        return ExportedProgramPassResult(constant_prop_pass(exported_program), True)


class FoldConstantsFix(Fix):
    name = "fold_constants"

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        if any(op.constant for op in record.ops):
            yield cls()

    def apply(self, recipe: Recipe) -> Recipe:
        passes = (*recipe.extra_passes, Call(FoldConstants, pasted=True))
        return dataclasses.replace(recipe, extra_passes=passes)
