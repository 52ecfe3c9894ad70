"""`fold_constants`: computes at export time whatever depends on no input."""

import dataclasses
from collections.abc import Iterator

import torch
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.passes.constant_prop_pass import constant_prop_pass
from torch.export import ExportedProgram

from explorer.backends.calls import Call
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import Recipe
from explorer.recipe.shared_state import declare_written, undeclare_written
from explorer.record.run import Record


class FoldConstants(ExportedProgramPassBase):
    """Computes at export time whatever depends on no input."""

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        """Run `constant_prop_pass`, leaving alone the buffers that another method writes to."""
        from executorch.exir.passes.constant_prop_pass import _DEFAULT_SKIP_TARGETS

        full, skipped = exir_ops.edge.aten.full.default, set(_DEFAULT_SKIP_TARGETS)
        fills = [node for node in exported_program.graph.nodes if node.target == full]
        # By default `full` is not folded, since a large one would enlarge the file.
        if all(isinstance(n := node.meta["val"].numel(), int) and n <= 2**20 for node in fills):
            skipped.discard(full)
        for node in exported_program.graph.nodes:
            # A memory format stops an op from being folded, and this one is the default anyway.
            if node.kwargs.get("memory_format") == torch.preserve_format:
                node.update_kwarg("memory_format", None)
        shared = declare_written(exported_program)
        folded = constant_prop_pass(exported_program, skipped)
        undeclare_written(folded, shared)
        return ExportedProgramPassResult(folded, True)


class FoldConstantsFix(Fix):
    """Runs `FoldConstants` on the edge graph."""

    name = "fold_constants"
    exact = only_removes_work = True
    changes = ("edge graph",)
    # After the other rewrites, so as to fold what they leave.
    order = 1

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        if any(op.constant for op in record.ops):
            yield cls()

    def removed_ops(self, record: Record) -> set[int]:
        return {op.id for op in record.ops if op.constant and not op.converts}

    def apply(self, recipe: Recipe) -> Recipe:
        passes = (*recipe.extra_passes, Call(FoldConstants, pasted=True))
        return dataclasses.replace(recipe, extra_passes=passes, folds=True)
