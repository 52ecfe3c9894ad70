"""`store_once`: removes the two usual causes of a weight that the file holds twice."""

import dataclasses
from typing import Any

import torch
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.passes.remove_unused_parameters_pass import remove_unused_parameters_pass
from torch.export import ExportedProgram
from torch.fx import Node

from explorer.backends.calls import Call
from explorer.fx import marks
from explorer.recipe.fixes.fix import Rewrite, RewriteFix
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


class TiedHeadAsProduct(Rewrite):
    """Writes a `linear` whose weight an embedding reads too as `mm(weight, x.T).T`.

    XNNPACK takes no product with its stored matrix on the left. ExecuTorch's own kernel then reads
    the embedding's copy.
    """

    def fits(self, node: Node) -> bool:
        aten, args = exir_ops.edge.aten, node.all_input_nodes
        if node.target != aten.linear.default or args[1].op != "placeholder":
            return False
        is_tied = any(user.target == aten.embedding.default for user in args[1].users)
        return is_tied and node.meta["val"].dtype == torch.float32

    def replacement(self, node: Node) -> Node:
        aten, args = exir_ops.edge.aten, node.all_input_nodes
        rows = self.add(node, aten.view_copy.default, args[0], [-1, args[1].meta["val"].size(1)])
        columns = self.add(node, aten.permute_copy.default, rows, [1, 0])
        product = self.add(node, aten.mm.default, args[1], columns)
        shape: list[Any] = [
            size
            if isinstance(size, int)
            else self.add(node, torch.ops.aten.sym_size.int, args[0], axis)
            for axis, size in enumerate(node.meta["val"].shape)
        ]
        result = self.add(node, aten.permute_copy.default, product, [1, 0])
        result = self.add(node, aten.view_copy.default, result, shape)
        return self.add(node, aten.add.Tensor, result, args[2]) if args[2:] else result


class DropUnreadWeights(ExportedProgramPassBase):
    """Removes the weights that only dead code read, of which ExecuTorch would store a copy."""

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        """Run `remove_unused_parameters_pass` again, now that the dead code is gone."""
        return ExportedProgramPassResult(remove_unused_parameters_pass(exported_program), True)


class StoreOnce(RewriteFix):
    """Runs `TiedHeadAsProduct` and `DropUnreadWeights` on the edge graph."""

    name = "store_once"
    exact = True
    rewrite = TiedHeadAsProduct
    advice = (
        "The fix runs the head on ExecuTorch's own kernel, from the embedding's copy. That kernel "
        "may be slower."
    )

    def fits(self, node: Node, record: Record) -> bool:
        """Whether this op is a tied head, or has a weight that another method holds unread."""
        unread = {
            each.name for each in record.constants if each.kind == "parameter" and not each.op_ids
        }
        own = (each.name for each in record.constants if marks.op_id(node) in each.op_ids)
        return super().fits(node, record) or not unread.isdisjoint(own)

    def advice_for(self, node: Node) -> str:
        is_head = self.rewrite().fits(node)
        return self.advice if is_head else "The fix drops it from the methods that do not read it."

    def apply(self, recipe: Recipe) -> Recipe:
        passes = (*super().apply(recipe).extra_passes, Call(DropUnreadWeights, pasted=True))
        return dataclasses.replace(recipe, extra_passes=passes)

    def works_on(self, record: Record) -> set[int]:
        """The delegated ops that read a weight which the file holds twice."""
        parts = record.program.parts if record.program else ()
        repeated = {part.same_as for part in parts}
        copies = (e for at, e in enumerate(parts) if e.same_as is not None or at in repeated)
        return {op_id for each in copies for op_id in each.op_ids} - super().works_on(record)
