"""`keep_dims`: reduces with `keepdim=True`, and drops the reduced axes afterwards."""

from typing import Any

from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import Node

from explorer.fx import marks
from explorer.recipe.fixes.fix import Rewrite, RewriteFix
from explorer.record.run import Record


class KeepDims(Rewrite):
    """Gives each `mean`, `sum`, `amax` and `amin` `keepdim=True`, and then drops those axes."""

    def fits(self, node: Node) -> bool:
        aten = exir_ops.edge.aten
        if node.target not in (
            aten.mean.dim,
            aten.sum.dim_IntList,
            aten.amax.default,
            aten.amin.default,
        ):
            return False
        has_axes = bool(node.args[1:] and node.args[1]) and node.meta["val"].dim() > 0
        return has_axes and not any(node.args[2:3]) and not any(node.kwargs.values())

    def replacement(self, node: Node) -> Node:
        kept = self.add(node, node.target, *node.args[:2], True)
        shape = list(node.meta["val"].shape)
        if all(isinstance(size, int) for size in shape):
            return self.add(node, exir_ops.edge.aten.view_copy.default, kept, shape)
        axes: Any = node.args[1]
        return self.add(node, exir_ops.edge.aten.squeeze_copy.dims, kept, axes)


class KeepDimsFix(RewriteFix):
    """Runs `KeepDims` on the edge graph."""

    name, rewrite = "keep_dims", KeepDims
    exact = True
    advice = "The fix reduces with `keepdim=True`, and drops the reduced axes afterwards."

    def fits(self, node: Node, record: Record) -> bool:
        """Whether the rewrite fits this op, and a partitioner declined it over `keepdim`."""
        own = (each for each in record.refusals if each.op_id == marks.op_id(node))
        return super().fits(node, record) and any("keepdim" in r.words + r.values for r in own)
