"""`expand_powers`: replaces a small integer power with multiplications."""

from typing import Any

import torch
from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import Node

from explorer.recipe.fixes.fix import Rewrite, RewriteFix


class ExpandPowers(Rewrite):
    """Replaces a power of 2, 3 or 4 with multiplications."""

    def fits(self, node: Node) -> bool:
        if node.target != exir_ops.edge.aten.pow.Tensor_Scalar or node.args[1] not in (2, 3, 4):
            return False
        dtype = node.meta["val"].dtype
        # In half precision a second product would round again, and `pow` rounds once.
        if dtype in (torch.float16, torch.bfloat16) and node.args[1] != 2:
            return False
        # An integer to a float power is a float.
        return bool(node.all_input_nodes[0].meta["val"].dtype == dtype)

    def replacement(self, node: Node) -> Node:
        base: Any = node.args[0]
        square = self.add(node, exir_ops.edge.aten.mul.Tensor, base, base)
        if node.args[1] == 2:
            return square
        factor = base if node.args[1] == 3 else square
        return self.add(node, exir_ops.edge.aten.mul.Tensor, square, factor)


class ExpandPowersFix(RewriteFix):
    """Runs `ExpandPowers` on the edge graph."""

    name, rewrite = "expand_powers", ExpandPowers
    exact = True
    advice = "The fix replaces the power with multiplications."
