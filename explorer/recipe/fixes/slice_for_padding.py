"""`slice_for_padding`: replaces padding by a negative amount with a slice."""

from typing import Any

from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import Node

from explorer.recipe.fixes.fix import Rewrite, RewriteFix


class SliceForPadding(Rewrite):
    """Replaces the negative amounts of a constant padding with slices."""

    def fits(self, node: Node) -> bool:
        if node.target != exir_ops.edge.aten.constant_pad_nd.default:
            return False
        amounts: Any = node.args[1]
        return all(isinstance(each, int) for each in amounts) and min(amounts, default=0) < 0

    def replacement(self, node: Node) -> Node:
        """Pad first and slice afterwards, since a slice may reach into the other side's padding."""
        aten, result = exir_ops.edge.aten, node.all_input_nodes[0]
        amounts: Any = node.args[1]
        if max(amounts) > 0:
            growth = [max(each, 0) for each in amounts]
            result = self.add(node, aten.constant_pad_nd.default, result, growth, *node.args[2:])
        rank = node.meta["val"].dim()
        for at, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
            if before < 0 or after < 0:
                start, end = max(-before, 0), after if after < 0 else 2**63 - 1
                result = self.add(node, aten.slice_copy.Tensor, result, rank - 1 - at, start, end)
        return result


class SliceForPaddingFix(RewriteFix):
    """Runs `SliceForPadding` on the edge graph."""

    name, rewrite = "slice_for_padding", SliceForPadding
    exact = True
    advice = "The fix replaces the negative padding with a slice."
